"""The alternatives to `fused` and to DUD's probe, on the runs of `benchmarks.development`: mean out-of-fold AUROC."""

from pathlib import Path

import numpy as np
import pandas as pd
import typer
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from sklearn.preprocessing import QuantileTransformer

import mechuq
from benchmarks.development import NOISES
from mechuq.evaluation.heldout import labels, usable
from mechuq.evaluation.metrics import auroc
from mechuq.probes import FusedProbe, folds, make_probe

BLOCKS = ("surprisal", "likelihoods", "flue", "restoration", "states")


def plain(name):
    return lambda X, y, groups: make_probe(name).fit(X, y, groups).decision_function


def joined(starts, **options):
    return lambda X, y, groups: FusedProbe(starts, **options).fit(X, y).decision_function


def ranked(fit):
    def fit_on_ranks(X, y, groups):
        ranks = QuantileTransformer(n_quantiles=min(100, len(X))).fit(X)
        score = fit(norm.ppf(ranks.transform(X).clip(0.01, 0.99)), y, groups)
        return lambda new: score(norm.ppf(ranks.transform(new).clip(0.01, 0.99)))

    return fit_on_ranks


def stacked(starts):
    """A probe for each block, and a logistic regression on their out-of-fold log-odds."""

    def fit(X, y, groups):
        blocks, inner = np.split(X, starts, axis=1), list(StratifiedGroupKFold(3).split(X, y, groups))
        odds = [cross_val_predict(FusedProbe(), block, y, cv=inner, method="decision_function") for block in blocks]
        top, probes = LogisticRegression().fit(np.transpose(odds), y), [FusedProbe().fit(b, y) for b in blocks]
        return lambda new: top.decision_function(
            np.transpose([p.decision_function(b) for p, b in zip(probes, np.split(new, starts, axis=1), strict=True)])
        )

    return fit


def cross_validated(run, rows, X, fit, repeats):
    """The mean over folds, for several splits. Pooling the folds would add the noise of their intercepts."""
    X, wrong, groups = X[rows], labels(run).wrong[rows], run.table["group"].to_numpy()[rows]
    tests = [
        numbers == fold for seed in range(repeats) for numbers in [folds(wrong, groups, seed)] for fold in range(5)
    ]
    return np.nanmean([auroc(wrong[test], fit(X[~test], wrong[~test], groups[~test])(X[test])) for test in tests])


def stack(arrays):
    shape = next(array.shape for array in arrays if array is not None)
    return np.stack([np.zeros(shape) if array is None else array for array in arrays]).reshape(len(arrays), -1)


def dud_choices(run):
    probes = {"mlp": plain("mlp"), "linear": plain("linear"), "ranks, linear": ranked(plain("linear"))}
    for method in run.of_kind("dud", "dud_answer"):
        for array, called in {"features": "scores", "log_effects": "log_effects"}.items():
            for name, fit in probes.items():
                yield f"{method}: {called}, {name}", usable(run, method), stack(run.arrays(method, array)), fit
    for name, fit in probes.items():
        yield f"dud_gradient: {name}", usable(run, "dud_gradient"), run.features("dud_gradient"), fit


def noise_choices(run):
    if names := [name for name in NOISES if name in run.methods]:
        rows = np.all([usable(run, name) for name in names], axis=0)
        for name in ["dud_gradient", *names]:
            yield f"{name} alone", rows, run.features(name), plain("linear")
            other = run.with_fused(["flue", name, "linear_probe"])
            yield f"{name} in fused", rows, other.features("fused"), joined(other.methods["fused"].prepared["starts"])


def fused_choices(run):
    run = run.with_fused()
    rows, X, starts = usable(run, "fused"), run.features("fused"), run.methods["fused"].prepared["starts"]
    blocks = dict(zip(BLOCKS, np.split(X, starts, axis=1), strict=True))

    def of(*parts):
        return rows, np.hstack(parts), joined(np.cumsum([part.shape[1] for part in parts])[:-1])

    yield "fused", *of(*blocks.values())
    for name, block in blocks.items():
        yield f"without {name}", *of(*(other for other in blocks.values() if other is not block))
    means = blocks["likelihoods"][:, :2], blocks["flue"][:, :4]
    yield "pooled by the mean alone", *of(*means, blocks["restoration"], blocks["states"])
    yield "rank scaling", rows, X, ranked(joined(starts))
    yield "stacking", rows, X, stacked(starts)
    yield "all columns weighted alike", rows, X, joined(())
    for variance in (0.06, 1.0, 4.0):
        yield f"prior variance {variance}", rows, X, joined(starts, prior_variance=variance)
    yield "linear_probe", rows, run.features("linear_probe"), plain("linear")
    yield "sequence_probability", rows, run.table["sequence_probability"].to_numpy(), lambda *seen: lambda new: new


def main(runs: list[Path], repeats: int = 2, only: str = ""):
    opened = [mechuq.open_run(path) for path in runs]
    print(*(run.summary() for run in opened), sep="\n")
    for choices in (fused_choices, noise_choices, dud_choices):
        if only in choices.__name__:
            table = pd.DataFrame(
                {
                    run.path.name: {name: cross_validated(run, *choice, repeats) for name, *choice in choices(run)}
                    for run in opened
                }
            )
            print(table.assign(mean=table.mean(axis=1)).round(3).to_string(), end="\n\n", flush=True)


if __name__ == "__main__":
    typer.run(main)
