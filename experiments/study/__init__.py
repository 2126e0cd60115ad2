"""Does moving rollouts within a batch learn more from the same rollouts? See docs/method.md."""
