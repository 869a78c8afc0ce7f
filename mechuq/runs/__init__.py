"""Making a run: its options, its plan, collecting, and shards."""

from mechuq.methods.registry import NoScore, Signals, method
from mechuq.runs.joining import add_label, add_scores, rows_to_label
from mechuq.runs.run import Run, open_run

__all__ = ["NoScore", "Run", "Signals", "add_label", "add_scores", "method", "open_run", "rows_to_label"]
