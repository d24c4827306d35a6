"""Handing a finished report to its caller."""

from __future__ import annotations

import warnings

from mxamp._util.files import PathLike
from mxamp.report.page import write_html
from mxamp.report.schema import Report


class WeakEvidenceWarning(UserWarning):
    """A model passed on samples that could not have shown a fault."""


def delivered(report: Report, page: PathLike | None) -> Report:
    """Write the page, and warn a caller who may read nothing but `passed`."""
    if page is not None:
        write_html(report, page)
    if report["passed"] and report["lack_of_evidence"]:
        warnings.warn(report["verdict"], WeakEvidenceWarning, stacklevel=3)
    return report
