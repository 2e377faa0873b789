"""`stabilize`: JAX's own derivative, and a second look at it wherever that is not finite."""

from stablenum._stabilize.transform import stabilize

__all__ = ["stabilize"]
