"""Reading and evaluating jaxprs. The replay and `stabilize` both build on this."""
