"""Kept because pickles of 0.1 name `stablenum._checker.report`."""
