"""An answer's text with a value on each token (DUD, Table 4)."""

import html
from collections.abc import Sequence

import plotly.graph_objects as go
from plotly.colors import hex_to_rgb

from mechuq import evaluation
from mechuq.errors import MechuqError
from mechuq.evaluation.examples import CONFIDENT_ERROR, HESITANT_TRUTH
from mechuq.plots.style import PAGE, WRONG, plain, styled
from mechuq.runs import Run

_TOKENS = 12


def coloured_answer(tokens: Sequence[str], values: Sequence[float], caption: str) -> str:
    """HTML in which each token is shaded by its value. The scale runs from 0 to the largest value, or at least 1."""
    top, (red, green, blue) = max([1.0, *values]), hex_to_rgb(WRONG)
    spans = "".join(
        f'<span title="{value:.2f}" style="background:rgba({red},{green},{blue},{max(value, 0) / top:.2f})">'
        f"{html.escape(token)}</span>"
        for token, value in zip(tokens, values, strict=True)
    )
    # Jupyter would typeset text between dollar signs, but for these classes.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f'<div style="white-space:pre-wrap;font-size:1.2em;line-height:1.7">{spans or "<i>(empty answer)</i>"}</div>'
        f"<small>{html.escape(caption)} (unshaded 0, darkest {top:.1f})</small></div>"
    )


def token_cases(run: Run, method: str = "dud", count: int = 2) -> go.Figure:
    """The most confident errors and the most hesitant truths, with a method's value on each of their first tokens."""
    unit, values = evaluation.token_values(run, method)
    table = evaluation.example_table(run)[[found is not None and len(found) > 0 for found in values]]
    errors = table[table["kind"] == CONFIDENT_ERROR].nlargest(count, "confidence")
    truths = table[table["kind"] == HESITANT_TRUTH].nsmallest(count, "confidence")
    figure, cases = go.Figure(), [*errors.itertuples(), *truths.itertuples()]
    if not cases:
        raise MechuqError("The run has no confident error and no hesitant truth.")
    for line, case in enumerate(cases):
        found, tokens = values[case.Index], run.answers["tokens"][case.Index][:_TOKENS]
        assert found is not None
        text = [f"{plain(token.strip()[:10])}<br>{value:.2f}" for token, value in zip(tokens, found, strict=False)]
        cells = {"z": [found[:_TOKENS]], "text": [text], "y": [line + 0.36, line + 0.92], "xgap": 2}
        figure.add_heatmap(**cells, texttemplate="%{text}", textfont_size=12, coloraxis="coloraxis", hoverinfo="skip")
        question = case.question if len(case.question) <= 80 else case.question[:79] + "…"
        title = f"<b>{case.kind.capitalize()}</b>, confidence {case.confidence:.2f}: {plain(question)}"
        figure.add_annotation(text=title, x=-0.5, y=line + 0.22, xanchor="left", showarrow=False, font_size=12)
    scale = {"colorscale": [[0, "#f7f7f7"], [1, WRONG]], "colorbar": {"title": unit.capitalize(), "thickness": 12}}
    return styled(
        figure,
        PAGE,
        height=40 + 76 * len(cases),
        xaxis={"visible": False, "range": [-0.5, _TOKENS - 0.5]},
        yaxis={"visible": False, "range": [len(cases), 0]},
        coloraxis=scale | ({"cmin": 0, "cmax": 1} if unit == "risk" else {}),
    )
