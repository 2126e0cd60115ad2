"""The training loop, its configuration and its run folder."""
