"""One look for every figure: readable at a paper's column width, in colours that colour-blind readers tell apart."""

import html
from collections.abc import Iterable
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb

# Pixels. Shrunk to 3.3 and 6.6 inches, 13-pixel text is over 7 points.
COLUMN, PAGE = 420, 840
INK, GREY, GRID = "#222222", "#777777", "#e8e8e8"
MODULE_COLOURS = {"attention": "#D1350F", "mlp": "#0072B2"}
MODULE_NAMES = {"attention": "Attention", "mlp": "MLP"}
# Okabe and Ito's colours, less the red and blue that stand for the modules. Symbols and dashes vary with them.
SERIES = ["#009E73", "#E69F00", "#000000", "#CC79A7", "#56B4E9", "#999999"]
SYMBOLS = ["circle", "square", "diamond", "triangle-up", "x", "cross", "star"]
RIGHT, WRONG = SERIES[:2]

_AXIS = {
    "showline": True,
    "linecolor": INK,
    "ticks": "outside",
    "ticklen": 4,
    "gridcolor": GRID,
    "zerolinecolor": "#bbbbbb",
    "zerolinewidth": 1,
    "automargin": True,
    "title": {"standoff": 6, "font": {"size": 13}},
}
TEMPLATE = go.layout.Template(
    layout={
        "font": {"family": "Helvetica, Arial, Liberation Sans, sans-serif", "size": 13, "color": INK},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "colorway": SERIES,
        "margin": {"l": 10, "r": 14, "t": 28, "b": 10},
        "legend": {"orientation": "h", "x": 0, "y": 1.01, "yanchor": "bottom", "font": {"size": 12}},
        "xaxis": _AXIS,
        "yaxis": _AXIS,
    }
)


def styled(figure: go.Figure, width: int = COLUMN, height: int = 310, **layout: Any) -> go.Figure:
    figure.update_annotations(font_size=13, selector={"font": {"size": 16}})  # the titles of subplots
    return figure.update_layout(template=TEMPLATE, width=width, height=height, **layout)


def plain(text: object) -> str:
    """Text that plotly shows as it is, and takes for neither HTML, LaTeX nor a hover template."""
    return html.escape(str(text), quote=False).replace("$", "&#36;").replace("%{", "&#37;{").replace("\n", "↵")


def headline(text: str) -> str:
    """As `plain`, cut to the width of a page."""
    return plain(text if len(text) <= 80 else text[:79] + "…")


def all_plain(texts: Iterable[object]) -> list[str]:
    return [plain(text) for text in texts]


def series(index: int) -> dict[str, str]:
    """The colour and symbol of a marker."""
    return {"color": SERIES[index % len(SERIES)], "symbol": SYMBOLS[index % len(SYMBOLS)]}


def band(x: Any, middle: Any, spread: Any, colour: str, **options: Any) -> go.Scatter:
    x, middle, spread = (np.asarray(values) for values in (x, middle, spread))
    return go.Scatter(
        x=np.concatenate([x, x[::-1]]),
        y=np.concatenate([middle + spread, (middle - spread)[::-1]]),
        fill="toself",
        fillcolor="rgba({}, {}, {}, 0.13)".format(*hex_to_rgb(colour)),
        mode="none",
        hoverinfo="skip",
        showlegend=False,
        **options,
    )


def whiskers(middle: Any, low: Any, high: Any) -> dict[str, Any]:
    middle, low, high = (np.asarray(values, dtype=float) for values in (middle, low, high))
    return {"array": high - middle, "arrayminus": middle - low, "thickness": 1.2, "width": 0}


def signed_colours(**bar: Any) -> dict[str, Any]:
    return {"colorscale": "PuOr_r", "cmid": 0, "colorbar": {"thickness": 12, **bar}}
