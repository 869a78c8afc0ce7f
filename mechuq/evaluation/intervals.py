"""Bootstrap intervals that resample whole groups, since questions about one paragraph are not independent.

ECE gets an interval of its own, which allows for its bias.
ECE adds up the sizes of the bins' gaps between accuracy and confidence. Noise gives a size even to a gap of zero, so
ECE is too high on average, and higher still on a resample. The signed gaps have no bias, so it is their noise that is
resampled. By the triangle inequality, ECE's error then lies between two bounds:

1. At most the noise's whole size, which it reaches when the risks are calibrated.
2. At least the noise in the direction of the gaps, which it reaches when they are far from calibrated.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.stats import DegenerateDataWarning, bootstrap, norm, t

from mechuq.errors import MechuqError
from mechuq.evaluation.metrics import bin_gaps

Draws = Float[np.ndarray, " resample"]
Statistic = Callable[[Int[np.ndarray, " rows"]], ArrayLike]
# Fewer groups have so few distinct resamples that an interval would mislead.
FEWEST_GROUPS = 5


def resample(
    statistic: Statistic, groups: ArrayLike, seed: int, resamples: int = 1000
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


def estimate(
    statistic: Statistic, groups: ArrayLike, seed: int, resamples: int = 1000
) -> tuple[Float[np.ndarray, "..."], Float[np.ndarray, "resamples ..."]]:
    """The statistic on all rows, and on resamples. With too few groups for an interval, those are NaN."""
    values = np.asarray(statistic(np.arange(np.size(groups))), dtype=float)
    if len(np.unique(groups)) < FEWEST_GROUPS:
        return values, np.full((1, *values.shape), np.nan)
    return values, resample(statistic, groups, seed, resamples)


def with_intervals(names: Iterable[str], values: Iterable[float], ends: Iterable[Sequence[float]]) -> dict[str, float]:
    """Each value under its name, and the ends of its interval under that name with `_low` and `_high`."""
    return {
        f"{name}{suffix}": float(number)
        for name, value, own in zip(names, values, ends, strict=True)
        for suffix, number in zip(("", "_low", "_high"), (value, *own), strict=True)
    }


def interval(values: Float[np.ndarray, " resamples"]) -> tuple[float, float]:
    """The 95% percentile interval of the values that are not NaN."""
    if np.isnan(values).all():
        return np.nan, np.nan
    low, high = np.nanpercentile(values, [2.5, 97.5])
    return float(low), float(high)


@dataclass(frozen=True)
class Gaps:
    """Each bin's signed gap, and how far it moves on each resample."""

    values: Float[np.ndarray, " bin"]
    noise: Float[np.ndarray, "resample bin"]

    @classmethod
    def of(cls, values: Float[np.ndarray, " bin"], draws: Float[np.ndarray, "resample bin"], n_groups: int) -> "Gaps":
        # Resamples of few groups vary too little, which Student's t makes up for.
        widening = np.sqrt(n_groups / (n_groups - 1)) * t.ppf(0.975, n_groups - 1) / norm.ppf(0.975)
        return cls(values, widening * (draws - values))

    @property
    def ece(self) -> float:
        return float(np.abs(self.values).sum())

    @property
    def most_error(self) -> Draws:
        return np.abs(self.noise).sum(1)

    @property
    def least_error(self) -> Draws:
        return self.noise @ np.sign(self.values)

    def interval(self) -> tuple[float, float]:
        """A 95% interval for the true calibration error, which always holds the estimate."""
        return max(0.0, self.ece - _margin(self.most_error)), min(1.0, self.ece + _margin(np.abs(self.least_error)))

    def interval_minus(self, other: "Gaps") -> tuple[float, float]:
        """The same for this ECE minus another's, from the same resamples."""
        difference = self.ece - other.ece
        low = difference - _margin(self.most_error - other.least_error)
        high = difference + _margin(other.most_error - self.least_error)
        # Two ECEs differ by no more than their gaps do, which narrows the interval of risks that nearly agree.
        apart = Gaps(self.values - other.values, self.noise - other.noise)
        furthest = apart.ece + _margin(apart.most_error)
        return max(low, -furthest), min(high, furthest)


def _margin(errors: Draws) -> float:
    return max(0.0, float(np.percentile(errors, 97.5)))


def ece_interval(
    wrong: ArrayLike, risk: ArrayLike, groups: ArrayLike, seed: int = 0, resamples: int = 1000
) -> tuple[float, float]:
    """A 95% interval for the calibration error that `ece` estimates, from resamples of whole groups."""
    labels, risks = np.asarray(wrong), np.asarray(risk)
    values = bin_gaps(labels, risks)
    draws = resample(lambda rows: bin_gaps(labels[rows], risks[rows]), groups, seed, resamples)
    return Gaps.of(values, draws, len(np.unique(groups))).interval()
