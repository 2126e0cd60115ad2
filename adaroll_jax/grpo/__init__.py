"""Advantages, objectives and the jitted update, as pure functions."""
