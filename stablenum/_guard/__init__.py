"""`guard`, `checked` and `diagnose`: run a step, and judge what comes out."""
