"""A task: rows become prompts, and what the model makes of them gets a reward."""
