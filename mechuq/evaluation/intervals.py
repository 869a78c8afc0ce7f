"""Bootstrap intervals that resample whole groups, since questions about one paragraph are not independent."""

import warnings
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.stats import DegenerateDataWarning, bootstrap

from mechuq.errors import MechuqError


def resample(
    statistic: Callable[[Int[np.ndarray, " rows"]], ArrayLike], groups: ArrayLike, seed: int, resamples: int = 1000
) -> Float[np.ndarray, "resamples ..."]:
    """`statistic(row_indices)`, a number or a vector, on each resample of the groups.

    The same groups and seed give the same resamples, so two methods' results subtract to paired differences. A
    statistic gives NaN where it is undefined, as AUROC and PRR do on a resample with one class.
    """
    _, group_of_row, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise MechuqError(f"An interval needs at least 2 groups to resample: got {len(sizes)}.")
    rows = np.arange(len(group_of_row))

    def of_groups(drawn: Int[np.ndarray, " groups"]) -> Float[np.ndarray, "..."]:
        times_drawn = np.bincount(drawn, minlength=len(sizes))
        return np.asarray(statistic(rows.repeat(times_drawn[group_of_row])), dtype=float)

    # scipy warns that NaN spoils its own interval, which is not used.
    with warnings.catch_warnings(action="ignore", category=DegenerateDataWarning):
        result = bootstrap(
            (np.arange(len(sizes)),),
            of_groups,
            n_resamples=resamples,
            batch=100,
            vectorized=False,
            method="percentile",
            rng=np.random.default_rng(seed),
        )
    return result.bootstrap_distribution.T


def interval(values: Float[np.ndarray, " resamples"]) -> tuple[float, float]:
    """The 95% percentile interval of the values that are not NaN."""
    if np.isnan(values).all():
        return np.nan, np.nan
    low, high = np.nanpercentile(values, [2.5, 97.5])
    return float(low), float(high)
