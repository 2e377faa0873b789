"""The classes that a pickled error or report of 0.1 looks for under this name."""

from stablenum._report.report import Origin, Report

__all__ = ["Origin", "Report"]
