"""The slot pool that turns prompts into graded rollouts."""
