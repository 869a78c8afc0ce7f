"""A circuit's graph, and its curve of faithfulness."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Int

from mechuq.drawing.look import GREY, INK, NEGATIVE, POSITIVE, SMALL, Look, curve, interval_band, series
from mechuq.patching.graph import Graph

Box = tuple[float, str]  # a node's place in the pass, and its label
_DASHES = {"q": "2px,2px", "k": "6px,3px"}
_KEY = {"Raises": (POSITIVE, ""), "Lowers": (NEGATIVE, ""), "To queries": (GREY, "q"), "To keys": (GREY, "k")}
_ROW, _BOX, _WIDEST, _SWEEPS = 36, 42, 4.5, 4  # pixels, but for the last


def draw_graph(table: pd.DataFrame, graph: Graph, look: Look) -> go.Figure:
    """`table` has the edges, best first. Their lines are as wide as the roots of their scores."""
    links = _links(table, graph)
    boxes, slots = sorted({box for link in links for box in link[:2]}), max(3, int(look.page - 16) // _BOX)
    levels = [list(level) for _, level in groupby(boxes, lambda box: box[0])]
    rows = [level[start : start + slots] for level in levels for start in range(0, len(level), slots)]
    y, ends = np.repeat(range(len(rows)), [*map(len, rows)]), np.array([[*map(boxes.index, x[:2])] for x in links])
    x, largest = _arranged(y, ends, slots), table["score"].abs().max()

    traces = []
    for (_, _, site, score, name), pair in zip(links[::-1], ends[::-1], strict=True):
        width = max(0.5, _WIDEST * np.sqrt(abs(score) / (largest or 1)))
        line = {"color": POSITIVE if score > 0 else NEGATIVE, "width": width, "dash": _DASHES.get(site, "solid")}
        # Lines to one head's queries, keys and values end side by side.
        own = np.linspace(x[pair[0]], x[pair[1]] + {"q": -0.2, "k": 0.2}.get(site, 0), 3)
        shown = {"hovertext": f"{name}: {score:+.3g}", "hoverinfo": "text", "showlegend": False}
        traces.append(go.Scatter(x=own, y=np.linspace(y[pair[0]], y[pair[1]], 3), mode="lines", line=line, **shown))
    for name, (colour, site) in _KEY.items():
        line = {"color": colour, "width": 2, "dash": _DASHES.get(site, "solid")}
        traces.append(go.Scatter(x=[None], y=[None], mode="lines", line=line, name=name))
    framed = {"showarrow": False, "bordercolor": INK, "borderwidth": 0.7, "borderpad": 1, "font": {"size": SMALL}}
    notes = [
        framed | {"x": at, "y": row, "text": label, "bgcolor": "white" if label[0].isdigit() else "#e4e4e4"}
        for (_, label), at, row in zip(boxes, x.tolist(), y.tolist(), strict=True)
    ]
    axes = {"xaxis": {"range": [-0.6, slots - 0.4]}, "yaxis": {"range": [-0.4, len(rows) - 0.6]}}
    figure = go.Figure(traces, {name: axis | {"visible": False} for name, axis in axes.items()})
    above = 28 if look.page > 400 else 48  # the legend takes one line, or two
    layout = {"annotations": notes, "legend": {"y": 1}, "margin": {"l": 8, "r": 8, "t": above, "b": 4}}
    return look.styled(figure, above + _ROW * len(rows), wide=True, **layout)


def _links(table: pd.DataFrame, graph: Graph) -> Sequence[tuple[Box, Box, str, float, str]]:
    """An edge to a key head is drawn to each of the graph's heads that share it, or else to a box of its own."""

    def box(site: str, layer: int, head: int) -> Box:
        if site in ("embed", "logits"):
            return -1 if site == "embed" else graph.layers, site
        return (layer + 0.5, f"MLP {layer}") if site == "mlp" else (layer, f"{layer}.{head}")

    senders = [*map(box, table["sender_site"], table["sender_layer"], table["sender_head"])]
    group, links = graph.heads // graph.key_heads, []
    for sender, edge in zip(senders, table.to_dict("records"), strict=True):
        site, layer, head = edge["site"], edge["layer"], edge["head"]
        receivers = [box(site, layer, head)]
        if site in ("k", "v") and group > 1:
            sharing = [box(site, layer, own) for own in range(head * group, (head + 1) * group)]
            receivers = [one for one in sharing if one in senders] or [(layer, f"{layer}.kv{head}")]
        links += [(sender, one, site, edge["score"], f"{edge['sender']} → {edge['receiver']}") for one in receivers]
    return links


def _arranged(y: Int[np.ndarray, " box"], ends: Int[np.ndarray, "line 2"], slots: int) -> Int[np.ndarray, " box"]:
    """Each box in turn moves to where the lines are short, and pass behind the fewest other boxes."""
    ends = ends[:100]  # the strongest, since more cannot be told apart anyway
    low, high = y[ends].T[..., None]
    between, way = (low < y) & (y < high), (y - low) / (high - low)

    def costs(x: Int[np.ndarray, "slot box"]) -> np.ndarray:
        start, stop = x[:, ends[:, 0], None], x[:, ends[:, 1], None]
        hidden = between * np.maximum(0, 0.8 - np.abs(start + way * (stop - start) - x[:, None]))
        slopes = np.abs(stop - start) / (high - low)  # a flat line grazes the neighbours of its ends
        off_centre = np.abs(x - (slots - 1) / 2).sum(1)
        return 10 * hidden.sum((1, 2)) + (0.1 * np.abs(stop - start) + 0.05 * slopes**2).sum((1, 2)) + 0.01 * off_centre

    x = np.concatenate([(np.arange(count) * 2 + 1) * slots // (2 * count) for count in np.bincount(y)])
    for index in np.tile(np.unique(ends), _SWEEPS):
        moves = np.where((y == y[index]) & (x == np.arange(slots)[:, None]), x[index], x)  # a box there swaps with it
        moves[:, index] = range(slots)
        x = moves[costs(moves).argmin()]
    return x


def draw_curve(table: pd.DataFrame, look: Look) -> go.Figure:
    percent, grey = 100 * table["share"], series(1) | {"color": GREY}
    traces = [go.Scatter(**curve(percent, table["faithfulness"], series(0)), name="Circuit")]
    if table["random"].notna().all():
        traces.append(go.Scatter(**interval_band(percent, table["low"], table["high"], GREY)))
        traces.append(go.Scatter(**curve(percent, table["random"], grey), name="Random edges"))
    figure = go.Figure(traces).add_hline(1, line={"color": GREY, "width": 1, "dash": "dot"}, layer="below")
    figure.update_xaxes(type="log", title="Share of edges (%)", dtick=1).update_yaxes(title="Faithfulness")
    return look.styled(figure, 220, showlegend=True)
