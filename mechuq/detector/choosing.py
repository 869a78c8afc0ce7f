"""Which of a run's methods to fit, by their AUROC out of fold."""

from contextlib import suppress

import numpy as np

from mechuq.errors import MechuqError
from mechuq.evaluation.comparison import CONTROLS, compare, compared_rows
from mechuq.evaluation.heldout import labels, raw_scores
from mechuq.evaluation.metrics import auroc
from mechuq.runs import Run
from mechuq.runs.joining import EXTERNAL

BEST = "best"


def best_method(run: Run) -> str:
    """One that was tried on only some of the answers is taken if there is no other."""
    judged = compared_rows(run)
    found = {name: _auroc(run, name, judged[name][0]) for name in _candidates(run)}
    if not (ranked := [name for name, value in found.items() if not np.isnan(value)]):
        raise MechuqError(
            f"{run.path} has no method to choose: that takes right and wrong answers, and more than controls."
        )
    return max(ranked, key=lambda name: (not judged[name][1], found[name]))


def clearly_better(run: Run, method: str) -> str | None:
    """A sentence on the method that leads this one most, if the paired 95% interval of its lead is above zero."""
    judged, leads = compared_rows(run), {}
    for name in _candidates(run):
        rows = judged[name][0] & judged[method][0]
        if (lead := _auroc(run, name, rows) - _auroc(run, method, rows)) > 0:
            leads[name] = lead
    for name in sorted(leads, key=leads.__getitem__, reverse=True):
        found = compare(run, name, method).set_index("metric").loc["auroc"]
        if found["low"] > 0:
            margin = "{difference:.2f} ({low:.2f} to {high:.2f})".format_map(found.to_dict())
            return f"{name} clearly beats {method} on these answers, by {margin} in AUROC: fit {name}, or {BEST}."
    return None


def _candidates(run: Run) -> list[str]:
    """Controls judge no answer, and another tool's scores cannot be had for a new one."""
    return [name for name, method in run.methods.items() if method.kind not in (*CONTROLS, EXTERNAL)]


def _auroc(run: Run, method: str, rows: np.ndarray) -> float:
    with suppress(Exception):  # too few labels, or whatever a user's probe raises
        if len(np.unique(wrong := labels(run).wrong[rows])) == 2:
            return auroc(wrong, raw_scores(run, method)[rows])
    return np.nan
