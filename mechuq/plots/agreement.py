"""FLUE's token uncertainty against another method's (FLUE, Figure 3)."""

import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.evaluation.tokens import LENGTH_NORMALISED
from mechuq.plots.style import GREY, SERIES, plain, styled
from mechuq.runs import Run

_POINTS = 2000


def token_correlation(run: Run, method: str | None = None, other: str = LENGTH_NORMALISED) -> go.Figure:
    """A point for each token, up to 2,000 of them. The correlations are over all."""
    pairs = evaluation.token_pairs(run, method, other)
    shown = pairs.sample(min(len(pairs), _POINTS), random_state=0)
    marker = {"size": 3.5, "opacity": 0.4, "color": SERIES[0]}
    figure = go.Figure(go.Scatter(x=shown["other"], y=shown["flue"], mode="markers", marker=marker))
    end = pairs.max().min() if len(pairs) else 1
    figure.add_shape(type="line", x0=0, y0=0, x1=end, y1=end, line={"color": GREY, "dash": "dash", "width": 1})
    pearson, spearman = (pairs.corr(kind).iloc[0, 1] for kind in ("pearson", "spearman"))
    figure.add_annotation(
        text=f"Pearson {pearson:.2f}, Spearman {spearman:.2f}, {len(pairs):,} tokens",
        **{"xref": "paper", "yref": "paper", "x": 0, "y": 1, "yanchor": "bottom", "showarrow": False},
    )
    name = "Length-normalised method" if other == LENGTH_NORMALISED else plain(other)
    return styled(figure, height=340, xaxis_title=f"{name} (nats)", yaxis_title="FLUE (nats)")
