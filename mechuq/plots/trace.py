"""One traced answer."""

from typing import TYPE_CHECKING

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from mechuq.plots.effects import add_token_map, first_effect
from mechuq.plots.style import MODULE_COLOURS, MODULE_NAMES, PAGE, band, headline, signed_colours, styled

if TYPE_CHECKING:
    from mechuq.dud import Trace


def trace_figure(trace: "Trace") -> go.Figure:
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
    figure = make_subplots(2, 2, specs=specs, subplot_titles=titles, vertical_spacing=0.15, horizontal_spacing=0.03)
    for index, (module, colour) in enumerate(MODULE_COLOURS.items()):
        if trace.spread is not None:
            figure.add_trace(band(range(curves.shape[1]), curves[index], trace.spread[index], colour))
        figure.add_scatter(y=curves[index].numpy(), name=MODULE_NAMES[module], mode="lines+markers", line_color=colour)
        ticks = add_token_map(figure, cells[index], texts, first, 2, index + 1)

    facts = f"Total effect {trace.total_effect:.2f}{', too small for the scores to mean much' * trace.flagged}. "
    facts += f"The noise is {trace.noise_ratio:.2g} times the embeddings' spread.<br>{trace.stability}"
    facts += " First-order estimates, not exact." * (trace.scores is None)
    return styled(
        figure,
        PAGE,
        height=max(560, 200 + 34 * ticks),
        title={"text": f"{headline(trace.answer)}<br><sup>{facts}</sup>", "x": 0.01, "font_size": 16},
        margin_t=96,
        legend={"x": 1, "xanchor": "right"},
        yaxis_title=unit,
        coloraxis=signed_colours(len=0.45, y=0.21),
    )
