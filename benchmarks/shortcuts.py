"""What each cheaper tracer loses against exact tracing in float32, on the real questions of a run."""

from pathlib import Path

import numpy as np
import pandas as pd
import typer
from scipy.stats import spearmanr

import mechuq
from mechuq.evaluation.heldout import Task, usable
from mechuq.evaluation.intervals import interval, resample
from mechuq.evaluation.metrics import auroc
from mechuq.probes import folds


def traced(run, method, ids):
    """The profiles of these examples, and the probe's out-of-fold scores when it learns from them alone."""
    rows, task = pd.Index(run.table["id"]).get_indexer(ids), Task.of(run, method)
    numbers, score = folds(task.wrong[rows], task.groups[rows], run.seed), np.zeros(len(rows))
    for fold in np.unique(numbers):
        score[numbers == fold] = task.fit(rows[numbers != fold]).decision_function(task.features[rows[numbers == fold]])
    profiles = run.arrays(method, "log_effects")
    return [profiles[row].flatten() for row in rows], score


def loss(exact, other, method):
    ids = np.intersect1d(exact.table["id"][usable(exact, "dud")], other.table["id"][usable(other, method)])
    (profiles, score), (their_profiles, their_score) = traced(exact, "dud", ids), traced(other, method, ids)
    correlations = [spearmanr(*pair).statistic for pair in zip(profiles, their_profiles, strict=True) if pair[0].any()]
    table = exact.table.set_index("id").loc[ids]
    wrong = ~table["correct"].to_numpy(bool)

    def difference(rows):
        return auroc(wrong[rows], their_score[rows]) - auroc(wrong[rows], score[rows])

    low, high = interval(resample(difference, table["group"], exact.seed))
    return {
        "method": f"{method}, {other.manifest['model']['dtype']}",
        "n": len(ids),
        "right": (~wrong).sum(),
        "rank correlation": "{:.3f} ({:.3f} to {:.3f})".format(*np.percentile(correlations, [50, 10, 90])),
        "exact AUROC": f"{auroc(wrong, score):.2f}",
        "AUROC difference": f"{difference(slice(None)):+.2f} ({low:+.2f} to {high:+.2f})",
    }


def main(run: Path, half: Path | None = None):
    """RUN holds dud, dud_answer and dud_gradient. HALF holds any of them for the same answers, in another dtype."""
    exact = mechuq.open_run(run)
    others = [(exact, name) for name in exact.of_kind("dud_answer", "dud_gradient")]
    if half:
        scored = mechuq.open_run(half)
        others += [(scored, name) for name in scored.of_kind("dud", "dud_answer", "dud_gradient")]
    print(f"{exact.model}, {exact.dataset}. Correlations are medians, with the 10th and 90th percentiles.")
    print(pd.DataFrame([loss(exact, *other) for other in others]).to_string(index=False))


if __name__ == "__main__":
    typer.run(main)
