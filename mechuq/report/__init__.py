"""The HTML report, with its tables and figures as files, and a form of those that can be published."""

from mechuq.report.build import write_report
from mechuq.report.publishing import publish
from mechuq.report.redrawing import redraw

__all__ = ["publish", "redraw", "write_report"]
