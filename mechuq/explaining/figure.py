"""The figure of an `Explanation`, which imports this module and so goes untyped."""

from typing import Any, Unpack

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float

from mechuq.drawing.look import (
    COLOUR_BAR,
    LINE,
    MODULE_COLOURS,
    MODULE_NAMES,
    NEGATIVE,
    POSITIVE,
    Look,
    Style,
    layer_axis,
    signed_colours,
)
from mechuq.drawing.panels import Panels
from mechuq.errors import MechuqError

_MOST_WORDS, _LONGEST_WORD, _WORD_ROOM = 6, 22, 60
_LEAST_SCALE = 0.1  # so that rounding does not look like a finding
_TITLES = ["Layers ablated", "Words deleted", "Heads ablated: total effect", "Heads ablated: direct effect"]


def explanation_figure(found: Any, token: int | None = None, **style: Unpack[Style]) -> go.Figure:
    """The effects of the strongest words, of each layer and of each head on one token, by its place in `tokens`."""
    place, count = found.token if token is None else token, len(found.tokens)
    if not isinstance(place, int | np.integer) or not -count <= place < count:
        raise MechuqError(f"token is a place among the {count} explained tokens, from 0, not {token!r}.")
    at, look = int(place) % count, Look.of(**style)
    (heads, layers), words = effects_on(found, at), strongest_words(found, at)
    left = max([20, *(min(_WORD_ROOM, look.measure(text)) for text, _ in words)]) - LINE
    panels = Panels(look, _TITLES, 90, max(left, 20), COLOUR_BAR - 10, gap=104, most_across=2)

    effects, places = [effect for _, effect in words], list(range(len(words)))
    colours = [POSITIVE if effect > 0 else NEGATIVE for effect in effects]
    panels.add(1, type="bar", orientation="h", x=effects, y=places, marker={"color": colours}, hoverinfo="x")
    names = [look.cut(text, _WORD_ROOM) for text, _ in words]
    panels.ys[1] = {"tickvals": places, "ticktext": names, "autorange": "reversed", "showgrid": False}
    panels.ys[1] |= {"zeroline": False, "title": None, "showticklabels": True}

    layers[0, 1, 0] = np.nan  # layer 0's MLP acts as part of the embedding, and would dwarf the rest
    for kind, dash, curves in zip(("total", "direct"), ("solid", "2px,2px"), layers, strict=True):
        for (module, colour), curve in zip(MODULE_COLOURS.items(), curves, strict=True):
            line = {"color": colour, "dash": dash, "width": 1.2}
            panels.add(0, f"{MODULE_NAMES[module]}, {kind}", y=curve, mode="lines", line=line)

    scales: dict[str, Any] = {}
    for panel, axis, unit, cells in zip((2, 3), ("coloraxis", "coloraxis2"), ("Nats", "Logits"), heads, strict=True):
        hover = "Head %{x}.%{y}: %{z:+.2f}<extra></extra>"
        panels.add(panel, type="heatmap", z=cells, coloraxis=axis, hovertemplate=hover)
        panels.ys[panel] = layer_axis(len(cells)) | {"range": [len(cells) - 0.5, -0.5], "showgrid": False}
        scales[axis] = signed_colours(unit, scale_of(cells), xpad=5, ypad=0)
    for panel, title in ((0, "Effect"), (2, "Head"), (3, "Head")):
        panels.xs[panel] = layer_axis(layers.shape[-1]) | {"showgrid": False}
        panels.ys[panel] |= {"showticklabels": True, "ticks": "outside", "title": {"text": title}}

    against = f" against “{visible(found.rival)}”" if found.rival is not None and at == found.token else ""
    figure = look.headed(
        panels.figure(["Layer", "Effect (nats)", "Layer", "Layer"], "", height=104, **scales),
        f"Effects on “{visible(found.tokens[at])}”{against}",
        f"Its probability is {found.log_probs[at].exp():.2g}. Parts that raise it have negative effects, in purple.",
    )
    for axis, number in zip(scales, (3, 4), strict=True):  # each bar stands beside its map, wherever that came to lie
        (_, right), (low, high) = (figure.layout[f"{side}axis{number}"].domain for side in "xy")
        figure.layout[axis].colorbar.update(x=right, y=low, yanchor="bottom", len=high - low)
    return figure


def effects_on(found: Any, at: int) -> tuple[Float[np.ndarray, "2 head layer"], Float[np.ndarray, "2 2 layer"]]:
    """The total and the direct effects on a token, of the heads and of each layer's attention and MLP.

    Both are those of taking a part away, so a direct one is minus what the part adds to the logit.
    """
    heads = np.stack([found.heads[..., at].T, -found.direct_heads[..., at].T])
    return heads, np.stack([found.layers[1, ..., at], -found.direct_layers[..., at]])


def strongest_words(found: Any, at: int) -> list[tuple[str, float]]:
    """The words or sentences whose deletion matters most, in the prompt's order, with their effects."""
    strongest = sorted(found.stretches, key=lambda stretch: -abs(stretch.effects[at]))[:_MOST_WORDS]
    words = []
    for positions, effects, _ in sorted(strongest, key=lambda stretch: stretch.positions.start):
        text = visible("".join(found.prompt[positions.start : positions.stop]))
        words.append((text if len(text) <= _LONGEST_WORD else f"{text[: _LONGEST_WORD - 1]}…", effects[at].item()))
    return words


def scale_of(effects: Any) -> float:
    """Where a colour scale ends, on both sides of 0."""
    return float(np.nanmax(np.abs(np.ravel(effects)), initial=_LEAST_SCALE))


def visible(text: str) -> str:
    """A token without the space around it, and with signs for what would not show."""
    shown = (text.strip() or text.replace(" ", "␣") or "…").replace("\n", "↵")  # empty inside a character
    return "".join(letter if letter.isprintable() else "�" for letter in shown)
