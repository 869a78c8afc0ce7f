"""One method's three metrics, with their intervals."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mechuq.evaluation.calibration_gaps import Gaps
from mechuq.evaluation.heldout import Mask, Values, labels
from mechuq.evaluation.intervals import interval, resample
from mechuq.evaluation.metrics import auroc, bin_gaps, prr
from mechuq.runs import Run

METRICS = ("auroc", "ece", "prr")
# Fewer groups have so few distinct resamples that an interval would mislead.
FEWEST_GROUPS = 5
_NO_INTERVAL = (np.nan, np.nan)


class Bootstrap(NamedTuple):
    """The three metrics, and their values on resamples of the groups. The same rows get the same resamples.

    ECE's intervals come from its `gaps`, since its own draws are biased.
    """

    values: Values
    draws: Float[np.ndarray, "resample 3"]
    note: str = ""
    gaps: Gaps | None = None

    @classmethod
    def of(cls, run: Run, rows: Mask, score: Values, risk: Values | None, resamples: int = 1000) -> "Bootstrap":
        wrong, groups, score = labels(run).wrong[rows], run.table["group"].to_numpy()[rows], score[rows]
        risk = None if risk is None else risk[rows]

        def metrics_and_gaps(chosen: np.ndarray) -> Values:
            truth = wrong[chosen]
            gaps = np.array([np.nan]) if risk is None else bin_gaps(truth, risk[chosen])
            return np.array([auroc(truth, score[chosen]), np.abs(gaps).sum(), prr(truth, score[chosen]), *gaps])

        values, gaps = np.split(metrics_and_gaps(np.arange(len(wrong))), [len(METRICS)])
        if (n_groups := len(np.unique(groups))) < FEWEST_GROUPS:
            return cls(values, np.full((1, len(METRICS)), np.nan))
        draws, gap_draws = np.split(resample(metrics_and_gaps, groups, run.seed, resamples), [len(METRICS)], axis=1)
        return cls(values, draws, gaps=None if risk is None else Gaps.of(gaps, gap_draws, n_groups))

    def named(self) -> dict[str, float]:
        intervals = _intervals(self.draws, self.gaps.interval() if self.gaps else _NO_INTERVAL)
        return {
            f"{metric}{end}": float(number)
            for metric, value, ends in zip(METRICS, self.values, intervals, strict=True)
            for end, number in zip(("", "_low", "_high"), (value, *ends), strict=True)
        }

    def intervals_minus(self, other: "Bootstrap") -> list[tuple[float, float]]:
        """Of each metric's paired difference from another method's, on the same rows."""
        of_ece = self.gaps.interval_minus(other.gaps) if self.gaps and other.gaps else _NO_INTERVAL
        return _intervals(self.draws - other.draws, of_ece)


def _intervals(draws: Float[np.ndarray, "resample 3"], of_ece: tuple[float, float]) -> list[tuple[float, float]]:
    return [of_ece if metric == "ece" else interval(values) for metric, values in zip(METRICS, draws.T, strict=True)]
