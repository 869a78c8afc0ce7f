"""Which figures and tables a report has, with their captions."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation, plots
from mechuq.evaluation.comparison import METRICS, by_method, run_names
from mechuq.evaluation.profiles import DUD_KINDS
from mechuq.evaluation.tokens import FLUE_KINDS
from mechuq.runs import Run

# Each label rule trains every probe again, so these, which the DUD paper's tables do not have, are spared that.
_NOT_RETRAINED = ("dud_answer", "dud_gradient", "flue")


@dataclass(frozen=True)
class Item:
    """A figure or table, yet to be made. `name` is that of its files."""

    name: str
    title: str
    caption: str
    make: Callable[[], go.Figure | pd.DataFrame]


def slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-").lower()[:60]


def run_slugs(runs: Sequence[Run]) -> list[str]:
    slugs = [slug(name) for name in run_names(runs)]
    distinct = all(slugs) and len(set(slugs)) == len(slugs)
    return slugs if distinct else [f"{number}-{name}" for number, name in enumerate(slugs, 1)]


def overall_items(runs: Sequence[Run]) -> Iterator[Item]:
    meanings = {
        "auroc": "The chance that a wrong answer scores above a right one. 0.5 is chance.",
        "ece": "The mean gap between predicted and real accuracy. Lower is better.",
        "prr": "The gain from rejecting high scores: 0 for a random order, 1 for the best.",
    }
    for metric in METRICS:
        caption = f"{meanings[metric]} Bars are 95% intervals, and hollow points are from a subset."
        yield Item(metric, metric.upper(), caption, partial(plots.method_ranking, runs, metric))
    if len(runs) == 1:
        return
    for metric in METRICS:
        title = f"{metric.upper()} by dataset and model"
        yield Item(f"{metric}-by-run", title, meanings[metric], partial(evaluation.across_models, runs, metric))
    by_model = defaultdict(list)
    for run in runs:
        by_model[run.manifest["model"]["fingerprint"]].append(run)
    for number, alike in enumerate((found for found in by_model.values() if len(found) > 1), 1):
        caption = f"Probes for {alike[0].model}, trained on one run and tested on another, less any questions that "
        caption += "the two share. The diagonal is cross-validated."
        yield Item(f"transfer-{number}", "Transfer", caption, partial(plots.transfer_maps, alike))
        yield Item(f"transfer-{number}", "Transfer", caption, partial(evaluation.transfer, alike, progress=False))


def run_items(run: Run) -> Iterator[Item]:
    caption = "Predicted against real accuracy for the best methods, out of fold."
    yield Item("reliability", "Reliability", caption, partial(plots.reliability, run))
    caption = "What is left when the answers with the highest scores are rejected."
    yield Item("rejection", "Rejection", caption, partial(plots.rejection_curves, run))
    caption = "Measured time, with the answer's generation and all other shared work that a method needs."
    yield Item("cost", "Cost against AUROC", caption, partial(plots.cost_against_auroc, run))
    for index, method in enumerate(run.of_kind(*DUD_KINDS)):
        yield from _dud_items(run, method, main=index == 0)
    for method in run.of_kind(*FLUE_KINDS)[:1]:
        yield from _flue_items(run, method)
    for method in run.of_kind("dud", "dud_answer", "flue", "token_entropy")[:1]:
        caption = f"The value that {method} gives each token of the most confident errors and most hesitant truths."
        yield Item("cases", "Token by token", caption, partial(plots.token_cases, run, method))
    caption = "AUROC under other definitions of a right answer, with the probes trained again. "
    if spared := _spared(run):
        caption += f"To save time, it leaves out {', '.join(spared)}. "
    caption += "Store bertscore or nli with the command mechuq label to add it here."
    yield Item("label-rules", "Other label rules", caption, partial(_label_rules, run))


def _dud_items(run: Run, method: str, main: bool) -> Iterator[Item]:
    def item(name: str, title: str, caption: str, make: Callable[..., go.Figure | pd.DataFrame]) -> Item:
        return Item(f"{method}-{name}", f"{title} ({method})", caption, partial(make, run, method))

    ratio = run.methods[method].prepared["noise_ratio"]
    caption = "Means with standard errors; the inset enlarges the middle layers. "
    caption += f"The noise is {ratio:.2g} times the embeddings' spread."
    yield item("restoration", "Restoration curves", caption, plots.restoration_curves)
    caption = "Each site's score alone, with one standard deviation over the folds."
    yield item("layer-auroc", "AUROC by layer", caption, plots.layer_auroc)
    if not main:
        return
    deviating = "A module deviates when its |score| passes the 75th percentile of right answers in the training fold."
    yield item("quadrants", "Quadrants", deviating, plots.quadrants)
    ablated = "The paired change in the probe's AUROC when it loses features, with a 95% interval."
    yield item("ablations", "Ablations", ablated, plots.ablations)
    caption = "The best site of each module. As the best of many, its AUROC is too high to report as a result."
    yield item("peaks", "Peak layers", caption, evaluation.peak_layers)
    yield item("quadrants", "Quadrants", "Confidence is the mean token probability.", evaluation.quadrant_summary)
    yield item("ablations", "Ablations", ablated, partial(evaluation.ablations, progress=False))


def _flue_items(run: Run, method: str) -> Iterator[Item]:
    caption = "The cosine between layers at the answer's positions. The box is the block that FLUE mixes."
    yield Item("flue-cosine", "Layer similarity", caption, partial(plots.cosine_map, run, method))
    caption = "Token uncertainty, against the entropy of the model's own distribution at the same prefix."
    yield Item(
        "flue-correlation", "FLUE against length normalisation", caption, partial(plots.token_correlation, run, method)
    )
    for other in run.of_kind("mc_dropout")[:1]:
        caption = "Token uncertainty, against the entropy of the mean distribution under dropout."
        yield Item(
            "flue-dropout", "FLUE against MC dropout", caption, partial(plots.token_correlation, run, method, other)
        )
    swept = "For the mean token uncertainty, calibrated on the training fold."
    yield Item("flue-sweeps", "Layers and samples", swept, partial(plots.sweeps, run, method))
    caption = "Correlations of FLUE's token uncertainty, over all answer tokens."
    yield Item("flue-correlation", "Token agreement", caption, partial(evaluation.token_agreement, run, method))
    yield Item("flue-sweeps", "Layers and samples", swept, partial(evaluation.sweeps, run, method))


def _spared(run: Run) -> list[str]:
    spared = run.of_kind(*_NOT_RETRAINED)
    return spared if len(spared) < len(run.methods) else []


def _label_rules(run: Run) -> pd.DataFrame:
    methods = [name for name in run.methods if name not in _spared(run)]
    return by_method(evaluation.label_rules(run, methods=methods, progress=False), "label", "auroc")
