"""What a method gains: its lead over each rival, and what DUD's and FLUE's features add to the likelihoods."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from mechuq.errors import MechuqError
from mechuq.evaluation.comparison import compare, compared_rows
from mechuq.evaluation.heldout import Mask, Values, labels, raw_scores, usable
from mechuq.evaluation.paired import out_of_fold, paired_aurocs
from mechuq.evaluation.profiles import DUD_KINDS
from mechuq.evaluation.tokens import FLUE_KINDS
from mechuq.probes import make_probe
from mechuq.runs import Run

LEADING_KINDS = ("combined", "fused")
_SCRATCH = "likelihoods and more"  # no method of a run can have a space in its name


def leads(run: Run, method: str | None = None, resamples: int = 1000) -> pd.DataFrame:
    """A row per `other` method: the AUROC of `method` minus its own, on the answers that both scored.

    The narrowest lead comes first. The default method is `combined`, or else `fused`.
    """
    method = method or run.first_of_kind(LEADING_KINDS)
    raw_scores(run, method)  # says why, if it has none
    judged, table = compared_rows(run), []
    for other in [name for name in run.methods if name != method]:
        with suppress(MechuqError):  # it could not be trained, which `evaluate` reports
            table.append(compare(run, method, other, resamples).iloc[:1].assign(subset=judged[other][1]))
    if not table:
        raise MechuqError(f"No other method has an AUROC with which to compare {method}.")
    return pd.concat(table).drop(columns="metric").sort_values("difference", kind="stable", ignore_index=True)


def added_value(run: Run, methods: Sequence[str] | None = None, resamples: int = 1000) -> pd.DataFrame:
    """A row per method of DUD or FLUE: the AUROC of the `likelihoods` alone, and with the method's features.

    Both are the logistic regression of `fused`, trained on the same answers. `difference` is paired, with a 95%
    interval from `low` to `high`.
    """
    chosen = added_methods(run) if methods is None else list(methods)
    if not chosen:
        raise MechuqError(f"{run.path} has no results of DUD or FLUE.")
    alone = run.with_fused([], _SCRATCH)
    likelihoods, starts = alone.features(_SCRATCH), alone.methods[_SCRATCH].prepared["starts"]
    judged, table = compared_rows(run), []
    for method in chosen:
        run.first_of_kind([*DUD_KINDS, *FLUE_KINDS], method)  # refuses any other
        if method in run.of_kind(*DUD_KINDS):  # `fused` would take its log-effects, and not its scores
            both = np.hstack([likelihoods, run.features(method)])
        else:
            both = run.with_fused([method], _SCRATCH).features(_SCRATCH)
        trained_on, (rows, subset) = usable(run, method), judged[method]
        scores = [
            _regressed(run, trained_on, likelihoods, starts),
            _regressed(run, trained_on, both, [*starts, likelihoods.shape[1]]),
        ]
        pair = paired_aurocs(run, rows, scores, resamples)
        table.append(pair.iloc[1:].assign(method=method, likelihoods=pair["auroc"][0], subset=subset))
    columns = ["method", "n", "likelihoods", "auroc", "difference", "low", "high", "subset"]
    return pd.concat(table, ignore_index=True)[columns]


def added_methods(run: Run) -> list[str]:
    """`flue` and `flue_mean` store the same measures, so one stands for both."""
    return [*run.of_kind(*DUD_KINDS), *run.of_kind(*FLUE_KINDS)[:1]]


def _regressed(run: Run, rows: Mask, features: np.ndarray, starts: Sequence[int]) -> Values:
    wrong = labels(run).wrong

    def predict(train: Mask, test: Mask) -> Values:
        probe = make_probe("fused", run.seed).set_params(starts=starts)
        return probe.fit(features[train], wrong[train]).decision_function(features[test])

    key = ("regressed", rows.tobytes(), features.tobytes())
    return run.remember(key, lambda: out_of_fold(run, rows, predict))
