"""Rewards: how each is called, where it runs, and how several make one score."""
