"""pass@k and difficulty, for the trainer and the commands alike."""
