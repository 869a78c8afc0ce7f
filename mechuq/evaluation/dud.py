"""DUD's restoration scores over a run: their shape, and which layers tell wrong answers from right ones."""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.stats import binomtest
from tqdm.auto import tqdm

from mechuq.errors import MechuqError
from mechuq.evaluation.comparison import compared_rows, paired_aurocs
from mechuq.evaluation.heldout import (
    Mask,
    held_out,
    labels,
    splits,
    usable,
)
from mechuq.evaluation.metrics import auroc
from mechuq.probes.base import FOLDS
from mechuq.runs import Run

# The kinds of each direction, the most exact first. Those of the gradient give changes in log-probability, not scores.
RESTORING = ("dud", "dud_answer", "dud_gradient")
NOISING = ("dud_noising", "dud_noising_answer", "dud_noising_gradient")
GRADIENTS = (RESTORING[-1], NOISING[-1])
DUD_KINDS = (*RESTORING[:-1], *NOISING[:-1], *GRADIENTS)
MODULES = ("attention", "mlp")
QUADRANTS = ("Q1 neither", "Q2 attention", "Q3 MLP", "Q4 both")
_SIMULATED_SITES = 200_000


def dud_method(run: Run, method: str | None) -> str:
    """The method named, or else the run's most exact kind of DUD."""
    return run.first_of_kind(DUD_KINDS, method)


def of_each_direction(run: Run) -> list[str]:
    """The run's most exact DUD that restores, and its most exact that noises."""
    return [*run.of_kind(*RESTORING)[:1], *run.of_kind(*NOISING)[:1]]


def direction(run: Run, method: str) -> str:
    """As `trace` calls it."""
    return "corrupt" if run.methods[method].kind in NOISING else "restore"


def noise_ratio(run: Run, method: str) -> float:
    return float(run.methods[method].prepared["noise_ratio"])


def papers_layers(first: int, last: int, n_layers: int) -> range:
    """The layers that lie as far up as these do among the paper's 32."""
    start = min(round(first * n_layers / 32), n_layers - 1)
    return range(start, max(start + 1, round((last + 1) * n_layers / 32)))


def profiles_of(run: Run, method: str) -> Float[np.ndarray, "n 2 layer"]:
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
    profiles, (labelled, wrong) = profiles_of(run, method), labels(run)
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
    """Each site's AUROC alone: its mean and spread over the folds, with its sign chosen on the training fold.

    `chance_low` and `chance_high` are the `chance_range` of the best site.
    """
    method = dud_method(run, method)
    profiles, wrong = profiles_of(run, method), labels(run).wrong

    def each_site(rows: Mask) -> Float[np.ndarray, "2 layer"]:
        return np.apply_along_axis(lambda scores: auroc(wrong[rows], scores), 0, profiles[rows])

    rows = usable(run, method)
    by_fold = [
        np.where(each_site(train) >= 0.5, tested := each_site(test), 1 - tested)
        for train, test in splits(run, rows)
        if len(np.unique(wrong[test])) == 2
    ]
    if not by_fold:
        raise MechuqError("No fold has both right and wrong answers.")
    table = by_site({"auroc": np.mean(by_fold, axis=0), "spread": np.std(by_fold, axis=0)})
    return table.assign(**chance_range(rows.sum(), wrong[rows].sum(), len(table)))


def chance_range(answers: int, wrong: int, sites: int) -> dict[str, float]:
    """Where the best of so many sites lies 95 times in 100, by `layer_auroc`, if none knows anything of the labels.

    The sites are taken as independent. The best of sites that move together is a little lower.
    """
    # A fold's AUROC is about normal, with the variance of the Mann-Whitney statistic.
    deviation = np.sqrt(FOLDS * (answers + FOLDS) / (12 * wrong * (answers - wrong)))
    by_fold = np.random.default_rng(0).normal(0, deviation, (FOLDS, _SIMULATED_SITES))
    one_site = 0.5 + (np.sign(by_fold.sum(0) - by_fold) * by_fold).mean(0)
    low, high = np.quantile(one_site, np.power([0.025, 0.975], 1 / sites)).clip(max=1)
    return {"chance_low": float(low), "chance_high": float(high)}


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
    scores, wrong, rows = profiles_of(run, method)[:, :, layer], labels(run).wrong, usable(run, method)
    rows &= ~run.table["empty"].to_numpy()
    number = np.zeros(len(run), dtype=int)
    for train, test in splits(run, rows):
        number[test] = quadrant_numbers(scores[test], quadrant_limits(scores[train & ~wrong]))
    quadrant = pd.Categorical.from_codes(number, QUADRANTS)
    return run.table[["id", "confidence"]].assign(wrong=wrong, layer=layer, quadrant=quadrant)[rows]


def quadrant_summary(run: Run, method: str | None = None, layer: int | None = None) -> pd.DataFrame:
    """A row per quadrant: its error rate with Wilson's 95% interval, and the mean confidence of each kind of answer."""
    return by_quadrant(quadrants(run, method, layer))


def by_quadrant(table: pd.DataFrame) -> pd.DataFrame:
    table = table.assign(
        right=table["confidence"].mask(table["wrong"]), erring=table["confidence"].where(table["wrong"])
    )
    summary = (
        table.groupby("quadrant", observed=False)
        .agg(
            n=("id", "size"),
            error_rate=("wrong", "mean"),
            confidence_right=("right", "mean"),
            confidence_wrong=("erring", "mean"),
        )
        .reset_index()
    )
    summary[["error_rate_low", "error_rate_high"]] = [
        binomtest(round(row.error_rate * row.n), row.n).proportion_ci(method="wilson") if row.n else (np.nan, np.nan)
        for row in summary.itertuples()
    ]
    return summary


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
