"""FLUE's token uncertainty against another method's (FLUE, Figure 3)."""

import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.errors import MechuqError
from mechuq.evaluation.tokens import LENGTH_NORMALISED, correlations
from mechuq.plots.style import GREY, SERIES, plain, styled
from mechuq.store import Run

_POINTS = 500  # each takes 200 bytes of an SVG


def token_correlation(run: Run, method: str | None = None, other: str = LENGTH_NORMALISED) -> go.Figure:
    """A point for each token, up to 500 of them. The correlations are over all."""
    return draw(numbers(run, method, other))


def numbers(run: Run, method: str | None = None, other: str = LENGTH_NORMALISED) -> pd.DataFrame:
    """The points shown. Every row repeats what was measured on all tokens."""
    pairs = evaluation.token_pairs(run, method, other)
    if pairs.empty:
        raise MechuqError("No answer has a token.")
    shown = pairs.sample(min(len(pairs), _POINTS), random_state=0).astype("float32")
    return shown.assign(method=other, tokens=len(pairs), **correlations(pairs))


def draw(table: pd.DataFrame) -> go.Figure:
    whole = table.iloc[0]
    marker = {"size": 3.5, "opacity": 0.4, "color": SERIES[0]}
    figure = go.Figure(go.Scatter(x=table["other"], y=table["flue"], mode="markers", marker=marker))
    end = table[["flue", "other"]].max().min()
    figure.add_shape(type="line", x0=0, y0=0, x1=end, y1=end, line={"color": GREY, "dash": "dash", "width": 1})
    figure.add_annotation(
        text=f"Pearson {whole.pearson:.2f}, Spearman {whole.spearman:.2f}, {whole.tokens:,} tokens",
        **{"xref": "paper", "yref": "paper", "x": 0, "y": 1, "yanchor": "bottom", "showarrow": False},
    )
    name = "Length-normalised method" if whole.method == LENGTH_NORMALISED else plain(whole.method)
    return styled(figure, height=340, xaxis_title=f"{name} (nats)", yaxis_title="FLUE (nats)")
