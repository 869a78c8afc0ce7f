"""The highest risk at which to keep an answer, by Learn then Test (Angelopoulos et al., 2021).

1. Fix a rising list of thresholds without looking at the held-out answers.
2. For each, an exact binomial test asks whether the answers kept could be wrong more often than is tolerated.
3. From each of a few starts, go up the list until a test fails. The starts share the chance of a false promise.
"""

from dataclasses import dataclass

import numpy as np
from scipy.stats import binom

from mechuq.data import seed_for
from mechuq.evaluation.heldout import Mask, Values
from mechuq.runs import Run

_THRESHOLDS, _STARTS = 100, 4


@dataclass(frozen=True)
class Abstention:
    """With probability `confidence`, at most `max_error` of new answers with a risk up to `threshold` are wrong.

    Every group counts the same, so a question that is asked a thousand times counts once.

    Attributes:
        threshold: None where no threshold can promise that. No answer is then kept.
        n: The number of held-out answers.
        kept: The share of them that the threshold keeps.
        error: The share of wrong ones among those.
    """

    max_error: float
    confidence: float
    threshold: float | None
    n: int
    kept: float = 0.0
    error: float | None = None

    def keeps(self, risk: Values | float) -> Mask:
        return np.asarray(risk) <= (-np.inf if self.threshold is None else self.threshold)

    def __str__(self) -> str:
        error, confidence = (f"{100 * share:g}%" for share in (self.max_error, self.confidence))
        kept = "the answers kept (one for each question or passage)"
        promise = f"at most {error} wrong among {kept}, with {confidence} confidence"
        if self.threshold is None:
            fewest = fewest_kept(self.max_error, self.confidence)
            return (
                f"No threshold can promise {promise}. That takes {fewest} or more held-out answers of low risk, "
                f"nearly all right; {self.n} were held out."
            )
        return (
            f"Keeping risks up to {self.threshold:.3f} promises {promise}. "
            f"It keeps {self.kept:.0%} of {self.n} held-out answers, and {self.error:.0%} of those are wrong."
        )


def fewest_kept(max_error: float, confidence: float) -> int:
    """With fewer answers kept, the test fails even if all are right."""
    return int(np.ceil(np.log((1 - confidence) / _STARTS) / np.log1p(-max_error)))


def choose_threshold(seen: Values, risk: Values, wrong: Mask, max_error: float, confidence: float) -> Abstention:
    """`seen` holds risks from training. `risk` and `wrong` are of independent answers that nothing has learnt from."""
    shares = np.arange(1, _THRESHOLDS + 1) / _THRESHOLDS
    thresholds = np.append(np.quantile(seen, shares[:-1]), 1.0)
    kept = risk <= thresholds[:, None]
    passes = binom.cdf((kept & wrong).sum(1), kept.sum(1), max_error) <= (1 - confidence) / _STARTS

    # A start that keeps too few answers to pass would waste its share.
    lowest = min(1.0, 1.5 * fewest_kept(max_error, confidence) / max(1, len(risk)))
    starts = np.searchsorted(shares, np.geomspace(lowest, 1, _STARTS, endpoint=False))
    reached = [start + passes[start:].cumprod().sum() - 1 for start in starts if passes[start]]
    if not reached:
        return Abstention(max_error, confidence, None, len(risk))
    threshold, chosen = float(thresholds[max(reached)]), kept[max(reached)]
    return Abstention(max_error, confidence, threshold, len(risk), float(chosen.mean()), float(wrong[chosen].mean()))


def reserved_rows(run: Run, share: float) -> Mask:
    """The answers that choose the threshold and do not train: whole groups, by their names and never their labels."""
    return np.array([seed_for(run.seed, "hold out", group) / 2**63 < share for group in run.table["group"]], bool)


def one_of_each_group(run: Run, rows: Mask) -> list[int]:
    """The guarantee needs independent answers, and questions on one paragraph are not."""
    shuffled = run.table[rows].sort_values("id", key=lambda ids: ids.map(lambda key: seed_for(run.seed, "test", key)))
    return shuffled.drop_duplicates("group").index.tolist()
