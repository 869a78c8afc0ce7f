"""The numbers that need several runs at once: probes carried from one to another, and the DUD paper's claim of that."""

from collections.abc import Collection, Iterable, Mapping
from itertools import product

import pandas as pd
from tqdm.auto import tqdm

from mechuq.evaluation.comparison import run_names
from mechuq.evaluation.heldout import labels
from mechuq.evaluation.paper_claims import transfer_claim
from mechuq.evaluation.robustness import transfer_pair
from mechuq.report.measuring import Missing, about, claims_under_both_labels, measure, under_both_labels
from mechuq.report.numbers import Numbers
from mechuq.runs import Run

SHARED_KINDS = ("transfer", "transfer-claims")


def measure_together(
    runs: Mapping[str, Run], transfer: Iterable[Run] | None, progress: bool = True
) -> tuple[Numbers, list[Missing]]:
    """Each run's numbers, and those of transfer. A run that is only in `transfer` gets no others."""
    carried = {run.path.resolve(): run for run in (runs.values() if transfer is None else transfer)}
    outside = [run for path, run in carried.items() if path not in {own.path.resolve() for own in runs.values()}]
    names = run_names([*runs.values(), *outside])[len(runs) :]
    guests = {name: run for name, run in zip(names, outside, strict=True) if name not in runs}
    numbers, missing = measure(runs, progress)
    numbers = Numbers.of(
        [*numbers.tables.items(), *(("runs", about(run).assign(run=name)) for name, run in guests.items())]
    )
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
    carried, earlier = numbers.table("runs", among), numbers.table("transfer")
    cells = dict(list(earlier.groupby(["train", "run"]))) if len(earlier) else {}
    claims = dict(list(numbers.table("transfer-claims").groupby("run")))
    has_shrunk = not {name for pair in cells for name in pair} <= set(carried["run"])
    parts = [(kind, table) for kind, table in numbers.tables.items() if kind not in SHARED_KINDS]
    for group in carried.groupby("fingerprint")["run"].agg(list):
        here = {name: present[name] for name in group if name in present and labels(present[name]).labelled.any()}
        due = [pair for pair in product(here, here) if pair not in cells or set(pair) & set(new)]
        for train, test in tqdm(due, "Transfer", unit="pair", delay=2, disable=not progress):
            cells[train, test] = transfer_pair(here[train], here[test]).assign(train=train, run=test)
        parts += [("transfer", cells[pair]) for pair in product(group, group) if pair in cells]
        if len(group) > 1:
            is_whole = set(group) <= set(present)  # or else a claim from fewer runs would replace one from more
            stale = [name for name in here if (due or has_shrunk) and (is_whole or name not in claims)]
            claims |= _claims(here, stale)
            parts += [("transfer-claims", claims[name]) for name in group if name in claims]
    return Numbers.of(parts)


def _claims(runs: Mapping[str, Run], wanted: Collection[str]) -> dict[str, pd.DataFrame]:
    views = {name: under_both_labels(run) for name, run in runs.items()}
    claims = [transfer_claim([own[index] for own in views.values()]) for index in (0, -1)]
    return {name: claims_under_both_labels(views[name], claims[:1], claims[1:]).assign(run=name) for name in wanted}
