"""Allocators: which questions a step asks, how often, and against what baseline."""
