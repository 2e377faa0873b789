"""Searches, from one healthy call, for inputs that training produces and on which a step fails."""

from stablenum._audit.api import audit
from stablenum._audit.result import Audit, Finding

__all__ = ["Audit", "Finding", "audit"]
