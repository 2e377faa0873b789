"""`guard`, `checked` and `diagnose`: the fast path, the replay and the report."""
