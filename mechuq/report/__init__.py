"""The HTML report, with its tables and figures as files."""

from mechuq.report.build import write_report

__all__ = ["write_report"]
