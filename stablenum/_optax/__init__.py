"""Optax transformations that keep a run alive and say how it is doing."""
