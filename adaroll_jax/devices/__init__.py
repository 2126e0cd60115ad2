"""What a run needs of its devices: plans for absent ones, and benchmarks of those at hand."""
