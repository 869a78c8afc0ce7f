"""Runs: planning and collecting one, its folder, and `Run`, which reads one without torch or a model."""

from mechuq.runs.run import Run, open_run

__all__ = ["Run", "open_run"]
