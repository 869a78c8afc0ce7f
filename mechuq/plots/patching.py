"""A sweep of `mechuq.patch`: curves by layer, or a map for each site."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from mechuq.plots.style import COLUMN, INK, MODULE_COLOURS, PAGE, SERIES, all_plain, band, plain, signed_colours, styled

if TYPE_CHECKING:
    from mechuq.patching import Patch

SITE_NAMES = {
    "resid_pre": "Residual stream", "resid_mid": "Residual after attention", "resid_post": "Residual after the MLP",
    "attn_out": "Attention", "mlp_out": "MLP", "z": "Head output", "q": "Query", "k": "Key", "v": "Value",
    "post": "Neurons",
}  # fmt: skip
_COLOURS = {"attn_out": MODULE_COLOURS["attention"], "mlp_out": MODULE_COLOURS["mlp"]}
_ACTIONS = {"restore": "restoring", "corrupt": "corrupting", "zero": "zero-ablating", "mean": "mean-ablating"}
_MOST_ROWS, _MOST_TICKS, _MOST_PANELS = 24, 40, 3


def patch_figure(found: "Patch", normalised: bool = False) -> go.Figure:
    """Of neurons, and of heads by position, only those with the largest effects are drawn."""
    table = found.to_frame()
    if normalised:
        scale = (table["normalised"] / table["effect"]).abs()
        table = table.assign(effect=table["normalised"], spread=table["spread"] * scale)
    by = list(found.axes)[2:]
    unit = "Normalised effect" if normalised else "Effect"
    if not by:
        figure = _curves(table, unit)
    elif by == ["neuron"]:
        figure = _bars(table, unit)
    else:
        figure = _maps(table, by, unit)
    title = f"{plain(found.metric)}, on {_ACTIONS[found.direction]}<br><sup>{_caption(found, bool(by))}</sup>"
    return figure.update_layout(title={"text": title, "x": 0.01, "font_size": 15}, margin_t=84)


def _caption(found: "Patch", has_cells: bool) -> str:
    assert found.each is not None and found.exact is not None
    prompts, draws = found.each.shape[:2]
    counts = [f"{count} {name}" for count, name in ((prompts, "prompts"), (draws, "draws")) if count > 1]
    spread = "" if has_cells else ", and standard deviation"
    over = f"Mean of {' and '.join(counts)}{spread}. " if counts else ""
    if found.exact.all():
        return f"{over}Exact."
    if not found.exact.any():
        return f"{over}First-order estimates, not exact."
    return f"{over}{'Dots and hatching' if has_cells else 'Hollow points'} mark estimates."


def _curves(table: pd.DataFrame, unit: str) -> go.Figure:
    figure = go.Figure()
    for index, (site, rows) in enumerate(table.groupby("site", sort=False)):
        colour = _COLOURS.get(site, SERIES[index % len(SERIES)])
        if rows["spread"].notna().any():
            figure.add_trace(band(rows["layer"], rows["effect"], rows["spread"], colour))
        marker = {"symbol": np.where(rows["exact"], "circle", "circle-open")}
        line = {"color": colour, "dash": "solid" if rows["exact"].any() else "dot"}
        figure.add_scatter(
            x=rows["layer"], y=rows["effect"], name=SITE_NAMES[site], mode="lines+markers", line=line, marker=marker
        )
    return styled(figure, COLUMN, 350, xaxis_title="Layer", yaxis_title=unit, showlegend=True)


def _bars(table: pd.DataFrame, unit: str) -> go.Figure:
    rows = table.sort_values("effect", key=abs, ascending=False).head(_MOST_ROWS)
    names = [f"{site} " * (table["site"].nunique() > 1) for site in rows["site"]] + _names(rows, "neuron")
    marker = {"color": MODULE_COLOURS["mlp"], "pattern_shape": np.where(rows["exact"], "", "/")}
    figure = go.Figure(go.Bar(x=rows["effect"], y=names, orientation="h", marker=marker))
    axis = {"title": "Layer.neuron", "type": "category", "autorange": "reversed", "dtick": 1}
    return styled(figure, COLUMN, 150 + 16 * len(rows), xaxis_title=unit, yaxis=axis)


def _names(rows: pd.DataFrame, unit: str) -> pd.Series:
    return rows["layer"].astype(str) + "." + rows[unit].astype(str)


def _maps(table: pd.DataFrame, by: list[str], unit: str) -> go.Figure:
    if "token" in table:
        table = table.assign(position=table["token"] + " (" + table["position"].astype(str) + ")")
    across, down = "layer", by[0]
    if len(by) == 2:
        [kind] = {*by} - {"position"}
        across, down = f"layer.{kind}", "position"
        table = table.assign(**{across: _names(table, kind)})
        largest = table["effect"].abs().groupby(table[across]).max().nlargest(_MOST_ROWS).index
        table = table[table[across].isin(largest)]
    sites, xs, ys = (table[name].unique().tolist() for name in ("site", across, down))
    columns = 1 if len(by) == 2 else min(len(sites), _MOST_PANELS)
    rows = -(-len(sites) // columns)
    titles = [SITE_NAMES[site] for site in sites]
    figure = make_subplots(rows, columns, subplot_titles=titles, shared_yaxes=True, horizontal_spacing=0.03)
    for index, site in enumerate(sites):
        own = table[table["site"] == site].set_index([down, across])
        effects, exact = (own[name].unstack().loc[ys, xs].to_numpy() for name in ("effect", "exact"))
        figure.add_trace(_map(effects, exact, xs, ys), index // columns + 1, index % columns + 1)
    figure.update_xaxes(
        title=across.capitalize(), type="category", showgrid=False, dtick=1 + len(xs) * columns // _MOST_TICKS
    )
    figure.update_yaxes(type="category", autorange="reversed", showgrid=False, dtick=1 + len(ys) // _MOST_TICKS)
    figure.update_yaxes(title=down.capitalize(), col=1)
    height = 90 + rows * (80 + max(150, 18 * min(len(ys), _MOST_TICKS)))
    width = COLUMN + 100 if len(sites) == len(by) == 1 else PAGE
    return styled(figure, width, height, coloraxis=signed_colours(title={"text": unit, "side": "right"}))


def _map(effects: np.ndarray, exact: np.ndarray, xs: list[Any], ys: list[Any]) -> go.Heatmap:
    marks = {"text": np.where(exact, "", "•"), "texttemplate": "%{text}", "textfont": {"size": 9, "color": INK}}
    return go.Heatmap(
        z=effects,
        x=all_plain(xs),
        y=all_plain(ys),
        coloraxis="coloraxis",
        customdata=np.where(exact, "exact", "estimate"),
        hovertemplate="%{x}, %{y}: %{z:.3g} (%{customdata})<extra></extra>",
        **(marks if exact.any() and not exact.all() else {}),
    )
