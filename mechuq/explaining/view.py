"""The interactive view of `mechuq.explain`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from plotly.colors import get_colorscale
from plotly.io.json import to_json_plotly

from mechuq.drawing.look import signed_colours
from mechuq.drawing.pages import render

if TYPE_CHECKING:
    from torch import Tensor


def explanation_html(found: Any) -> str:
    """An `Explanation` as HTML. Click an answer token, and the prompt, the layers, the heads and the lens follow."""
    tokens = [
        {
            "text": text,
            "probability": round(found.log_probs[at].exp().item(), 4),
            "without": None if found.without_context is None else round(found.without_context[at].exp().item(), 4),
            "leansOn": found.leans_on(at),
            "settlesAt": found.settles_at(at),
            "alternatives": [(other, round(chance, 4)) for other, chance in found.alternatives[at]],
            "words": [round(stretch.effects[at].item(), 3) for stretch in found.stretches],
            "layers": _rounded(found.layers[..., at].flatten(0, 1)),
            "heads": _rounded(found.heads[..., at].T),
            "lens": _rounded(found.lens[:, at].exp()),
            "lensTokens": [by_token[at] for by_token in found.lens_tokens],
        }
        for at, text in enumerate(found.tokens)
    ]
    scale = get_colorscale(signed_colours("")["colorscale"])  # that of `patch`'s maps
    data = {"tokens": tokens, "token": found.token, "rival": found.rival, "colours": [scale[1][1], scale[-3][1]]}
    return render(
        Path(__file__).with_suffix(".html"),
        found=found,
        data=to_json_plotly(data),  # which writes NaN as null
        prompt=_prompt(found),
    )


def _prompt(found: Any) -> list[tuple[str, int | None]]:
    """Runs of the prompt's text, each with its place among the stretches if it was ablated."""
    runs: list[tuple[str, int | None]] = []
    done = 0
    for index, (positions, _, _) in enumerate(found.stretches):
        runs.append(("".join(found.prompt[done : positions.start]), None))
        runs.append(("".join(found.prompt[positions.start : positions.stop]), index))
        done = positions.stop
    return [run for run in [*runs, ("".join(found.prompt[done:]), None)] if run[0]]


def _rounded(values: "Tensor") -> Any:
    return values.double().round(decimals=3).tolist()
