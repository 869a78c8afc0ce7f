"""Methods side by side: AUROC, ECE and PRR with intervals, and paired differences."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from tqdm.auto import tqdm

from mechuq.errors import MechuqError
from mechuq.evaluation.heldout import Mask, Values, held_out, labels, raw_scores, registered_probe, usable
from mechuq.evaluation.intervals import FEWEST_GROUPS, Gaps, estimate, interval, with_intervals
from mechuq.evaluation.metrics import auroc, bin_gaps, prr
from mechuq.model.fingerprint import same_weights
from mechuq.runs import Run
from mechuq.runs.results import is_nearly_all

METRICS = ("auroc", "ece", "prr")
_NO_INTERVAL = (np.nan, np.nan)
CONTROLS = ("length", "question_only")
COLUMNS = [
    *("model", "dataset", "method", "n"),
    *(f"{metric}{end}" for metric in METRICS for end in ("", "_low", "_high")),
    *("seconds_per_answer", "n_wrong", "failures", "subset", "given_answers", "label", "run", "note"),
]


def as_runs(runs: Run | Iterable[Run]) -> list[Run]:
    found = [runs] if isinstance(runs, Run) else list(runs)
    if not found or not all(isinstance(run, Run) for run in found):
        raise MechuqError("Expected a run from mechuq.open_run, or a list of them.")
    return found


def model_numbers(models: Iterable[Mapping[str, Any]]) -> list[int]:
    """The same number for descriptions of the same weights, counted from 0.

    An older description may match two models that newer ones tell apart, so each must match all of its group.
    """
    groups: list[list[Mapping[str, Any]]] = []
    numbers = []
    for model in models:
        matching = (number for number, group in enumerate(groups) if all(same_weights(model, one) for one in group))
        numbers.append(next(matching, len(groups)))
        if numbers[-1] == len(groups):
            groups.append([])
        groups[numbers[-1]].append(model)
    return numbers


def by_model(runs: Sequence[Run]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run, number in zip(runs, model_numbers(run.manifest["model"] for run in runs), strict=True):
        groups[number].append(run)
    return list(groups.values())


def run_names(runs: Sequence[Run]) -> list[str]:
    """The shortest of a few kinds of name that tells the runs apart."""
    short = [run.model.rstrip("/\\").replace("\\", "/").rpartition("/")[2] for run in runs]
    datasets = [f"{run.dataset}, given answers" if run.given_answers else run.dataset for run in runs]
    candidates = [datasets, [f"{dataset}, {model}" for dataset, model in zip(datasets, short, strict=True)]]
    candidates += [[run.path.name for run in runs], [f"{number}. {name}" for number, name in enumerate(datasets, 1)]]
    return next(names for names in candidates if len(set(names)) == len(runs))


def compared_rows(run: Run, methods: Sequence[str] | None = None) -> dict[str, tuple[Mask, bool]]:
    """For each method, the examples on which it is judged, and whether they are a subset of its own.

    Methods are judged on the examples that all of them scored. One that was tried on fewer examples, or that
    failed on most, would shrink that set for the rest: it is judged on those of them that it did score.
    """
    labelled = labels(run).labelled
    common, found = labelled.copy(), {}
    for method in run.methods if methods is None else methods:
        tried, scored = labelled & run.results(method)["tried"].to_numpy(), usable(run, method)
        is_subset = not is_nearly_all(tried.sum(), labelled.sum()) or 2 * scored.sum() < labelled.sum()
        found[method] = scored, is_subset
        if not is_subset:
            common &= scored
    return {method: (common & scored, is_subset) for method, (scored, is_subset) in found.items()}


def evaluate(
    runs: Run | Iterable[Run], methods: Sequence[str] | None = None, resamples: int = 1000, progress: bool = True
) -> pd.DataFrame:
    """A row per run and method: AUROC, ECE and PRR with 95% intervals, and the seconds that an answer costs.

    What cannot be computed, for lack of right or wrong answers, is NaN. The `note` column and a warning say why.
    """
    found = as_runs(runs)
    work = [
        (run, name, method, rows, subset)
        for run, name in zip(found, run_names(found), strict=True)
        for method, (rows, subset) in compared_rows(run, methods).items()
    ]
    table = []
    for run, name, method, rows, subset in tqdm(work, "Evaluating", unit="method", delay=2, disable=not progress):
        results = run.results(method)
        about = {"model": run.model, "dataset": run.dataset, "given_answers": run.given_answers, "run": name}
        table.append(
            about
            | {"method": method, "n": rows.sum(), "n_wrong": labels(run).wrong[rows].sum(), "subset": subset}
            | {"seconds_per_answer": results["seconds"].mean(), "failures": results["error"].notna().sum()}
            | {"label": label_name(run)}
            | _measure(run, method, rows, resamples)
        )
    for note in dict.fromkeys(row["note"] for row in table if row["note"]):
        warnings.warn(note, stacklevel=2)
    return pd.DataFrame(table, columns=COLUMNS)


def on_the_same_examples(metrics: pd.DataFrame) -> pd.DataFrame:
    """The rows of one run's metrics that can be ranked. A subset's figures are from other examples."""
    return metrics if metrics["subset"].all() else metrics[~metrics["subset"]]


def label_name(run: Run) -> str:
    rules = run.answers["label_rule"].where(run.answers["given_correct"].isna(), "given")
    return run.label or ", ".join(sorted(set(rules)))


def _measure(run: Run, method: str, rows: Mask, resamples: int) -> dict[str, Any]:
    try:
        found = bootstrap(run, method, rows, resamples)
    except MechuqError as error:
        return {"note": str(error)}
    return {"note": found.note} | found.named()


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

        found = estimate(metrics_and_gaps, groups, run.seed, resamples)
        (values, gaps), (draws, gap_draws) = (np.split(one, [len(METRICS)], axis=-1) for one in found)
        has_gaps = (n_groups := len(np.unique(groups))) >= FEWEST_GROUPS and risk is not None
        return cls(values, draws, gaps=Gaps.of(gaps, gap_draws, n_groups) if has_gaps else None)

    def named(self) -> dict[str, float]:
        intervals = _intervals(self.draws, self.gaps.interval() if self.gaps else _NO_INTERVAL)
        return with_intervals(METRICS, self.values, intervals)

    def intervals_minus(self, other: "Bootstrap") -> list[tuple[float, float]]:
        """Of each metric's paired difference from another method's, on the same rows."""
        of_ece = self.gaps.interval_minus(other.gaps) if self.gaps and other.gaps else _NO_INTERVAL
        return _intervals(self.draws - other.draws, of_ece)


def _intervals(draws: Float[np.ndarray, "resample 3"], of_ece: tuple[float, float]) -> list[tuple[float, float]]:
    return [of_ece if metric == "ece" else interval(values) for metric, values in zip(METRICS, draws.T, strict=True)]


def bootstrap(run: Run, method: str, rows: Mask, resamples: int = 1000) -> Bootstrap:
    def work() -> Bootstrap:
        if not rows.any():
            raise MechuqError("No labelled answer has a score.")
        score, note = raw_scores(run, method), ""
        try:
            risk = held_out(run, method).risk
        except MechuqError as error:  # too few examples to calibrate
            risk, note = None, str(error)
        return Bootstrap.of(run, rows, score, risk, resamples)._replace(note=note)

    return run.remember(("bootstrap", method, registered_probe(run, method), rows.tobytes(), resamples), work)


def compare(run: Run, method: str, other: str, resamples: int = 1000) -> pd.DataFrame:
    """A row per metric: `method` minus `other`, on the examples on which both are judged, with a 95% interval."""
    for name in (method, other):
        run.results(name)  # refuses an unknown name
    judged = compared_rows(run)
    rows = judged[method][0] & judged[other][0]
    first, second = (bootstrap(run, name, rows, resamples) for name in (method, other))
    low, high = zip(*first.intervals_minus(second), strict=True)
    about = {"method": method, "other": other, "metric": METRICS, "n": rows.sum()}
    return pd.DataFrame(about | {"difference": first.values - second.values, "low": low, "high": high})


def paired_aurocs(run: Run, rows: Mask, scores: Sequence[Values], resamples: int = 1000) -> pd.DataFrame:
    """A row per score: its `auroc`, and its `difference` from the first score's, each with a 95% interval."""
    wrong, groups = labels(run).wrong[rows], run.table["group"].to_numpy()[rows]
    judged = [score[rows] for score in scores]

    def aurocs(chosen: np.ndarray) -> Values:
        return np.array([auroc(wrong[chosen], score[chosen]) for score in judged])

    values, draws = estimate(aurocs, groups, run.seed, resamples)
    table = pd.DataFrame({"n": len(wrong), "auroc": values})
    table[["auroc_low", "auroc_high"]] = [interval(own) for own in draws.T]
    table["difference"] = values - values[0]
    table[["low", "high"]] = [interval(own - draws[:, 0]) for own in draws.T]
    return table


def across_models(runs: Iterable[Run], metric: str = "auroc") -> pd.DataFrame:
    """One metric, with a row per method and a column per run, ordered by dataset and model."""
    table = evaluate(runs, progress=False).sort_values(["dataset", "model"], kind="stable")
    return by_method(table, "run", metric)


def by_method(table: pd.DataFrame, column: str, metric: str) -> pd.DataFrame:
    """A row per method, and a column for each value of `column`, in their first order. Subsets are marked."""
    wide = table.pivot(index="method", columns=column, values=metric)
    wide = wide.loc[table["method"].unique(), table[column].unique()].rename_axis(columns=None)
    wide = wide.rename(columns={name: f"{column}:{name}" for name in ("method", "note")})  # the table's own columns
    partial = table[table["subset"]].groupby("method")["n"].min().map("on a subset of {}".format)
    marks = {"note": partial.reindex(wide.index, fill_value="")} if len(partial) else {}
    return wide.assign(**marks).reset_index()
