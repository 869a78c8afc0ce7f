"""An answer's text, shaded token by token."""

import html
from collections.abc import Sequence

from plotly.colors import hex_to_rgb

from mechuq.drawing.style import WRONG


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
