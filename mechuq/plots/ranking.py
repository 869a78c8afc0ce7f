"""Every method's AUROC, ECE or PRR, by dataset and model (DUD, Tables 1, 6, 7 and 9; FLUE, Tables 1 and 2)."""

from collections.abc import Iterable
from typing import Unpack

import pandas as pd
import plotly.graph_objects as go

from mechuq.drawing.look import DEFAULT, Look, Style
from mechuq.drawing.panels import padded
from mechuq.errors import MechuqError, require_choice
from mechuq.evaluation import evaluate
from mechuq.evaluation.comparison import METRICS, on_the_same_examples
from mechuq.plots.style import Rows, by_run
from mechuq.runs import Run


def method_ranking(runs: Run | Iterable[Run], metric: str = "auroc", **style: Unpack[Style]) -> go.Figure:
    """A panel for each run, with each method's point and 95% interval. A hollow one is from a subset."""
    require_choice("metric", metric, METRICS)
    return draw(numbers(evaluate(runs, progress=False), metric), Look.of(**style))


def numbers(metrics: pd.DataFrame, metric: str) -> pd.DataFrame:
    table = metrics[["run", "method", "subset", metric, f"{metric}_low", f"{metric}_high"]].dropna(subset=metric)
    if table.empty:
        raise MechuqError(f"No method has an {metric.upper()}: that needs both right and wrong answers.")
    return table


def draw(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    [metric] = table.columns.intersection(METRICS)
    columns = [metric, f"{metric}_low", f"{metric}_high"]
    titles, parts = by_run(table, look)
    panels = Rows(look, titles, best_first(table, metric), [part["method"] for part in parts])
    for panel, part in enumerate(parts):
        panels.points(panel, part, ["method", *columns])
        panels.xs[panel]["range"] = padded([*table[columns].to_numpy().flat, *([0.5] if metric == "auroc" else [])])
        if metric == "auroc":
            panels.guide(panel, x0=0.5, x1=0.5)
    return panels.drawn(metric.upper(), "Method")


def best_first(table: pd.DataFrame, metric: str) -> list[str]:
    """By the mean distance from each run's median, so that a method gains nothing by having met only easy runs."""
    above = table[metric] - table.groupby("run")[metric].transform("median")
    return above.groupby(table["method"]).mean().sort_values(ascending=metric == "ece", kind="stable").index.tolist()


def leading_methods(run: Run, methods: Iterable[str] | None, count: int = 5) -> list[str]:
    """The methods named, or else the best few by AUROC, since more curves than that cannot be told apart."""
    if methods is not None:
        return list(methods)
    table = evaluate(run, progress=False).dropna(subset="auroc")
    if table.empty:
        raise MechuqError("No method has an AUROC: that needs both right and wrong answers.")
    return on_the_same_examples(table).nlargest(count, "auroc")["method"].tolist()
