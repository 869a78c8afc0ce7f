"""DUD's restoration scores over a run: their shape, which layers tell wrong answers from right ones, and its noise."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from tqdm.auto import tqdm

from mechuq.errors import MechuqError
from mechuq.evaluation.comparison import compared_rows, paired_aurocs
from mechuq.evaluation.heldout import (
    Mask,
    Task,
    Values,
    held_out,
    labels,
    out_of_fold,
    raw_scores,
    registered_probe,
    splits,
    usable,
)
from mechuq.evaluation.metrics import auroc
from mechuq.runs import Run

DUD_KINDS = ("dud", "dud_answer", "dud_gradient")
MODULES = ("attention", "mlp")
QUADRANTS = ("Q1 neither", "Q2 attention", "Q3 MLP", "Q4 both")
DIVIDED, UNDIVIDED, TOTAL_EFFECT = "divided by the total effect", "not divided", "total effect alone"


def dud_method(run: Run, method: str | None) -> str:
    """The method named, or else the run's most exact kind of DUD."""
    return run.first_of_kind(DUD_KINDS, method)


def _profiles(run: Run, method: str) -> Float[np.ndarray, "n 2 layer"]:
    return run.features(method).reshape(len(run), 2, -1)


def by_site(values: dict[str, Float[np.ndarray, "2 layer"]]) -> pd.DataFrame:
    layers = range(next(iter(values.values())).shape[1])
    index = pd.MultiIndex.from_product([MODULES, layers], names=["module", "layer"])
    return pd.DataFrame({name: column.flatten() for name, column in values.items()}, index).reset_index()


def restoration_curves(run: Run, method: str | None = None) -> pd.DataFrame:
    """The mean, standard error and median of the score at each site, for right and for wrong answers.

    Empty answers, whose zeros are not measurements, are left out here and in `quadrants`.
    """
    method = dud_method(run, method)
    profiles, (labelled, wrong) = _profiles(run, method), labels(run)
    scored = (run.results(method)["scored"] & ~run.table["empty"]).to_numpy()
    kinds = {"right": labelled & ~wrong, "wrong": wrong} if labelled.any() else {"all": scored}
    frames = []
    for kind, rows in kinds.items():
        if len(chosen := profiles[rows & scored]):
            error = chosen.std(0) / np.sqrt(max(1, len(chosen) - 1))
            values = {"mean": chosen.mean(0), "error": error, "median": np.median(chosen, axis=0)}
            frames.append(by_site(values).assign(answers=kind, n=len(chosen)))
    if not frames:
        raise MechuqError(f"{method} has scored no labelled answer.")
    return pd.concat(frames, ignore_index=True)


def layer_auroc(run: Run, method: str | None = None) -> pd.DataFrame:
    """Each site's AUROC alone: its mean and spread over the folds, with its sign chosen on the training fold."""
    method = dud_method(run, method)
    profiles, wrong = _profiles(run, method), labels(run).wrong

    def each_site(rows: Mask) -> Float[np.ndarray, "2 layer"]:
        return np.apply_along_axis(lambda scores: auroc(wrong[rows], scores), 0, profiles[rows])

    by_fold = [
        np.where(each_site(train) >= 0.5, tested := each_site(test), 1 - tested)
        for train, test in splits(run, usable(run, method))
        if len(np.unique(wrong[test])) == 2
    ]
    if not by_fold:
        raise MechuqError("No fold has both right and wrong answers.")
    return by_site({"auroc": np.mean(by_fold, axis=0), "spread": np.std(by_fold, axis=0)})


def peak_layers(run: Run, method: str | None = None) -> pd.DataFrame:
    """Each module's best row of `layer_auroc`. As the best of many, its AUROC is too high to report as a result."""
    return peaks(layer_auroc(run, method))


def peaks(table: pd.DataFrame) -> pd.DataFrame:
    return table.loc[table.groupby("module")["auroc"].idxmax()].reset_index(drop=True)


def quadrant_layer(n_layers: int) -> int:
    """Three quarters of the way up, as in the paper."""
    return n_layers * 3 // 4


def quadrant_limits(right: Float[np.ndarray, "n 2"]) -> Float[np.ndarray, " 2"]:
    """A module deviates when its |score| passes the 75th percentile among right answers."""
    return np.percentile(np.abs(right), 75, axis=0)


def quadrant_numbers(scores: Float[np.ndarray, "*n 2"], limits: Float[np.ndarray, " 2"]) -> Int[np.ndarray, " *n"]:
    return (np.abs(scores) > limits) @ [1, 2]


def quadrants(run: Run, method: str | None = None, layer: int | None = None) -> pd.DataFrame:
    """A row per example, with its quadrant at a layer, by the limits of the training fold's right answers."""
    method, layer = dud_method(run, method), quadrant_layer(run.n_layers) if layer is None else layer
    if layer not in range(run.n_layers):
        raise MechuqError(f"The layer must be from 0 to {run.n_layers - 1}, not {layer}.")
    scores, wrong, rows = _profiles(run, method)[:, :, layer], labels(run).wrong, usable(run, method)
    rows &= ~run.table["empty"].to_numpy()
    number = np.zeros(len(run), dtype=int)
    for train, test in splits(run, rows):
        number[test] = quadrant_numbers(scores[test], quadrant_limits(scores[train & ~wrong]))
    quadrant = pd.Categorical.from_codes(number, QUADRANTS)
    return run.table[["id", "confidence"]].assign(wrong=wrong, layer=layer, quadrant=quadrant)[rows]


