"""The gradient method's effects, by attention head and by position."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float
from plotly.subplots import make_subplots

from mechuq.drawing.look import Look, Style
from mechuq.drawing.style import LINE, all_plain, signed_colours
from mechuq.errors import MechuqError
from mechuq.plots.patching import SITE_NAMES, patch_figure

if TYPE_CHECKING:
    from mechuq.dud import Trace
    from mechuq.patching import Patch

_MAX_TICKS = 48
_ESTIMATES = "First-order estimates, not exact"


def add_token_map(
    figure: go.Figure, cells: Float[np.ndarray, "layer pos"], texts: Sequence[str], first: int, row: int, col: int
) -> int:
    """Draw the positions from `first` on, named in the first column alone. Returns the number of ticks."""
    positions = np.arange(first, cells.shape[-1])
    shown = all_plain(texts[position] if texts else position for position in positions.tolist())
    tokens, step = [[token] * len(cells) for token in shown], 1 + len(positions) // _MAX_TICKS
    figure.add_heatmap(z=cells[:, first:].T, y=positions, text=tokens, coloraxis="coloraxis", name="", row=row, col=col)
    ticks = {"tickvals": positions[::step], "ticktext": shown[::step], "showticklabels": col == 1}
    ticks |= {"title": "Token" if col == 1 else None}
    figure.update_yaxes(ticks, autorange="reversed", showgrid=False, zeroline=False, row=row, col=col)
    figure.update_xaxes(title="Layer", zeroline=False)
    return len(positions[::step])


def first_effect(cells: Float[np.ndarray, "site layer pos"]) -> int:
    """Before the first corrupted position, there is nothing but rounding."""
    return int((np.abs(cells) > 1e-4 * np.abs(cells).max()).any((0, 1)).argmax()) if cells.size else 0


def position_map(result: "Trace | Patch", tokens: Sequence[str] | None = None, **style: Unpack[Style]) -> go.Figure:
    """The effect of restoring each site at one position. A trace knows its `tokens`; give a patch a text for each."""
    if "position" in getattr(result, "axes", ()):
        return patch_figure(replace(result, tokens=tokens or result.tokens), **style)  # type: ignore[arg-type]
    cells = _of_the_gradient(result.position_effects, "position")
    texts = [*getattr(result, "prompt_tokens", ()), *getattr(result, "tokens", ())] if tokens is None else tokens
    if texts and len(texts) < cells.shape[-1]:
        raise MechuqError(f"There are {cells.shape[-1]} positions, and only {len(texts)} tokens to name them.")
    titles = [SITE_NAMES[site] for site in getattr(result, "sites", ("attn_out", "mlp_out"))]
    figure = make_subplots(1, len(cells), subplot_titles=titles, horizontal_spacing=0.03)
    for column, panel in enumerate(cells, 1):
        ticks = add_token_map(figure, panel, texts, first_effect(cells), 1, column)
    look = Look.of(**style)
    look.styled(figure, max(180, 70 + LINE * ticks), wide=True, coloraxis=signed_colours("Estimate"))
    return look.headed(figure, _ESTIMATES)


def head_map(result: "Trace | Patch", **style: Unpack[Style]) -> go.Figure:
    """The effect of restoring each attention head."""
    if "head" in getattr(result, "axes", ()):
        return patch_figure(result, **style)  # type: ignore[arg-type]
    effects = _of_the_gradient(result.head_effects, "head")
    hover = "Layer %{x}, head %{y}: %{z:.3g}<extra></extra>"
    figure = go.Figure(go.Heatmap(z=effects.T, coloraxis="coloraxis", hovertemplate=hover))
    figure.update_xaxes(title="Layer", zeroline=False).update_yaxes(title="Head", zeroline=False, showgrid=False)
    look = Look.of(**style)
    return look.headed(look.styled(figure, 200, coloraxis=signed_colours("Estimate"), margin_t=6), _ESTIMATES)


def _of_the_gradient(effects: Any, kind: str) -> np.ndarray:
    if effects is None:
        raise MechuqError(f'This result has no effects by {kind}: by="{kind}" or method="gradient" gives them.')
    return effects.numpy()
