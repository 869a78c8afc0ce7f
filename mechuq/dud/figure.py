"""The figures of a trace, from its arrays: DUD's two curves, and maps by token, by position and by head."""

from collections.abc import Sequence

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float
from plotly.subplots import make_subplots

from mechuq.drawing.look import LINE, MODULE_COLOURS, MODULE_NAMES, Look, band, signed_colours

# Pixels: of the curves, between them and the maps, and of the margins above and below.
_CURVES, _GAP, _TOP, _BOTTOM = 160, 62, 30, 42
_APART = 22  # between maps
_MAX_TICKS = 48
ESTIMATE = "Change in log-probability"


def draw_trace(
    curves: Float[np.ndarray, "2 layer"],
    spread: Float[np.ndarray, "2 layer"] | None,
    cells: Float[np.ndarray, "2 layer token"],
    texts: Sequence[str],
    unit: str,
    look: Look,
) -> go.Figure:
    """The two curves, over a layer-by-token map for each module."""
    is_estimate = unit == ESTIMATE
    first = _first_effect(cells) if is_estimate else 0
    specs = [[{"colspan": 2}, None], [{}, {}]]
    titles = ["", *MODULE_NAMES.values()]
    figure = make_subplots(2, 2, specs=specs, subplot_titles=titles, horizontal_spacing=_APART / look.page)
    for index, (module, colour) in enumerate(MODULE_COLOURS.items()):
        if spread is not None:
            figure.add_trace(band(range(curves.shape[1]), curves[index], spread[index], colour))
        figure.add_scatter(
            y=curves[index], name=MODULE_NAMES[module], mode="lines+markers", line_color=colour, marker_size=4
        )
        ticks = _add_token_map(figure, cells[index], texts, first, 2, index + 1, look)

    of_maps = max(110, LINE * ticks)
    inner = _CURVES + _GAP + of_maps
    figure.update_yaxes(domain=[1 - _CURVES / inner, 1], title=unit, row=1)
    figure.update_yaxes(domain=[0, of_maps / inner], row=2).update_annotations(y=of_maps / inner)
    scale = signed_colours("Estimate" if is_estimate else "Score", len=of_maps / inner, y=0, yanchor="bottom")
    return look.styled(figure, _TOP + inner + _BOTTOM, wide=True, margin={"t": _TOP, "b": _BOTTOM}, coloraxis=scale)


def draw_positions(
    cells: Float[np.ndarray, "site layer pos"], titles: Sequence[str], texts: Sequence[str], look: Look
) -> go.Figure:
    """A layer-by-position map for each site."""
    figure = make_subplots(1, len(cells), subplot_titles=titles, horizontal_spacing=_APART / look.page)
    for column, panel in enumerate(cells, 1):
        ticks = _add_token_map(figure, panel, texts, _first_effect(cells), 1, column, look)
    return look.styled(figure, max(180, 70 + LINE * ticks), wide=True, coloraxis=signed_colours("Estimate"))


def draw_heads(effects: Float[np.ndarray, "layer head"], look: Look) -> go.Figure:
    hover = "Layer %{x}, head %{y}: %{z:.3g}<extra></extra>"
    figure = go.Figure(go.Heatmap(z=effects.T, coloraxis="coloraxis", hovertemplate=hover))
    figure.update_xaxes(title="Layer", zeroline=False).update_yaxes(title="Head", zeroline=False, showgrid=False)
    return look.styled(figure, 200, coloraxis=signed_colours("Estimate"), margin_t=6)


def _add_token_map(
    figure: go.Figure,
    cells: Float[np.ndarray, "layer pos"],
    texts: Sequence[str],
    first: int,
    row: int,
    col: int,
    look: Look,
) -> int:
    """Draw the positions from `first` on, named in the first column alone. Returns the number of ticks."""
    positions = np.arange(first, cells.shape[-1])
    shown = [look.cut(texts[at] if texts else str(at), 0.2 * look.page) for at in positions.tolist()]
    tokens, step = [[token] * len(cells) for token in shown], 1 + len(positions) // _MAX_TICKS
    figure.add_heatmap(z=cells[:, first:].T, y=positions, text=tokens, coloraxis="coloraxis", name="", row=row, col=col)
    ticks = {"tickvals": positions[::step], "ticktext": shown[::step], "showticklabels": col == 1}
    ticks |= {"title": "Token" if col == 1 else None}
    figure.update_yaxes(ticks, autorange="reversed", showgrid=False, zeroline=False, row=row, col=col)
    figure.update_xaxes(title="Layer", zeroline=False, tickangle=0)
    return len(positions[::step])


def _first_effect(cells: Float[np.ndarray, "site layer pos"]) -> int:
    """Before the first corrupted position, there is nothing but rounding."""
    return int((np.abs(cells) > 1e-4 * np.abs(cells).max()).any((0, 1)).argmax()) if cells.size else 0
