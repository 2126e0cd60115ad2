"""Rows, questions, and the division of them into those trained on and those held out."""