def quadrant_summary(run: Run, method: str | None = None, layer: int | None = None) -> pd.DataFrame:
    """A row per quadrant: its error rate, and the mean confidence of its right and of its wrong answers."""
    return by_quadrant(quadrants(run, method, layer))


def by_quadrant(table: pd.DataFrame) -> pd.DataFrame:
    table = table.assign(
        right=table["confidence"].mask(table["wrong"]), erring=table["confidence"].where(table["wrong"])
    )
    return (
        table.groupby("quadrant", observed=False)
        .agg(
            n=("id", "size"),
            error_rate=("wrong", "mean"),
            confidence_right=("right", "mean"),
            confidence_wrong=("erring", "mean"),
        )
        .reset_index()
    )


def ablations(run: Run, method: str | None = None, resamples: int = 1000, progress: bool = True) -> pd.DataFrame:
    """The probe's AUROC with one module alone, or without a third of the layers, and the paired change from all."""
    method = dud_method(run, method)
    sites = np.arange(2 * run.n_layers).reshape(2, -1)
    thirds = zip(("early", "middle", "deep"), np.array_split(np.arange(run.n_layers), 3), strict=True)
    kept = {"all": None, **module_columns(run)}
    kept |= {f"without {name} layers": np.delete(sites, third, axis=1).flatten().tolist() for name, third in thirds}
    scores = [held_out(run, method, c).score for c in tqdm(kept.values(), "Ablations", delay=2, disable=not progress)]
    table = paired_aurocs(run, compared_rows(run)[method][0], scores, resamples)
    return table.assign(features=list(kept), change=table["difference"])[["features", "auroc", "change", "low", "high"]]


def module_columns(run: Run) -> dict[str, list[int]]:
    """The columns of a profile that are left with one module alone."""
    attention, mlp = np.arange(2 * run.n_layers).reshape(2, -1).tolist()
    return {"attention only": attention, "MLP only": mlp}


def noise_trial(run: Run, resamples: int = 1000) -> pd.DataFrame:
    """AUROC against noise, for a run that holds one kind of DUD at several levels of it. A row per level and features.

    The `features` are DUD's scores, which are divided by the total effect; the probability that each restoration gives
    back, not divided, read by the same probe; and the total effect alone, with its sign chosen on the training fold.
    `dud_gradient` never divides. `difference`, `low` and `high` are the paired change from the method's own features.
    """
    if not (methods := noise_methods(run)):
        raise MechuqError(f"{run.path} does not hold one kind of DUD at two or more levels of noise.")
    judged, table = compared_rows(run), []
    for method in methods:
        if run.methods[method].kind == "dud_gradient":
            scores = {UNDIVIDED: raw_scores(run, method)}
        else:
            key = ("undivided", method, registered_probe(run, method))
            scores = {DIVIDED: raw_scores(run, method), UNDIVIDED: run.remember(key, partial(_undivided, run, method))}
        scores[TOTAL_EFFECT] = _total_effect(run, method)
        found = paired_aurocs(run, judged[method][0], list(scores.values()), resamples)
        table.append(found.assign(method=method, noise_ratio=_ratio(run, method), features=list(scores)))
    return pd.concat(table).set_index(["method", "noise_ratio", "features"]).reset_index()


def noise_methods(run: Run) -> list[str]:
    """Of the most exact kind of DUD that has several levels of noise, a method for each, the weakest first."""
    for kind in DUD_KINDS:
        if len(by_ratio := {_ratio(run, name): name for name in reversed(run.of_kind(kind))}) > 1:
            return [by_ratio[ratio] for ratio in sorted(by_ratio)]
    return []


def _ratio(run: Run, method: str) -> float:
    return float(run.methods[method].prepared["noise_ratio"])


def _undivided(run: Run, method: str) -> Values:
    task = Task.of(run, method)
    given_back = np.full_like(task.features, np.nan)
    pairs = zip(run.arrays(method, "p_restored"), run.arrays(method, "p_corrupt"), strict=True)
    for row, (restored, corrupt) in enumerate(pairs):
        if restored is not None and corrupt is not None:
            given_back[row] = (restored - corrupt).sum(-1).flatten() / max(1, len(corrupt))
    return out_of_fold(run, usable(run, method), replace(task, features=given_back).predict)


def _total_effect(run: Run, method: str) -> Values:
    effect, wrong = run.results(method)["total_effect"].to_numpy(dtype=float), labels(run).wrong

    def predict(train: Mask, test: Mask) -> Values:
        return effect[test] if auroc(wrong[train], effect[train]) >= 0.5 else -effect[test]

    return out_of_fold(run, usable(run, method), predict)
