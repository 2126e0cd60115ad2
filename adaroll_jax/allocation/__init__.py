"""Allocators: which question gets the next rollout."""
