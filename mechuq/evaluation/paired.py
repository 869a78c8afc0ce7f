"""Several scores of the same answers, so that the differences of their AUROCs are paired."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from mechuq.evaluation.bootstrap import FEWEST_GROUPS
from mechuq.evaluation.heldout import Mask, Values, labels, splits
from mechuq.evaluation.intervals import interval, resample
from mechuq.evaluation.metrics import auroc
from mechuq.runs import Run


def out_of_fold(run: Run, rows: Mask, predict: Callable[[Mask, Mask], Values]) -> Values:
    """The scores that `predict(train, test)` gives on each of the run's folds, with NaN outside `rows`."""
    score = np.full(len(run), np.nan)
    for train, test in splits(run, rows):
        score[test] = predict(train, test)
    return score


def paired_aurocs(run: Run, rows: Mask, scores: Sequence[Values], resamples: int = 1000) -> pd.DataFrame:
    """A row per score: its `auroc`, and its `difference` from the first score's, each with a 95% interval."""
    wrong, groups = labels(run).wrong[rows], run.table["group"].to_numpy()[rows]
    judged = [score[rows] for score in scores]

    def aurocs(chosen: np.ndarray) -> Values:
        return np.array([auroc(wrong[chosen], score[chosen]) for score in judged])

    values, draws = aurocs(np.arange(len(wrong))), np.full((1, len(scores)), np.nan)
    if len(np.unique(groups)) >= FEWEST_GROUPS:
        draws = resample(aurocs, groups, run.seed, resamples)
    table = pd.DataFrame({"n": len(wrong), "auroc": values})
    table[["auroc_low", "auroc_high"]] = [interval(own) for own in draws.T]
    table["difference"] = values - values[0]
    table[["low", "high"]] = [interval(own - draws[:, 0]) for own in draws.T]
    return table
