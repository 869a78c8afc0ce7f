"""The HTML page. It holds its own scripts and data, so it opens offline."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jinja2 import Environment, PackageLoader
from plotly.offline import get_plotlyjs

from mechuq import evaluation
from mechuq.data.example import option_lines
from mechuq.drawing.look import Look
from mechuq.errors import MechuqError
from mechuq.evaluation.comparison import CONTROLS, METRICS
from mechuq.evaluation.examples import score_column
from mechuq.evaluation.heldout import labels
from mechuq.report.contents import Item
from mechuq.report.export import cell_text, displayed
from mechuq.runs import Run

_COLOURED_BY = ("token_probe", "dud", "dud_answer", "flue", "flue_mean")
_TRUSTED = ("sequence_probability", "perplexity")
_REFERENCES_SHOWN = 4


@dataclass
class Section:
    """One run's part of the page, or the comparison of all. `missing` has what could not be made, by reason."""

    slug: str
    title: str
    figures: list[tuple[Item, go.Figure]] = field(default_factory=list)
    tables: list[tuple[Item, pd.DataFrame]] = field(default_factory=list)
    missing: dict[str, list[str]] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    metrics: pd.DataFrame | None = None
    examples: dict[str, Any] | None = None


def render(overall: Section, runs: Sequence[Section], claims: Section, look: Look) -> str:
    environment = Environment(loader=PackageLoader("mechuq.plots"), autoescape=True, trim_blocks=True)
    environment.filters |= {"cell": cell_text, "figure": lambda figure: json.loads(figure.to_json())}
    environment.filters["displayed"] = partial(displayed, look=look)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    parts = {"overall": overall, "runs": runs, "claims": claims}
    return environment.get_template("report.html").render(**parts, column=look.column, plotly=get_plotlyjs())


def readable_metrics(metrics: pd.DataFrame) -> pd.DataFrame:
    """One run's metrics, best first, each with its interval in one cell."""
    ranked = metrics.sort_values("auroc", ascending=False)

    def with_interval(metric: str) -> list[str]:
        rows = ranked[[metric, f"{metric}_low", f"{metric}_high"]].itertuples(index=False)
        return [cell_text(value) + (f" ({low:.2f} to {high:.2f})" if low <= high else "") for value, low, high in rows]

    measured = {metric.upper(): with_interval(metric) for metric in METRICS}
    costs = {"seconds": ranked["seconds_per_answer"], "failures": ranked["failures"]}
    return ranked[["method", "n"]].assign(**measured, **costs)


def examples_data(run: Run, metrics: pd.DataFrame) -> dict[str, Any]:
    """What the page's script needs to show the examples a page at a time."""
    table = evaluation.example_table(run)
    colours = {}
    for method in run.of_kind(*_COLOURED_BY):
        with suppress(MechuqError):  # a probe that could not be trained
            unit, values = evaluation.token_values(run, method)
            colours[f"{method} {unit}"] = _shades(values, 1.0 if unit == "risk" else None)
    surprisal = [None if found is None else np.negative(found) for found in run.answers["log_probs"]]
    colours |= {"surprisal": _shades(surprisal, None), "entropy": _shades(run.answers["entropy"], None)}
    risks, has_labels = {}, bool(labels(run).labelled.any())
    for name in metrics.sort_values("auroc", ascending=False)["method"] if has_labels else _by_trust(run):
        if f"risk_{name}" in table and table[f"risk_{name}"].notna().any():
            risks[name] = _rounded(table[f"risk_{name}"])
        elif (column := score_column(run, name)) in table:  # too few labels to calibrate it
            risks[f"{name} (raw score)"] = _rounded(table[column])
    if not has_labels:  # every run has this, whatever its methods
        total = _rounded([np.nan if found is None else found.sum() for found in surprisal])
        risks = risks | {"total surprisal": total} if run.of_kind(*_TRUSTED) else {"total surprisal": total} | risks
        colours = {"surprisal": colours["surprisal"]} | colours
    return {
        "riskiestFirst": not has_labels,
        **{name: table[name].tolist() for name in ("id", "question", "kind")},
        "options": lettered_options(run),
        "answer": table["answer"].fillna(table["error"]).tolist(),
        "references": [
            "; ".join(found[:_REFERENCES_SHOWN]) + ("; …" if len(found) > _REFERENCES_SHOWN else "")
            for found in table["references"]
        ],
        "tokens": [tokens or [] for tokens in run.answers["tokens"]],
        "confidence": _rounded(table["confidence"]),
        "risks": risks,
        "colours": colours,
    }


def _by_trust(run: Run) -> list[str]:
    """With no label to rank the methods by: those that need none and usually do well, and the controls last."""
    others = [name for name in run.methods if name not in run.of_kind(*CONTROLS)]
    return list(dict.fromkeys([*run.of_kind(*_TRUSTED), *others, *run.methods]))


def lettered_options(run: Run) -> list[str]:
    """For each example, a line for each option of a multiple-choice question."""
    return ["\n".join(option_lines(found)) if isinstance(found, list) else "" for found in run.answers["choices"]]


def _shades(values: Sequence[Any], top: float | None) -> dict[str, Any]:
    rounded = [[] if found is None else _rounded(found) for found in values]
    every = [value for found in rounded for value in found if value is not None]
    return {"values": rounded, "top": top or max(float(np.percentile(every or [0], 98)), 0.01)}


def _rounded(values: Any) -> list[float | None]:
    return [None if np.isnan(value) else value for value in np.asarray(values, dtype=float).round(3).tolist()]
