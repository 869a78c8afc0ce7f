"""One traced answer."""

from typing import TYPE_CHECKING, Unpack

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from mechuq.drawing.look import Look, Style
from mechuq.drawing.style import LINE, MODULE_COLOURS, MODULE_NAMES, band, signed_colours
from mechuq.plots.effects import add_token_map, first_effect

if TYPE_CHECKING:
    from mechuq.dud import Trace

# Pixels: of the curves, between them and the maps, and of the margins above and below.
_CURVES, _GAP, _TOP, _BOTTOM = 160, 62, 30, 42


def trace_figure(trace: "Trace", **style: Unpack[Style]) -> go.Figure:
    """The two curves, over a layer-by-token map for each module. The gradient method's maps are by position."""
    if trace.scores is not None:
        curves, maps, unit, texts = trace.scores, trace.token_scores, "Restoration score", trace.tokens
    else:
        curves, maps, unit = trace.log_effects, trace.position_effects, "Change in log-probability"
        texts = trace.prompt_tokens + trace.tokens
    cells = np.zeros((*curves.shape, 0)) if maps is None else maps.numpy()
    first = first_effect(cells) if trace.scores is None else 0

    specs = [[{"colspan": 2}, None], [{}, {}]]
    titles = ["", *MODULE_NAMES.values()]
    figure = make_subplots(2, 2, specs=specs, subplot_titles=titles, horizontal_spacing=0.03)
    for index, (module, colour) in enumerate(MODULE_COLOURS.items()):
        if trace.spread is not None:
            figure.add_trace(band(range(curves.shape[1]), curves[index], trace.spread[index], colour))
        figure.add_scatter(
            y=curves[index].numpy(), name=MODULE_NAMES[module], mode="lines+markers", line_color=colour, marker_size=4
        )
        ticks = add_token_map(figure, cells[index], texts, first, 2, index + 1)

    of_maps = max(110, LINE * ticks)
    inner = _CURVES + _GAP + of_maps
    figure.update_yaxes(domain=[1 - _CURVES / inner, 1], title=unit, row=1)
    figure.update_yaxes(domain=[0, of_maps / inner], row=2).update_annotations(y=of_maps / inner)
    look = Look.of(**style)
    scale = signed_colours("Estimate" if trace.scores is None else "Score", len=of_maps / inner, y=0, yanchor="bottom")
    look.styled(figure, _TOP + inner + _BOTTOM, wide=True, margin={"t": _TOP, "b": _BOTTOM}, coloraxis=scale)

    effect = (
        f"Total effect {trace.total_effect:.2f}{', too small for the scores to mean much' if trace.flagged else ''}."
    )
    noise = f"The noise is {trace.noise_ratio:.2g} times the embeddings' spread."
    exactness = " First-order estimates, not exact." if trace.scores is None else ""
    return look.headed(figure, trace.answer, f"{effect} {noise}", trace.stability + exactness)
