"""Which figures and tables a report has, with their captions."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product

import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.evaluation import span_metrics
from mechuq.evaluation.comparison import METRICS, by_method, by_model, run_names
from mechuq.evaluation.profiles import DUD_KINDS
from mechuq.evaluation.tokens import FLUE_KINDS
from mechuq.plots import (
    ablation,
    agreement,
    calibration,
    cases,
    claim,
    cost,
    layers,
    quadrant,
    ranking,
    rejection,
    restoration,
    similarity,
    sweep,
    transfer_grid,
)  # fmt: skip
from mechuq.store import Run

# Published folders store these names.
FIGURES: dict[str, Callable[[pd.DataFrame], go.Figure]] = {
    "ablations": ablation.draw,
    "agreement": agreement.draw,
    "cases": cases.draw,
    "claims": claim.draw,
    "cosine": similarity.draw,
    "cost": cost.draw,
    "layers": layers.draw,
    "quadrants": quadrant.draw,
    "ranking": ranking.draw,
    "rejection": rejection.draw,
    "reliability": calibration.draw,
    "restoration": restoration.draw,
    "sweeps": sweep.draw,
    "transfer": transfer_grid.draw,
}
# One figure tells at most so many runs apart. More than that are shown so many at a time.
_MOST_RANKED, _RANKED_TOGETHER = 6, 4
# Each label rule trains every probe again, so these, which the DUD paper's tables do not have, are spared that.
_NOT_RETRAINED = ("dud_answer", "dud_gradient", "flue", "token_probe")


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


def run_slugs(runs: Sequence[Run]) -> list[str]:
    slugs = [slug(name) for name in run_names(runs)]
    distinct = all(slugs) and len(set(slugs)) == len(slugs)
    return slugs if distinct else [f"{number}-{name}" for number, name in enumerate(slugs, 1)]


def overall_items(runs: Sequence[Run], transfer: Iterable[Run] | None = None) -> Iterator[Item]:
    meanings = {
        "auroc": "The chance that a wrong answer scores above a right one. 0.5 is chance.",
        "ece": "The mean gap between predicted and real accuracy. Lower is better.",
        "prr": "The gain from rejecting high scores: 0 for a random order, 1 for the best.",
    }
    names, size = run_names(runs), len(runs) if len(runs) <= _MOST_RANKED else _RANKED_TOGETHER
    batches = [names[start : start + size] for start in range(0, len(names), size)]
    if len(batches) > 1 and len(batches[-1]) == 1:
        batches[-2:] = [batches[-2] + batches[-1]]
    for metric, (number, batch) in product(METRICS, enumerate(batches, 1)):
        caption = f"{meanings[metric]} Bars are 95% intervals, and hollow points are from a subset."
        name = metric + f"-{number}" * (number > 1)
        yield Item(name, metric.upper(), caption, partial(_ranked, runs, batch, metric), "ranking")
    for metric in METRICS * (len(runs) > 1):
        title = f"{metric.upper()} by dataset and model"
        yield Item(f"{metric}-by-run", title, meanings[metric], partial(evaluation.across_models, runs, metric))

    transfer = list(runs if transfer is None else transfer)
    for number, alike in enumerate((found for found in by_model(transfer) if len(found) > 1), 1):
        caption = f"Probes for {alike[0].model}, trained on one run and tested on another, less any questions that "
        caption += "the two share. The diagonal is cross-validated."
        make = cache(partial(evaluation.transfer, alike, progress=False))
        yield from (Item(f"transfer-{number}", "Transfer", caption, make, kind) for kind in ("transfer", None))
    if any(run.of_kind("dud", "dud_answer", "flue") for run in runs):
        make = cache(partial(evaluation.claims, runs, transfer))
        caption = "A claim holds if the whole 95% interval lies on the side of the bound that it needs"
        yield Item("claims", "The papers' claims", f"{caption}, which is shaded.", make, "claims")
        yield Item("claims", "The papers' claims", f"{caption}.", make)


def _ranked(runs: Sequence[Run], names: Sequence[str], metric: str) -> pd.DataFrame:
    metrics = evaluation.evaluate(runs, progress=False)
    return ranking.numbers(metrics[metrics["run"].isin(names)], metric)


def run_items(run: Run) -> Iterator[Item]:
    caption = "Predicted against real accuracy for the best methods, out of fold."
    yield Item("reliability", "Reliability", caption, partial(calibration.numbers, run), "reliability")
    caption = "What is left when the answers with the highest scores are rejected."
    yield Item("rejection", "Rejection", caption, partial(rejection.numbers, run), "rejection")
    caption = "Measured time, with the answer's generation and all other shared work that a method needs."
    yield Item("cost", "Cost against AUROC", caption, partial(evaluation.evaluate, run, progress=False), "cost")
    for index, method in enumerate(run.of_kind(*DUD_KINDS)):
        yield from _dud_items(run, method, main=index == 0)
    for method in run.of_kind(*FLUE_KINDS)[:1]:
        yield from _flue_items(run, method)
    for method in run.of_kind("dud", "dud_answer", "flue", "token_entropy")[:1]:
        caption = f"The value that {method} gives each token of the most confident errors and most hesitant truths."
        yield Item("cases", "Token by token", caption, partial(cases.numbers, run, method), "cases")
    if run.answers["spans"].notna().any():
        caption = "Against the labelled spans, with folds and 95% intervals by source."
        yield Item("spans", "Finding the wrong words", caption, partial(_spans, run))
    if run.of_kind("head_ablation"):
        caption = (
            "The AUROC of each head's exact effect alone, for the best ten. The intervals hold for all heads at once."
        )
        yield Item("heads", "Heads that tell right from wrong", caption, lambda: evaluation.telling_heads(run).head(10))
    caption = "AUROC under other definitions of a right answer, with the probes trained again. "
    if spared := _spared(run):
        caption += f"To save time, it leaves out {', '.join(spared)}. "
    caption += "Store bertscore or nli with the command mechuq label to add it here."
    yield Item("label-rules", "Other label rules", caption, partial(_label_rules, run))


def _dud_items(run: Run, method: str, main: bool) -> Iterator[Item]:
    def item(name: str, title: str, caption: str, make: Callable[..., pd.DataFrame], figure: str | None = None) -> Item:
        return Item(f"{method}-{name}", f"{title} ({method})", caption, partial(make, run, method), figure)

    ratio = run.methods[method].prepared["noise_ratio"]
    caption = "Means with standard errors; the inset enlarges the middle layers. "
    caption += f"The noise is {ratio:.2g} times the embeddings' spread."
    yield item("restoration", "Restoration curves", caption, restoration.numbers, "restoration")
    caption = "Each site's score alone, with one standard deviation over the folds."
    yield item("layer-auroc", "AUROC by layer", caption, evaluation.layer_auroc, "layers")
    if not main:
        return
    deviating = "A module deviates when its |score| passes the 75th percentile of right answers in the training fold."
    yield item("quadrants", "Quadrants", deviating, evaluation.quadrants, "quadrants")
    ablated = "The paired change in the probe's AUROC when it loses features, with a 95% interval."
    yield item("ablations", "Ablations", ablated, partial(evaluation.ablations, progress=False), "ablations")
    caption = "The best site of each module. As the best of many, its AUROC is too high to report as a result."
    yield item("peaks", "Peak layers", caption, evaluation.peak_layers)
    yield item("quadrants", "Quadrants", "Confidence is the mean token probability.", evaluation.quadrant_summary)
    yield item("ablations", "Ablations", ablated, partial(evaluation.ablations, progress=False))


def _flue_items(run: Run, method: str) -> Iterator[Item]:
    caption = "The cosine between layers at the answer's positions. The box is the block that FLUE mixes."
    yield Item("flue-cosine", "Layer similarity", caption, partial(similarity.numbers, run, method), "cosine")
    caption = "Token uncertainty, against the entropy of the model's own distribution at the same prefix."
    pairs = partial(agreement.numbers, run, method)
    yield Item("flue-correlation", "FLUE against length normalisation", caption, pairs, "agreement")
    for other in run.of_kind("mc_dropout")[:1]:
        caption = "Token uncertainty, against the entropy of the mean distribution under dropout."
        yield Item("flue-dropout", "FLUE against MC dropout", caption, partial(pairs, other), "agreement")
    swept = "For the mean token uncertainty, calibrated on the training fold."
    yield Item("flue-sweeps", "Layers and samples", swept, partial(evaluation.sweeps, run, method), "sweeps")
    caption = "Correlations of FLUE's token uncertainty, over all answer tokens."
    yield Item("flue-correlation", "Token agreement", caption, partial(evaluation.token_agreement, run, method))
    yield Item("flue-sweeps", "Layers and samples", swept, partial(evaluation.sweeps, run, method))


def _spans(run: Run) -> pd.DataFrame:
    table = evaluation.spans(run)
    cells = {
        name.replace("_", " "): table[[name, f"{name}_low", f"{name}_high"]].apply(
            lambda row: "{:.2f} ({:.2f} to {:.2f})".format(*row), axis=1
        )
        for name in span_metrics.METRICS
    }
    return table[["method", "n"]].assign(**cells)


def _spared(run: Run) -> list[str]:
    spared = run.of_kind(*_NOT_RETRAINED)
    return spared if len(spared) < len(run.methods) else []


def _label_rules(run: Run) -> pd.DataFrame:
    methods = [name for name in run.methods if name not in _spared(run)]
    return by_method(evaluation.label_rules(run, methods=methods, progress=False), "label", "auroc")
