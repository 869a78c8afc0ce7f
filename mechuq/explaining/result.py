"""What `explain` finds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Unpack

import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float, Int
from torch import Tensor

from mechuq.drawing.look import Style
from mechuq.drawing.pages import write_page
from mechuq.engine.model import Cacheable
from mechuq.errors import MechuqError, require_choice
from mechuq.explaining.ablation import Stretch
from mechuq.explaining.controls import NAMED, JointAblation, Part, strongest
from mechuq.explaining.figure import explanation_figure
from mechuq.explaining.view import explanation_html
from mechuq.hooks import Edit
from mechuq.model.prompts import prompt_line

_CLEAR_GAIN = math.log(2)


@dataclass(frozen=True, repr=False, eq=False)
class Explanation(Cacheable):
    """What raises and lowers a model's confidence in the tokens of an answer. Every effect is exact.

    An effect is a token's log-probability with a part ablated, minus that without, as in `mechuq.patch`.
    So a part that supports the token has a negative one.

    Attributes:
        answer: Its text.
        tokens: The text of each token that is explained. Of a long answer, those around `token`.
        token: The place among them of the one that the summary and the `trials` are about.
        rival: If given, that token's score is its log-probability minus this token's.
        log_probs: Of each token.
        alternatives: For each, the likeliest tokens in its place, with their probabilities.
        without_context: The log-probabilities without the passage, if there is one.
        prompt: The text of each token before `tokens`, as the model read it.
        ids: Those of `prompt` and then of `tokens`: the pass that is explained.
        stretches: The words and sentences of the passage and the question, with their effects.
        layers: The effects of attention and of the MLP, ablated over the question and over the answer.
        heads: The effect of each head, ablated over the answer. NaN in a layer that has none.
        direct_layers: What each layer's attention and MLP add straight to a token's lead over the mean logit, or over
            the rival, as in `mechuq.direct_effects`. So a part that supports the token has a positive one.
        direct_heads: The same for each head.
        attention: Where each head looks among `ids`, from the position that predicts a token.
        lens: The logit lens, or a tuned one if `is_tuned`: each token's log-probability after each layer.
        lens_tokens: The likeliest token there.
        trials: What ablating the strongest parts together does, beside random ones.
        parts: The words, heads and MLPs, with their ablations.
        prompt_lengths: How many of the `ids` are the prompt's, as a list of one.
    """

    answer: str
    tokens: list[str]
    token: int
    rival: str | None
    log_probs: Float[Tensor, " token"]
    alternatives: list[list[tuple[str, float]]]
    without_context: Float[Tensor, " token"] | None
    prompt: list[str]
    ids: Int[Tensor, " pos"]
    stretches: list[Stretch]
    layers: Float[Tensor, "2 2 layer token"]
    heads: Float[Tensor, "layer head token"]
    direct_layers: Float[Tensor, "2 layer token"]
    direct_heads: Float[Tensor, "layer head token"]
    attention: Float[Tensor, "layer head token pos"]
    lens: Float[Tensor, "layer token"]
    lens_tokens: list[list[str]]
    trials: list[JointAblation]
    parts: Mapping[str, Sequence[Part]] = field(default_factory=dict)
    is_tuned: bool = False
    prompt_lengths: Sequence[int] = ()

    def leans_on(self, token: int | None = None) -> str:
        """The "passage" if that doubles the token's probability, "memory, against the passage" if it halves it."""
        if self.without_context is None:
            return "memory"
        gain = (self.log_probs - self.without_context)[self.token if token is None else token]
        return "passage" if gain > _CLEAR_GAIN else "memory, against the passage" if gain < -_CLEAR_GAIN else "memory"

    def settles_at(self, token: int | None = None) -> int | None:
        """The layer from which on the lens puts the token first, if the last one does."""
        token = self.token if token is None else token
        leads = [by_token[token] == self.tokens[token] for by_token in self.lens_tokens]
        return max((layer + 1 for layer, does in enumerate(leads) if not does), default=0) if leads[-1] else None

    def to_frame(self) -> pd.DataFrame:
        """A row per word, head and MLP, with its total `effect` on the explained token and its `direct` one."""

        def direct(part: Part) -> float:
            if part.layer is None:
                return math.nan
            by_token = (
                self.direct_layers[1, part.layer] if part.head is None else self.direct_heads[part.layer, part.head]
            )
            return by_token[self.token].item()

        rows = [
            (kind, part.name, part.layer, part.head, part.effect, direct(part))
            for kind, parts in self.parts.items()
            for part in parts
        ]
        table = pd.DataFrame(rows, columns=["kind", "part", "layer", "head", "effect", "direct"])
        table = table.astype({"layer": "Int64", "head": "Int64"})
        return table.sort_values("effect", key=abs, ascending=False, ignore_index=True)

    def ablation(self, kind: str = "heads", role: str = "raise", count: int | None = None) -> list[Edit]:
        """Edits that ablate the "heads" or "MLPs" which most "raise" or "lower" the token, for any prompt.

        They act at every position but the first, and set each part to its mean over this prompt.
        """
        require_choice("kind of part", kind, ("heads", "MLPs"))
        require_choice("role", role, ("raise", "lower"))
        chosen = strongest(self.parts[kind], NAMED[kind] if count is None else count, role)
        return [replace(part.ablation, positions=slice(1, None)) for part in chosen if isinstance(part.ablation, Edit)]

    def summary(self) -> str:
        at, against = self.token, f" against {self.rival!r}" if self.rival is not None else ""
        lines = [
            prompt_line(self.prompt),
            f"{self.tokens[at]!r}{against} in {self.answer!r} has probability {self.log_probs[at].exp():.2f}.",
        ]
        if self.without_context is not None:
            source = self.leans_on()
            without = f"without the passage it has {self.without_context[at].exp():.2f}"
            lines.append(f"It leans on {'the passage' if source == 'passage' else source}: {without}.")
        if (layer := self.settles_at()) is None:
            lines.append(f"The model itself prefers {self.lens_tokens[-1][at]!r}.")
        else:
            lines.append(f"The {'tuned' if self.is_tuned else 'logit'} lens puts it first from layer {layer} on.")
        for kind, parts in self.parts.items():
            if not any(trial.kind == kind for trial in self.trials) and (best := strongest(parts, 1, "raise")):
                lines.append(f"Of the {kind}, {best[0].name} raises it most. They are too few to test as a set.")
        return "\n".join([*lines, *map(str, self.trials)])

    def plot(self, token: int | None = None, **style: Unpack[Style]) -> go.Figure:
        """The total and direct effects on the explained token, or on another of `tokens`, as a figure for print."""
        return explanation_figure(self, token, **style)

    def save(self, path: str | Path) -> None:
        """The interactive view, as an HTML file that opens offline."""

        if Path(path).suffix.lower() not in (".html", ".htm"):
            raise MechuqError(f"The view is saved as a page: end {path} with .html.")
        write_page(path, f"Why {self.answer}", explanation_html(self))

    def _repr_html_(self) -> str:
        return explanation_html(self)

    def __repr__(self) -> str:
        return self.summary()
