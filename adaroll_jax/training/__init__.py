"""The training step, the loop around it, and the warm start."""
