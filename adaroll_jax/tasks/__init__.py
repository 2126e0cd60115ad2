"""Questions, their prompts and their rewards."""
