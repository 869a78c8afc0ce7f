"""Time against AUROC (FLUE, Table 3)."""

from collections.abc import Iterable
from typing import Unpack

import pandas as pd
import plotly.graph_objects as go

from mechuq.drawing.look import DEFAULT, Look, Style
from mechuq.drawing.panels import padded
from mechuq.drawing.style import GREY, RIGHT
from mechuq.errors import MechuqError
from mechuq.evaluation import evaluate
from mechuq.plots.style import Rows, by_run
from mechuq.runs import Run

_TICKS = [step * 10.0**power for power in range(-5, 5) for step in (1, 3)]
_AUROC = ["auroc", "auroc_low", "auroc_high"]
_SAME_TIME = 1.05  # closer times than this are ordered by the clock's noise


def cost_against_auroc(run: Run | Iterable[Run], **style: Unpack[Style]) -> go.Figure:
    """A row for each method, the cheapest first: its seconds per answer, with all the shared work that it needs, and
    its AUROC. A hollow point is from a subset."""
    return draw(evaluate(run, progress=False), Look.of(**style))


def timed(metrics: pd.DataFrame) -> pd.DataFrame:
    table = metrics[metrics["auroc"].notna() & (metrics["seconds_per_answer"] > 0)]
    if table.empty:
        raise MechuqError("No method has both an AUROC and a measured time.")
    return table


def unbeaten(metrics: pd.DataFrame) -> pd.Series:
    """Whether each method has the highest AUROC of those that take about as long, or less."""
    seconds, auroc = metrics["seconds_per_answer"], metrics["auroc"]
    return auroc >= seconds.map(lambda own: auroc[seconds <= own * _SAME_TIME].max())


def draw(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    table = timed(table)
    titles, parts = by_run(table, look)
    seconds = table["seconds_per_answer"]
    relative = seconds / seconds.groupby(table.get("run", pd.Series(0, table.index))).transform("min")
    order = relative.groupby(table["method"]).mean().sort_values(kind="stable").index.tolist()
    twice = [title if len(parts) > 1 else "" for title in titles for _ in range(2)]
    panels = Rows(look, twice, order, [part["method"] for part in parts for _ in range(2)], narrowest=58, gap=20)
    panels.key("No method as cheap is better", RIGHT, "diamond")
    for index, part in enumerate(parts):
        part = part.sort_values(["seconds_per_answer", "auroc"], ascending=[True, False])
        for is_best, rows in part.groupby(unbeaten(part)):
            marker = (RIGHT, "diamond") if is_best else (GREY, "circle")
            panels.points(2 * index, rows, ["method", "seconds_per_answer"], *marker)
            panels.points(2 * index + 1, rows, ["method", *_AUROC], *marker)
        own = part["seconds_per_answer"]
        ticks = [tick for tick in _TICKS if own.min() <= tick <= own.max()]
        extremes = [float(f"{end:.2g}") for end in (own.min(), own.max())]
        panels.xs[2 * index] |= panels.log_axis([*own, *extremes], ticks if len(ticks) > 1 else extremes)
        panels.xs[2 * index + 1]["range"] = padded([0.5, *table[_AUROC].to_numpy().flat])
        panels.guide(2 * index + 1, x0=0.5, x1=0.5)
    return panels.drawn(["Seconds per answer", "AUROC"] * len(parts), "Method")
