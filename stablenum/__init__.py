"""Prevent, find and repair NaNs in JAX."""

__version__ = "0.1.0"
