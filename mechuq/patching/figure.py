"""The figure of a sweep, from its table: curves by layer, bars of neurons or directions, or a map for each site."""

import math
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from mechuq.drawing.look import (
    INK,
    LINE,
    MODULE_COLOURS,
    NEGATIVE,
    POSITIVE,
    SERIES,
    SMALL,
    Look,
    all_plain,
    interval_band,
    layer_axis,
    signed_colours,
)
from mechuq.drawing.panels import Panels

SITE_NAMES = {
    "resid_pre": "Residual stream", "resid_mid": "Residual after attention", "resid_post": "Residual after the MLP",
    "attn_out": "Attention", "mlp_out": "MLP", "z": "Head output", "q": "Query", "k": "Key", "v": "Value",
    "post": "Neurons", "pattern": "Attention pattern",
}  # fmt: skip
_COLOURS = {"attn_out": MODULE_COLOURS["attention"], "mlp_out": MODULE_COLOURS["mlp"]}
_MOST_ROWS, _MOST_TICKS, _MOST_PANELS = 24, 40, 3
_AROUND_BARS = 100  # pixels, for the title and the axis
_BESIDE_MAPS = 170  # pixels, for the names of the rows and the colour bar


def draw_sweep(table: pd.DataFrame, by: list[str], normalised: bool, look: Look) -> go.Figure:
    """`table` is that of `Patch.to_frame`, and `by` its axes after site and layer."""
    if normalised:
        scale = (table["normalised"] / table["effect"]).abs()
        table = table.assign(effect=table["normalised"], spread=table["spread"] * scale)
    unit = "Normalised effect" if normalised else "Effect"
    if not by:
        return _curves(table, unit, look)
    return _bars(table, by[0], unit, look) if by in (["neuron"], ["direction"]) else _maps(table, by, unit, look)


def _curves(table: pd.DataFrame, unit: str, look: Look) -> go.Figure:
    panels = Panels(look, [""], left=32)
    for index, (site, rows) in enumerate(table.groupby("site", sort=False)):
        colour, effect = _COLOURS.get(site, SERIES[index % len(SERIES)]), rows["effect"]
        if rows["spread"].notna().any():
            panels.add(0, **interval_band(rows["layer"], effect - rows["spread"], effect + rows["spread"], colour))
        marker = {"symbol": np.where(rows["exact"], "circle", "circle-open"), "size": 5}
        line = {"color": colour, "dash": "solid" if rows["exact"].any() else "dot", "width": 1.3}
        panels.add(0, SITE_NAMES[site], x=rows["layer"], y=effect, mode="lines+markers", line=line, marker=marker)
    panels.xs[0] = layer_axis(table["layer"].max() + 1)
    return panels.figure("Layer", unit)


def _bars(table: pd.DataFrame, kind: str, unit: str, look: Look) -> go.Figure:
    """The largest effects, as many as a given height has room to name."""
    count = _MOST_ROWS if look.height is None else max(3, int(look.height / look.scale - _AROUND_BARS) // LINE)
    rows = table.dropna(subset="effect").sort_values("effect", key=abs, ascending=False).head(count)
    names = _names(rows, kind)
    if table["site"].nunique() > 1:
        names = rows["site"].astype(str) + " " + names
    marker = {
        "color": np.where(rows["effect"] > 0, POSITIVE, NEGATIVE),
        "pattern_shape": np.where(rows["exact"], "", "/"),
    }
    figure = go.Figure(go.Bar(x=rows["effect"], y=names, orientation="h", marker=marker))
    axis = {"title": f"Layer.{kind}", "type": "category", "autorange": "reversed", "dtick": 1}
    return look.styled(figure, 50 + max(80, LINE * len(rows)), xaxis_title=unit, yaxis=axis, margin_t=4)


def _names(rows: pd.DataFrame, unit: str) -> pd.Series:
    return rows["layer"].astype(str) + "." + rows[unit].astype(str)


def _maps(table: pd.DataFrame, by: list[str], unit: str, look: Look) -> go.Figure:
    if "token" in table:
        table = table.assign(position=table["token"] + " (" + table["position"].astype(str) + ")")
    across, down = "layer", by[0]
    if len(by) == 2:
        [kind] = {*by} - {"position"}
        across, down = f"layer.{kind}", "position"
        table = table.assign(**{across: _names(table, kind)})
        largest = table["effect"].abs().groupby(table[across]).max().dropna().nlargest(_MOST_ROWS).index
        table = table[table[across].isin(largest)]
    sites, xs, ys = (table[name].unique().tolist() for name in ("site", across, down))
    columns = 1 if len(by) == 2 else min(len(sites), _MOST_PANELS)
    rows = math.ceil(len(sites) / columns)
    titles = [SITE_NAMES[site] for site in sites]
    is_wide, of_map = len(sites) > 1 or len(by) == 2, max(120, LINE * min(len(ys), _MOST_TICKS))
    between = 90 if len(by) == 2 else 64
    inner = rows * (of_map + between) - between
    spacing = {"horizontal_spacing": 20 / look.page, "vertical_spacing": between / inner if rows > 1 else 0}
    figure = make_subplots(rows, columns, subplot_titles=titles, shared_yaxes=True, **spacing)
    for index, site in enumerate(sites):
        own = table[table["site"] == site].set_index([down, across])
        effects, exact = (own[name].unstack().loc[ys, xs].to_numpy() for name in ("effect", "exact"))
        figure.add_trace(_map(effects, exact.astype(bool), xs, ys), index // columns + 1, index % columns + 1)
    room = ((look.page if is_wide else look.column) - _BESIDE_MAPS) / columns
    steps = {"dtick": 1, "tickangle": -90} if len(by) == 2 else {"dtick": 1 + len(xs) * 20 // room, "tickangle": 0}
    figure.update_xaxes(title=across.capitalize(), type="category", showgrid=False, **steps)
    figure.update_yaxes(type="category", autorange="reversed", showgrid=False, dtick=1 + len(ys) // _MOST_TICKS)
    figure.update_yaxes(title=down.capitalize(), col=1)
    return look.styled(figure, inner + between, is_wide, coloraxis=signed_colours(unit), margin_t=20)


def _map(effects: np.ndarray, exact: np.ndarray, xs: list[Any], ys: list[Any]) -> go.Heatmap:
    """A cell that was not asked for is NaN, and stays blank."""
    known = exact[~np.isnan(effects)]
    marks = {
        "text": np.where(exact | np.isnan(effects), "", "•"),
        "texttemplate": "%{text}",
        "textfont": {"size": SMALL, "color": INK},
    }
    return go.Heatmap(
        z=effects,
        x=all_plain(xs),
        y=all_plain(ys),
        coloraxis="coloraxis",
        hoverongaps=False,
        customdata=np.where(exact, "exact", "estimate"),
        hovertemplate="%{x}, %{y}: %{z:.3g} (%{customdata})<extra></extra>",
        **(marks if known.any() and not known.all() else {}),
    )
