"""Reading and evaluating jaxprs. The tracer and `stabilize` both build on this."""
