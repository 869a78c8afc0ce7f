"""How well a score finds wrong answers. A higher score means more likely wrong.

These are plain NumPy because a bootstrap calls each tens of thousands of times, and scikit-learn's input checks alone
cost many times the arithmetic.
"""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from mechuq.errors import MechuqError

Labels = Bool[np.ndarray, " n"]
Scores = Float[np.ndarray, " n"]


def auroc(wrong: ArrayLike, score: ArrayLike) -> float:
    """The chance that a wrong answer outscores a right one, a tie counting half. NaN for one class."""
    sizes, n_right = _ties(*_checked(wrong, score))
    n_wrong = sizes - n_right
    pairs = n_right.sum() * n_wrong.sum()
    return float((n_wrong * (n_right.cumsum() - n_right / 2)).sum() / pairs) if pairs else np.nan


def ece(wrong: ArrayLike, risk: ArrayLike, bins: int = 10) -> float:
    """Expected calibration error of the confidence, 1 - risk, in equal-width bins."""
    return float(np.abs(bin_gaps(wrong, risk, bins)).sum())


def bin_gaps(wrong: ArrayLike, risk: ArrayLike, bins: int = 10) -> Float[np.ndarray, " bins"]:
    """Each bin's accuracy minus its confidence, times its share of the answers."""
    sizes, confidence, n_right = _bin_totals(*_checked(wrong, risk), bins)
    return (n_right - confidence) / sizes.sum()


def prr(wrong: ArrayLike, score: ArrayLike) -> float:
    """Prediction rejection ratio: 1 for the best order of rejection, 0 for a random one. NaN for one class."""
    accuracy, oracle = _kept_accuracy(*_checked(wrong, score))
    random = oracle[-1]
    return float((accuracy.mean() - random) / (oracle.mean() - random)) if 0 < random < 1 else np.nan


def rejection_curve(wrong: ArrayLike, score: ArrayLike) -> pd.DataFrame:
    """The `accuracy` of what is kept as the `rejected` share of highest scores grows, with `oracle` and `random`."""
    accuracy, oracle = _kept_accuracy(*_checked(wrong, score))
    rejected = np.arange(len(accuracy)) / len(accuracy)
    return pd.DataFrame(
        {"rejected": rejected, "accuracy": accuracy[::-1], "oracle": oracle[::-1], "random": oracle[-1]}
    )


def reliability(wrong: ArrayLike, risk: ArrayLike, bins: int = 10) -> pd.DataFrame:
    """A row for each occupied bin of confidence (`low`, `high`]: its `n`, mean `confidence` and `accuracy`."""
    sizes, confidence, n_right = _bin_totals(*_checked(wrong, risk), bins)
    used = np.flatnonzero(sizes)
    return pd.DataFrame(
        {
            "low": used / bins,
            "high": (used + 1) / bins,
            "n": sizes[used],
            "confidence": confidence[used] / sizes[used],
            "accuracy": n_right[used] / sizes[used],
        }
    )


def _checked(wrong: ArrayLike, score: ArrayLike) -> tuple[Labels, Scores]:
    labels, scores = np.asarray(wrong), np.asarray(score, dtype=float)
    if labels.ndim != 1 or labels.shape != scores.shape or not len(labels):
        raise MechuqError(f"A metric needs labels and one score for each: got shapes {labels.shape}, {scores.shape}.")
    is_wrong = labels.astype(bool)
    if (is_wrong != labels).any():
        raise MechuqError("Labels must be 0 (right) or 1 (wrong).")
    if np.isnan(scores).any():
        raise MechuqError(f"{np.isnan(scores).sum()} of {len(scores)} scores are NaN: leave those examples out.")
    return is_wrong, scores


def _ties(wrong: Labels, score: Scores) -> tuple[Int[np.ndarray, " distinct"], Int[np.ndarray, " distinct"]]:
    """For each distinct score, rising: how many answers have it, and how many of those are right."""
    order = score.argsort()
    rising = score[order]
    edges = np.flatnonzero(np.concatenate([[True], rising[1:] != rising[:-1], [True]]))
    right_before = np.concatenate([[0], (~wrong[order]).cumsum()])[edges]
    return edges[1:] - edges[:-1], right_before[1:] - right_before[:-1]


def _kept_accuracy(wrong: Labels, score: Scores) -> tuple[Scores, Scores]:
    """The accuracy of the 1, 2, ... n lowest scores, averaged over the orders of ties; and the best possible."""
    sizes, n_right = _ties(wrong, score)
    kept = np.arange(1, len(wrong) + 1)
    return (n_right / sizes).repeat(sizes).cumsum() / kept, np.minimum(kept, n_right.sum()) / kept


def _bin_totals(
    wrong: Labels, risk: Scores, bins: int
) -> tuple[Int[np.ndarray, " bins"], Float[np.ndarray, " bins"], Float[np.ndarray, " bins"]]:
    """Each bin's number of answers, summed confidence and number of right answers."""
    if bins < 1:
        raise MechuqError(f"Calibration needs at least one bin, not {bins}.")
    if risk.min() < 0 or risk.max() > 1:
        raise MechuqError(f"A risk must lie between 0 and 1: got {risk.min():g} to {risk.max():g}.")
    confidence = 1 - risk
    # Truncating just below each edge closes bins on the right, even where 1 - 0.7 rounds to above 0.3.
    index = (confidence * bins - 1e-9).astype(int)
    return np.bincount(index, None, bins), np.bincount(index, confidence, bins), np.bincount(index, ~wrong, bins)
