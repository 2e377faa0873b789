"""`ranges`: how near each operation of a step comes to the limits of a dtype."""

from stablenum._ranges.measure import ranges
from stablenum._ranges.results import Ranges
from stablenum._ranges.rows import Range

__all__ = ["Range", "Ranges", "ranges"]
