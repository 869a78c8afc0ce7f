"""Several runs and their report, from one file."""

from mechuq.study.entry import Entry
from mechuq.study.file import read_study
from mechuq.study.study import Study

__all__ = ["Entry", "Study", "read_study"]
