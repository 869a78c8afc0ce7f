"""FLUE's token uncertainty against another method's (FLUE, Figure 3)."""

from collections.abc import Iterable
from typing import Unpack

import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.drawing.look import DEFAULT, Look, Style
from mechuq.drawing.panels import Panels
from mechuq.drawing.style import SERIES
from mechuq.errors import MechuqError
from mechuq.evaluation.flue import LENGTH_NORMALISED, correlations
from mechuq.plots.style import by_run, of_runs
from mechuq.runs import Run

_POINTS = 500  # each takes 200 bytes of an SVG


def token_correlation(
    run: Run | Iterable[Run], method: str | None = None, other: str = LENGTH_NORMALISED, **style: Unpack[Style]
) -> go.Figure:
    """A point for each token, up to 500 of them. The correlations are over all."""
    return draw(of_runs(run, lambda one: numbers(one, method, other)), Look.of(**style))


def numbers(run: Run, method: str | None = None, other: str = LENGTH_NORMALISED) -> pd.DataFrame:
    """The points shown. Every row repeats what was measured on all tokens."""
    pairs = evaluation.token_pairs(run, method, other)
    if pairs.empty:
        raise MechuqError("No answer has a token.")
    shown = pairs.sample(min(len(pairs), _POINTS), random_state=0).astype("float32")
    return shown.assign(method=other, tokens=len(pairs), **correlations(pairs))


def draw(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    titles, parts = by_run(table, look)
    facts = "{0}\nPearson {1.pearson:.2f}, Spearman {1.spearman:.2f}, {1.tokens:,} tokens"
    panels = Panels(
        look, [facts.format(title, part.iloc[0]).strip() for title, part in zip(titles, parts, strict=True)]
    )
    marker = {"size": 3, "opacity": 0.4, "color": SERIES[0]}
    for panel, part in enumerate(parts):
        end = part[["flue", "other"]].max().min()
        panels.add(panel, x=part["other"], y=part["flue"], mode="markers", marker=marker)
        panels.guide(panel, x0=0, y0=0, x1=end, y1=end)
    panels.share_y([0, *table["flue"]])
    return panels.figure(f"{look.name(table['method'].iloc[0])} (nats)", "FLUE (nats)")
