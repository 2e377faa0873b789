"""`stabilize`: a second rule table over the jaxpr evaluator, which repairs derivatives."""

from stablenum._stabilize.transform import stabilize

__all__ = ["stabilize"]
