"""What every other package needs: errors, settings, paths, hosts, progress and randomness."""
