"""One traced answer."""

from typing import TYPE_CHECKING

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from mechuq.plots.style import MODULE_COLOURS, MODULE_NAMES, PAGE, all_plain, plain, styled

if TYPE_CHECKING:
    from mechuq.dud import Trace

_MAX_TICKS = 48


def trace_figure(trace: "Trace") -> go.Figure:
    """The two curves, over a layer-by-token map for each module. The gradient method's maps are by position."""
    if trace.scores is not None:
        curves, maps, unit, texts = trace.scores, trace.token_scores, "Restoration score", trace.tokens
    else:
        curves, maps, unit = trace.log_effects, trace.position_effects, "Change in log-probability"
        texts = trace.prompt_tokens + trace.tokens
    cells = np.zeros((*curves.shape, 0)) if maps is None else maps.numpy()
    texts = texts or [str(position) for position in range(cells.shape[-1])]
    # Nothing happens before the first noised position.
    first = 0 if trace.scores is not None or not cells.any() else int(cells.any((0, 1)).argmax())
    positions = np.arange(first, cells.shape[-1])
    shown = all_plain(texts[position] for position in positions)

    specs = [[{"colspan": 2}, None], [{}, {}]]
    titles = ["", *MODULE_NAMES.values()]
    figure = make_subplots(2, 2, specs=specs, subplot_titles=titles, vertical_spacing=0.15, horizontal_spacing=0.03)
    for index, (module, colour) in enumerate(MODULE_COLOURS.items()):
        figure.add_scatter(y=curves[index].numpy(), name=MODULE_NAMES[module], mode="lines+markers", line_color=colour)
        tokens = [[token] * curves.shape[1] for token in shown]
        heat = go.Heatmap(z=cells[index][:, first:].T, y=positions, text=tokens, coloraxis="coloraxis", name=module)
        figure.add_trace(heat, row=2, col=index + 1)
    step = 1 + len(positions) // _MAX_TICKS
    figure.update_yaxes(tickvals=positions[::step], ticktext=shown[::step], autorange="reversed", row=2)
    figure.update_yaxes(showgrid=False, zeroline=False, row=2).update_yaxes(showticklabels=False, row=2, col=2)
    figure.update_xaxes(title="Layer", zeroline=False)

    answer = trace.answer if len(trace.answer) <= 80 else trace.answer[:79] + "…"
    facts = f"Total effect {trace.total_effect:.2f}{', too small for the scores to mean much' * trace.flagged}. "
    facts += f"The noise is {trace.noise_ratio:.2g} times the embeddings' spread."
    bar = {"thickness": 12, "len": 0.45, "y": 0.21}
    return styled(
        figure,
        PAGE,
        height=max(560, 200 + 34 * len(positions[::step])),
        title={"text": f"{plain(answer)}<br><sup>{facts}</sup>", "x": 0.01, "font_size": 16},
        margin_t=80,
        legend={"x": 1, "xanchor": "right"},
        yaxis_title=unit,
        coloraxis={"colorscale": "PuOr_r", "cmid": 0, "colorbar": bar},
    )
