"""The HTML page. It holds its own scripts and data, so it opens offline."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jinja2 import Environment, PackageLoader
from plotly.offline import get_plotlyjs

from mechuq import evaluation
from mechuq.data.example import option_letter
from mechuq.errors import MechuqError
from mechuq.evaluation.comparison import METRICS
from mechuq.evaluation.examples import score_column
from mechuq.report.contents import Item
from mechuq.report.export import cell_text
from mechuq.store import Run

_COLOURED_BY = ("token_probe", "dud", "dud_answer", "flue", "flue_mean")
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


def render(overall: Section, runs: Sequence[Section]) -> str:
    environment = Environment(loader=PackageLoader("mechuq.report"), autoescape=True, trim_blocks=True)
    environment.filters |= {"cell": cell_text, "figure": lambda figure: json.loads(figure.to_json())}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("report.html").render(overall=overall, runs=runs, plotly=get_plotlyjs())


def readable_metrics(metrics: pd.DataFrame) -> pd.DataFrame:
    """One run's metrics, best first, each with its interval in one cell."""
    ranked = metrics.sort_values("auroc", ascending=False)

    def with_interval(metric: str) -> list[str]:
        rows = ranked[[metric, f"{metric}_low", f"{metric}_high"]].itertuples(index=False)
        return [cell_text(value) + f" ({low:.2f} to {high:.2f})" * (low <= high) for value, low, high in rows]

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
    colours["entropy"] = _shades(run.answers["entropy"], None)
    risks = {}
    for name in metrics.sort_values("auroc", ascending=False)["method"]:
        if f"risk_{name}" in table and table[f"risk_{name}"].notna().any():
            risks[name] = _rounded(table[f"risk_{name}"])
        elif (column := score_column(run, name)) in table:  # too few labels to calibrate it
            risks[f"{name} (raw score)"] = _rounded(table[column])
    return {
        **{name: table[name].tolist() for name in ("id", "question", "kind")},
        "options": lettered_options(run),
        "answer": table["answer"].fillna(table["error"]).tolist(),
        "references": [
            "; ".join(found[:_REFERENCES_SHOWN]) + "; …" * (len(found) > _REFERENCES_SHOWN)
            for found in table["references"]
        ],
        "tokens": [tokens or [] for tokens in run.answers["tokens"]],
        "confidence": _rounded(table["confidence"]),
        "risks": risks,
        "colours": colours,
    }


def lettered_options(run: Run) -> list[str]:
    """For each example, a line for each option of a multiple-choice question."""
    return [
        "\n".join(f"{option_letter(index)}. {text}" for index, text in enumerate(choices))
        for choices in run.answers["choices"].map(lambda found: found if isinstance(found, list) else [])
    ]


def _shades(values: Sequence[Any], top: float | None) -> dict[str, Any]:
    rounded = [[] if found is None else _rounded(found) for found in values]
    every = [value for found in rounded for value in found if value is not None]
    return {"values": rounded, "top": top or max(float(np.percentile(every or [0], 98)), 0.01)}


def _rounded(values: Any) -> list[float | None]:
    return [None if np.isnan(value) else value for value in np.asarray(values, dtype=float).round(3).tolist()]
