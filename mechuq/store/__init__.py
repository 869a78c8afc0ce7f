"""The run folder, its schema and its labels. Reading one needs neither torch nor a model."""

from mechuq.store.joining import add_label, add_scores, rows_to_label
from mechuq.store.run import Run, open_run

__all__ = ["Run", "add_label", "add_scores", "open_run", "rows_to_label"]
