"""Episodes of several turns: tools, environments, and what answers each reply."""
