"""Failure dumps."""
