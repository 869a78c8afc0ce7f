"""What an intervention did to a run's answers, and which heads tell right answers from wrong."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from mechuq.errors import MechuqError
from mechuq.evaluation.heldout import labels, usable
from mechuq.evaluation.intervals import FEWEST_GROUPS, estimate, interval
from mechuq.runs import Run

_ASKED = ["question", "context", "messages"]
_LEAST_OF_A_CLASS = 5


class Changes(NamedTuple):
    """A `summary` with a row per measure, and the `answers` that changed."""

    summary: pd.DataFrame
    answers: pd.DataFrame


def changes(clean: Run, edited: Run, resamples: int = 1000) -> Changes:
    """Set a run under edits beside one without, on the questions that both answered.

    Each measure has its paired `difference`, edited minus clean, with a 95% interval over groups of questions.
    """
    columns = ["id", *_ASKED, "group", "answer", "correct"]
    then, now = (
        run.answers[columns].assign(confidence=run.table["confidence"])[run.answers["error"].isna()]
        for run in (clean, edited)
    )
    both = then.merge(now, on=["id", *_ASKED, "group"], suffixes=("_clean", "_edited"))
    if both.empty:
        raise MechuqError(f"{clean.path} and {edited.path} have answered no question in common.")
    if clean.label != edited.label:
        raise MechuqError(f"The runs are judged by {clean.label} and by {edited.label}: relabel one of them.")
    is_changed = both["answer_clean"] != both["answer_edited"]
    pairs = {
        "accuracy": both[["correct_clean", "correct_edited"]].astype(float),
        "confidence": both[["confidence_clean", "confidence_edited"]],
        "answer changed": pd.DataFrame({"clean": 0.0, "edited": is_changed.astype(float)}),
    }
    rows = {name: _paired(pair.dropna(), both["group"], clean.seed, resamples) for name, pair in pairs.items()}
    shown = ["id", "question", "answer_clean", "answer_edited", "correct_clean", "correct_edited"]
    return Changes(pd.DataFrame.from_dict(rows, "index"), both.loc[is_changed, shown].reset_index(drop=True))


def _paired(pair: pd.DataFrame, groups: pd.Series, seed: int, resamples: int) -> dict[str, float]:
    gaps, low, high = np.diff(pair.to_numpy())[:, 0], np.nan, np.nan
    if len(pair):
        low, high = interval(estimate(lambda rows: gaps[rows].mean(), groups[pair.index], seed, resamples)[1])
    then, now = pair.mean()
    return {"n": len(pair), "clean": then, "edited": now, "difference": now - then, "low": low, "high": high}


def telling_heads(run: Run, method: str | None = None, resamples: int = 1000) -> pd.DataFrame:
    """A row per head, with the AUROC of its effect alone, the furthest from chance first.

    Above 0.5, the effect is larger in wrong answers. `low` and `high` hold for all heads at once, with 95% confidence,
    so a head is `clear` of chance even though it is the best of many. The effects are the `exact` ones of
    `head_ablation`, ablated minus clean as in `patch`, or else `dud_gradient`'s estimates of restoring the head.
    """
    method = run.first_of_kind(["head_ablation", "dud_gradient"], method)
    stored = run.arrays(method, "head_effects")
    rows = np.flatnonzero(usable(run, method) & [effects is not None for effects in stored])
    wrong = labels(run).wrong[rows]
    if min(wrong.sum(), (~wrong).sum()) < _LEAST_OF_A_CLASS:
        raise MechuqError(f"{(~wrong).sum()} right and {wrong.sum()} wrong answers are too few to compare heads.")
    effects = np.stack([stored[row] for row in rows])  # type: ignore[misc]
    is_exact = run.methods[method].kind == "head_ablation"
    flat = effects.reshape(len(rows), -1) * (-1 if is_exact else 1)  # it stores the drop: clean minus ablated

    def aurocs(chosen: np.ndarray) -> np.ndarray:
        is_wrong, count = wrong[chosen], wrong[chosen].sum()
        if count in (0, len(chosen)):
            return np.full(flat.shape[1], np.nan)
        return (rankdata(flat[chosen], axis=0)[is_wrong].mean(0) - (count + 1) / 2) / (len(chosen) - count)

    if len(np.unique(groups := run.table["group"].to_numpy()[rows])) < FEWEST_GROUPS:
        raise MechuqError(f"Heads are compared on answers in at least {FEWEST_GROUPS} groups.")
    auroc, draws = estimate(aurocs, groups, run.seed, resamples)
    reach = np.nanpercentile(np.abs(draws - auroc).max(1), 95)
    layer, head = np.unravel_index(np.arange(flat.shape[1]), effects.shape[1:])
    table = pd.DataFrame({"layer": layer, "head": head, "auroc": auroc}).assign(
        low=(auroc - reach).clip(0),
        high=(auroc + reach).clip(max=1),
        clear=np.abs(auroc - 0.5) > reach,
        effect_right=flat[~wrong].mean(0),
        effect_wrong=flat[wrong].mean(0),
        exact=is_exact,
    )
    return table.sort_values("auroc", key=lambda values: -(values - 0.5).abs(), ignore_index=True)
