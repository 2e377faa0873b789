"""The element-level tracer: a pure JAX transformation that follows each NaN back to its birth."""
