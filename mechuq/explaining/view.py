"""The view of `mechuq.explain`: a picture and tables that need no script, which a script makes interactive."""

from base64 import b64encode
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from plotly.colors import sample_colorscale, unlabel_rgb
from plotly.io.json import to_json_plotly

from mechuq.drawing.look import SIGNED
from mechuq.drawing.pages import render
from mechuq.explaining.figure import effects_on, scale_of, strongest_words, visible

if TYPE_CHECKING:
    from torch import Tensor

_HERE = Path(__file__)
_LAYER_ROWS = ["Attention, question", "MLP, question", "Attention, answer", "MLP, answer"]
_MOST_LOOKED_AT, _LEAST_PERCENT, _STRONGEST_HEADS = 6, 2, 6
_SHADES = sample_colorscale(SIGNED, 65)


def explanation_html(found: Any) -> str:
    """An `Explanation` as HTML. Choose an answer token, and the prompt, the heads, the layers and the lens follow.

    Where scripts and styles are stripped, as on GitHub, it shows the explained token's maps as a picture.
    """
    tokens = [_token(found, at) for at in range(len(found.tokens))]
    pieces = [*found.prompt, *found.tokens]
    data = {
        "tokens": tokens,
        "token": found.token,
        "pieces": pieces,
        "stretches": [(stretch.positions.start, stretch.positions.stop) for stretch in found.stretches],
        "answerStart": len(found.prompt),
        "layerRows": _LAYER_ROWS,
        "lensName": "Tuned lens" if found.is_tuned else "Logit lens",
        "shades": _SHADES,
    }
    shown = tokens[found.token]
    picture = render(
        _HERE.with_suffix(".svg"),
        token=shown,
        words=strongest_words(found, found.token),
        layer_rows=_LAYER_ROWS,
        shades=_SHADES,
        shade=_shade,
    )
    return render(
        _HERE.with_suffix(".html"),
        found=found,
        token=shown,
        names=[*map(visible, pieces)],
        picture=b64encode(picture.encode()).decode(),
        data=to_json_plotly(data),  # which writes NaN as null
    )


def _token(found: Any, at: int) -> dict[str, Any]:
    """What is shown of one token. A map has a column for each layer, and a pair of them is (total, direct)."""
    heads, layers = effects_on(found, at)
    # What is at the question's positions cannot reach the logits directly.
    rows = [found.layers[..., at].flatten(0, 1).numpy(), np.pad(layers[1], ((2, 0), (0, 0)))]
    without_first_mlp = [*rows[0][::2].ravel(), *rows[0][1::2, 1:].ravel()]
    words = [stretch.effects[at].item() for stretch in found.stretches]
    sizes = np.abs(heads[0])
    strongest = np.argsort(-sizes, axis=None)[: min(_STRONGEST_HEADS, np.isfinite(sizes).sum())]
    return {
        "text": found.tokens[at],
        "probability": _rounded(found.log_probs[at].exp()),
        "facts": _facts(found, at),
        "words": _map([words], words),
        "heads": [_map(effects, effects) for effects in heads],
        "strongest": [divmod(place, sizes.shape[1]) for place in strongest.tolist()],
        "looks": _looks(found.attention[:, :, at].transpose(0, 1)),
        "layers": [_map(rows[0], without_first_mlp), _map(rows[1], rows[1])],
        "lens": _rounded(found.lens[:, at].exp()),
        "lensTokens": [by_token[at] for by_token in found.lens_tokens],
    }


def _facts(found: Any, at: int) -> str:
    def chance(probability: float) -> str:
        return f"{probability:.{1 if probability < 0.1 else 0}%}"

    likeliest = ", ".join(f"“{visible(text)}” {chance(own)}" for text, own in found.alternatives[at])
    sentences = [f"“{visible(found.tokens[at])}” has a probability of {chance(found.log_probs[at].exp().item())}."]
    sentences.append(f"The likeliest are {likeliest}.")
    if found.without_context is not None:
        source, without = found.leans_on(at), chance(found.without_context[at].exp().item())
        sentences.append(f"It leans on {'the ' * (source == 'passage')}{source}: without the passage it has {without}.")
    if (layer := found.settles_at(at)) is not None:
        sentences.append(f"It leads from layer {layer} on.")
    if found.rival is not None and at == found.token:
        sentences.append(f"Its effects are measured against “{visible(found.rival)}”.")
    return " ".join(sentences)


def _map(rows: Any, scaled_by: Any) -> dict[str, Any]:
    return {"rows": _rounded(rows, 2), "top": round(scale_of(scaled_by), 2)}


def _looks(attention: "Tensor") -> list[list[list[tuple[int, int]]]]:
    """For each head and layer, the few positions that it attends to most, with their percentages."""
    weights, positions = attention.nan_to_num().topk(min(_MOST_LOOKED_AT, attention.shape[-1]))
    pairs = np.stack([positions.numpy(), (100 * weights).round().int().numpy()], -1).tolist()
    return [[[(at, share) for at, share in own if share >= _LEAST_PERCENT] for own in head] for head in pairs]


def _shade(value: float, top: float) -> str:
    if np.isnan(value):
        return "none"
    colour = _SHADES[round((np.clip(value / top, -1, 1) + 1) / 2 * (len(_SHADES) - 1))]
    return "#{:02x}{:02x}{:02x}".format(*map(int, unlabel_rgb(colour)))


def _rounded(values: Any, digits: int = 3) -> Any:
    return np.asarray(values, dtype=float).round(digits).tolist()
