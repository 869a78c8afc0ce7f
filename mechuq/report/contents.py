"""The kinds of figure, and the figures and tables that compare runs. All are made from `Numbers`, and need no run."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import pandas as pd
import plotly.graph_objects as go

from mechuq.evaluation.comparison import METRICS, by_method
from mechuq.evaluation.paper_claims import by_claim
from mechuq.plots import (
    ablation,
    agreement,
    calibration,
    cases,
    claim,
    cost,
    gain,
    layers,
    learning,
    noise,
    quadrant,
    ranking,
    rejection,
    restoration,
    similarity,
    sweep,
    transfer_grid,
)  # fmt: skip
from mechuq.report.numbers import Numbers

# Each takes a table and a `look`. Published folders of version 1 store these names.
FIGURES: dict[str, Callable[..., go.Figure]] = {
    "ablations": ablation.draw,
    "added": gain.draw_added,
    "agreement": agreement.draw,
    "cases": cases.draw,
    "claims": claim.draw,
    "cosine": similarity.draw,
    "cost": cost.draw,
    "layers": layers.draw,
    "leads": gain.draw_leads,
    "learning": learning.draw,
    "noise": noise.draw,
    "overview": transfer_grid.draw_overview,
    "quadrants": quadrant.draw,
    "ranking": ranking.draw,
    "rejection": rejection.draw,
    "reliability": calibration.draw,
    "restoration": restoration.draw,
    "sweeps": sweep.draw,
    "transfer": transfer_grid.draw,
}
MOST_PANELS = 8
MEANINGS = {
    "auroc": "AUROC is the chance that a wrong answer scores above a right one, so 0.5 is guessing.",
    "ece": "ECE is the mean gap between predicted and real accuracy. Lower is better.",
    "prr": "PRR is the gain from rejecting high scores: 0 for a random order, 1 for the best.",
}
INTERVALS = "Bars are 95% intervals, and hollow points are from a subset of the answers."


@dataclass(frozen=True)
class Item:
    """A table yet to be made, or the numbers that one of `FIGURES` draws. `name` is that of its files."""

    name: str
    title: str
    caption: str
    make: Callable[[], pd.DataFrame]
    figure: str | None = None


def slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-").lower()[:60]


def run_slugs(names: Sequence[str]) -> list[str]:
    slugs = [slug(name) for name in names]
    distinct = all(slugs) and len(set(slugs)) == len(slugs)
    return slugs if distinct else [f"{number}-{name}" for number, name in enumerate(slugs, 1)]


def overall_items(numbers: Numbers) -> Iterator[Item]:
    """The comparison of the runs that have labels."""
    about = numbers.table("runs")
    names = about["run"][(about["labelled"] > 0) & about["run"].isin(numbers.table("metrics")["run"])].tolist()
    batches = [names[start : start + MOST_PANELS] for start in range(0, len(names), MOST_PANELS)]
    for metric, (number, batch) in product(METRICS, enumerate(batches, 1)):
        name = metric if number == 1 else f"{metric}-{number}"
        make = partial(ranking.numbers, numbers.table("metrics", batch), metric)
        yield Item(name, metric.upper(), f"{MEANINGS[metric]} {INTERVALS}", make, "ranking")
    for metric in METRICS if len(names) > 1 else ():
        metrics = numbers.table("metrics", names).sort_values(["dataset", "model"], kind="stable")
        make = partial(by_method, metrics, "run", metric)
        yield Item(f"{metric}-by-run", f"{metric.upper()} by dataset and model", MEANINGS[metric], make)
    for number, (model, table) in enumerate(transfers(numbers), 1):
        caption = f"Probes for {model}, trained on one run and tested on another, without any questions that the two "
        caption += "share. The diagonal is cross-validated."
        yield from (Item(f"transfer-{number}", "Transfer", caption, table.copy, kind) for kind in ("transfer", None))


def transfers(numbers: Numbers) -> Iterator[tuple[str, pd.DataFrame]]:
    """For each model with several runs, the cells of the probes that were carried between them."""
    for _, about in numbers.table("runs").groupby("fingerprint", sort=False):
        table = numbers.table("transfer", about["run"]).rename(columns={"run": "test"})
        if len(table) and len(carried := table["method"][table["train"] != table["test"]].unique()):
            by_probe = pd.concat([table[table["method"] == method] for method in carried], ignore_index=True)
            yield about["model"].iloc[0], by_probe[["method", "train", "test", "n_train", "n", "auroc"]]


def claim_items(numbers: Numbers) -> Iterator[Item]:
    if len(table := claim_table(numbers)):
        caption = "A claim holds if the whole 95% interval lies on the side of the bound that it needs"
        yield Item("claims", "The papers' claims", f"{caption}, which is shaded.", table.copy, "claims")
        yield Item("claims", "The papers' claims", f"{caption}.", table.copy)


def claim_table(numbers: Numbers) -> pd.DataFrame:
    tables = [table for kind in ("claims", "transfer-claims") if len(table := numbers.table(kind))]
    return by_claim(pd.concat(tables)) if tables else pd.DataFrame()
