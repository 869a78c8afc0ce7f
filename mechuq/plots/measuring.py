"""Measuring the analyses of each run, and transfer between runs. A report spends its time here, in training probes."""

import json
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import product
from typing import NamedTuple

import pandas as pd
from tqdm.auto import tqdm

from mechuq.errors import MechuqError
from mechuq.evaluation.comparison import label_name, run_names
from mechuq.evaluation.heldout import labels
from mechuq.evaluation.paper_claims import transfer_claims
from mechuq.evaluation.robustness import transfer_pair
from mechuq.plots.analyses import ANALYSES, Analysis
from mechuq.plots.numbers import Numbers
from mechuq.runs import Run

SHARED_KINDS = ("transfer", "transfer-claims")


class Missing(NamedTuple):
    """An analysis that could not be made, such as for too few wrong answers."""

    run: str
    analysis: Analysis
    reason: str


def measure(runs: Mapping[str, Run], progress: bool = True) -> tuple[Numbers, list[Missing]]:
    """The analyses of each run on its own, by the runs' names."""
    work = [(name, *job) for name, run in runs.items() for job in _jobs(run)]
    parts, missing = [("runs", _about(name, run)) for name, run in runs.items()], []
    for name, analysis, make, keys in tqdm(work, "Analysing", unit="table", delay=2, disable=not progress):
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # the metrics have them as notes
                table = make().drop(columns="run", errors="ignore")
        except MechuqError as error:  # the rest of the report still stands
            missing.append(Missing(name, analysis, str(error)))
        else:
            parts.append((analysis.name, table.assign(run=name, **keys)[["run", *keys, *table.columns]]))
    return Numbers.of(parts), missing


def _jobs(run: Run) -> Iterator[tuple[Analysis, Callable[[], pd.DataFrame], dict[str, str]]]:
    has_labels = labels(run).labelled.any()
    for analysis in ANALYSES:
        if analysis.table is None or (analysis.needs_labels and not has_labels):
            continue
        if analysis.per_method:
            for method in analysis.applies(run):
                yield analysis, partial(analysis.table, run, method), {"of": method}
        elif analysis.applies(run):
            yield analysis, partial(analysis.table, run), {}


def _about(name: str, run: Run) -> pd.DataFrame:
    """A run's row of the table `runs`."""
    (labelled, wrong), model = labels(run), run.manifest["model"]
    weights = {key: model[key] for key in ("fingerprint", "float16_fingerprint", "weights") if key in model}
    row = {"run": name, "model": run.model, "dataset": run.dataset, "given_answers": run.given_answers}
    row |= {"label": label_name(run), "answers": len(run), "labelled": labelled.sum(), "wrong": wrong.sum()}
    row |= {"note": run.unfinished() or "", "fingerprint": model["fingerprint"], "weights": json.dumps(weights)}
    return pd.DataFrame([row | {"run_id": run.manifest["run_id"]}])


def measure_together(
    runs: Mapping[str, Run], transfer: Iterable[Run] | None, progress: bool = True
) -> tuple[Numbers, list[Missing]]:
    """Each run's numbers, and those of transfer. A run that is only in `transfer` gets no others."""
    carried = {run.path.resolve(): run for run in (runs.values() if transfer is None else transfer)}
    outside = [run for path, run in carried.items() if path not in {own.path.resolve() for own in runs.values()}]
    names = run_names([*runs.values(), *outside])[len(runs) :]
    guests = {name: run for name, run in zip(names, outside, strict=True) if name not in runs}
    numbers, missing = measure(runs, progress)
    numbers = Numbers.of([*numbers.tables.items(), *(("runs", _about(name, run)) for name, run in guests.items())])
    every = {**runs, **guests}
    among = [name for name, run in every.items() if run.path.resolve() in carried]
    return with_transfer(numbers, every, every, among, progress).ordered(list(every)), missing


def with_transfer(
    numbers: Numbers, present: Mapping[str, Run], new: Collection[str], among: Collection[str], progress: bool = True
) -> Numbers:
    """Bring transfer up to date, as far as the runs that are `present` allow. The rest stays as it is.

    Args:
        numbers: Those of each run on its own, and any of transfer from before, which may name runs that are gone.
        present: The runs that can be read, by name.
        new: The names of those that have just been measured.
        among: The names of the runs between which probes are carried.
        progress: Show a progress bar.
    """
    groups, earlier = numbers.by_model(among), numbers.table("transfer")
    cells = dict(list(earlier.groupby(["train", "run"]))) if len(earlier) else {}
    claims = dict(list(numbers.table("transfer-claims").groupby("run")))
    has_shrunk = not {name for pair in cells for name in pair} <= {name for group in groups for name in group}
    parts = [(kind, table) for kind, table in numbers.tables.items() if kind not in SHARED_KINDS]
    for group in groups:
        here = {name: present[name] for name in group if name in present and labels(present[name]).labelled.any()}
        due = [pair for pair in product(here, here) if pair not in cells or set(pair) & set(new)]
        for train, test in tqdm(due, "Transfer", unit="pair", delay=2, disable=not progress):
            cells[train, test] = transfer_pair(here[train], here[test]).assign(train=train, run=test)
        parts += [("transfer", cells[pair]) for pair in product(group, group) if pair in cells]
        if len(group) > 1:
            is_whole = set(group) <= set(present)  # or else a claim from fewer runs would replace one from more
            stale = [name for name in here if (due or has_shrunk) and (is_whole or name not in claims)]
            claims |= transfer_claims(here, stale)
            parts += [("transfer-claims", claims[name]) for name in group if name in claims]
    return Numbers.of(parts)
