"""Generating and evaluating, for the trainer, Python and the commands alike."""
