"""A run's settings, the gin loader and the presets. Here names become objects."""
