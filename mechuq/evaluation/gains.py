"""What raises a method's AUROC: its lead over each rival, features beyond the likelihoods, and more labels."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd

from mechuq.errors import MechuqError
from mechuq.evaluation.comparison import compare, compared_rows, paired_aurocs
from mechuq.evaluation.dud import DUD_KINDS
from mechuq.evaluation.flue import FLUE_KINDS
from mechuq.evaluation.heldout import (
    Mask,
    Task,
    Values,
    labels,
    out_of_fold,
    raw_scores,
    registered_probe,
    splits,
    usable,
)
from mechuq.probes import make_probe
from mechuq.runs import Run

LEADING_KINDS = ("combined", "fused")
_SCRATCH = "likelihoods and more"  # no method of a run can have a space in its name
CURVE_KINDS = ("combined", "linear_probe", *DUD_KINDS, "flue", "flue_tuned")
_FEWEST_LABELS = 25
# A size nearer than this to all the labels would cost as much as they do, and show nothing new.
_LARGEST_SHARE = 0.75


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
    return [*run.of_kind(*DUD_KINDS), *run.of_kind("flue", "flue_mean")[:1], *run.of_kind("flue_tuned")]


def _regressed(run: Run, rows: Mask, features: np.ndarray, starts: Sequence[int]) -> Values:
    wrong = labels(run).wrong

    def predict(train: Mask, test: Mask) -> Values:
        probe = make_probe("fused", run.seed).set_params(starts=starts)
        return probe.fit(features[train], wrong[train]).decision_function(features[test])

    key = ("regressed", rows.tobytes(), features.tobytes())
    return run.remember(key, lambda: out_of_fold(run, rows, predict))


def learning_curves(
    run: Run, methods: Sequence[str] | None = None, sizes: Sequence[int] | None = None, resamples: int = 1000
) -> pd.DataFrame:
    """A row per method and number of `labels`, with the out-of-fold AUROC and its 95% interval.

    Each fold's probe learns from so many of its training answers, drawn once. A method's last row is of all of them.
    `sequence_probability`, which needs no label, has a row with 0. Where the run holds it, `difference`, `low` and
    `high` are each row's paired lead over it.

    Args:
        run: A run with labels.
        methods: Trained methods. The default is the first of each kind in `CURVE_KINDS`.
        sizes: Numbers of labels. The default is 25, 50, 100 and so on.
        resamples: For the intervals.
    """
    chosen = curve_methods(run) if methods is None else list(methods)
    if untrained := [name for name in chosen if not run.has_array(name)]:
        raise MechuqError(f"{untrained[0]} has no probe, so it does not learn from labels.")
    if not chosen:
        raise MechuqError(f"A learning curve needs a trained method, such as {', '.join(CURVE_KINDS)}.")
    if sizes is not None and not all(isinstance(size, int | np.integer) and size >= 2 for size in sizes):
        raise MechuqError(f"The sizes of a learning curve are whole numbers from 2 up, not {sizes!r}.")
    judged, baseline, curves = compared_rows(run), run.of_kind("sequence_probability")[:1], []
    for method in [*chosen, *baseline]:
        rows, subset = judged[method]
        scores = {0: raw_scores(run, method)} if method in baseline else _by_size(run, method, sizes)
        rivals = [raw_scores(run, name) for name in baseline if judged[name][0][rows].all()]
        curve = paired_aurocs(run, rows, [*rivals, *scores.values()], resamples).iloc[len(rivals) :]
        if not rivals:
            curve = curve.assign(difference=np.nan, low=np.nan, high=np.nan)
        curves.append(curve.assign(method=method, labels=list(scores), subset=subset))
    return pd.concat(curves).set_index(["method", "labels"]).reset_index()


def curve_methods(run: Run) -> list[str]:
    return [name for kind in CURVE_KINDS for name in run.of_kind(kind)[:1] if run.has_array(name)]


def _by_size(run: Run, method: str, sizes: Sequence[int] | None) -> dict[int, Values]:
    counts = [train.sum() for train, _ in splits(run, usable(run, method))]
    if sizes is None:
        doubling = (_FEWEST_LABELS * 2**step for step in range(len(run).bit_length()))
        sizes = [size for size in doubling if size <= _LARGEST_SHARE * min(counts)]
    scores = {}
    for size in sorted(size for size in sizes if size < min(counts)):
        with suppress(MechuqError):  # so few answers may all be wrong
            key = ("few labels", method, registered_probe(run, method), size)
            scores[size] = run.remember(key, partial(_from_few_labels, run, method, size))
    return scores | {round(float(np.mean(counts))): raw_scores(run, method)}


def _from_few_labels(run: Run, method: str, size: int) -> Values:
    task = Task.of(run, method)
    return out_of_fold(run, usable(run, method), lambda train, test: task.predict(few_of(run, train, size), test))


def few_of(run: Run, train: Mask, size: int) -> Mask:
    """So many of a fold's training rows, the same for every method, in which each class keeps its share."""
    shuffled = np.random.default_rng([run.seed, *np.flatnonzero(train)]).permutation(np.flatnonzero(train))
    by_label = shuffled[np.argsort(labels(run).wrong[shuffled], kind="stable")]
    return np.isin(np.arange(len(run)), by_label[np.linspace(0, len(by_label) - 1, size).astype(int)])
