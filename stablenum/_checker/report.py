"""The classes that a pickled error or report of 0.1 looks for under this name."""

from stablenum._report.origin import Origin
from stablenum._report.report import Report

__all__ = ["Origin", "Report"]
