"""A run's folder: its logs, checkpoints and lock, and the models that it holds."""
