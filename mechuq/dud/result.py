"""The result of tracing one answer, and DUD's scores."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq.drawing.look import Look, Style
from mechuq.dud.figure import ESTIMATE, draw_heads, draw_positions, draw_trace
from mechuq.dud.paper import SMALLEST_EFFECT, mean_over_tokens, token_scores, total_effect
from mechuq.engine.model import Cacheable
from mechuq.errors import MechuqError, require_choice
from mechuq.hooks import MODULES
from mechuq.patching.figure import SITE_NAMES
from mechuq.patching.result import Patch, quoted

_ESTIMATES = "First-order estimates, not exact"


@dataclass(frozen=True, repr=False)
class Trace(Cacheable):
    """How much patching each module changes an answer's probability. Module 0 is attention, and 1 the MLP.

    Attributes:
        p_clean: Each answer token's probability.
        p_corrupt: The same, with noise on the prompt.
        p_restored: The same, in the passes with one module patched. The gradient method has none.
        log_effects: The mean change in log-probability that each patch makes.
        position_effects: The gradient method's `log_effects`, split by the position patched.
        head_effects: The gradient method's `log_effects` of attention, split by head.
        noise_ratio: The noise's standard deviation, as a multiple of the embeddings' own.
        answer: The answer's text. Traces of bare ids have none.
        tokens: The text of each answer token.
        prompt_tokens: The text of each prompt token.
        by_draw: With several draws of noise, the `profile` that each gives alone.
        ids: The prompt's tokens, and then the answer's.
        direction: "restore" if clean outputs went into the noised pass, and "corrupt" if noised ones into the clean.
        prompt_lengths: How many of the `ids` are the prompt's, as a list of one.
    """

    p_clean: Float[Tensor, " token"]
    p_corrupt: Float[Tensor, " token"]
    p_restored: Float[Tensor, "2 layer token"] | None
    log_effects: Float[Tensor, "2 layer"]
    position_effects: Float[Tensor, "2 layer pos"] | None = None
    head_effects: Float[Tensor, "layer head"] | None = None
    noise_ratio: float = 0.0
    answer: str = ""
    tokens: list[str] = field(default_factory=list)
    prompt_tokens: list[str] = field(default_factory=list)
    by_draw: Float[Tensor, "draw 2 layer"] | None = None
    ids: Int[Tensor, " pos"] = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    direction: str = "restore"
    prompt_lengths: Sequence[int] = ()

    @property
    def prompt(self) -> str:
        """The text before the answer as the model read it, with any BOS, instruction or chat template."""
        return "".join(self.prompt_tokens)

    @property
    def total_effect(self) -> Float[Tensor, ""]:
        """The mean probability that the noise takes from an answer token."""
        return total_effect(self.p_clean, self.p_corrupt)

    @property
    def flagged(self) -> bool:
        """Whether the total effect is near or below zero, so that the scores say little."""
        return bool(self.total_effect < SMALLEST_EFFECT)

    @property
    def token_scores(self) -> Float[Tensor, "2 layer token"] | None:
        """The change in probability, over the total effect, which keeps its sign and is at least 0.01 in size."""
        if self.p_restored is None:
            return None
        return token_scores(self.p_clean, self.p_corrupt, self.p_restored, self.direction)

    @property
    def scores(self) -> Float[Tensor, "2 layer"] | None:
        """DUD's restoration scores: the mean of `token_scores`."""
        by_token = self.token_scores
        return None if by_token is None else mean_over_tokens(by_token)

    @property
    def profile(self) -> Float[Tensor, "2 layer"]:
        """The `scores`, or the gradient method's `log_effects`."""
        return self.log_effects if self.scores is None else self.scores

    @property
    def spread(self) -> Float[Tensor, "2 layer"] | None:
        """The profile's standard deviation over the draws of noise, if there are several."""
        return None if self.by_draw is None else self.by_draw.std(0)

    @property
    def stability(self) -> str:
        """A sentence on how far the profile depends on the draw of noise."""
        if self.by_draw is None:
            return "One draw of noise: Noise(draws=8) shows the spread."
        sign = 1 if self.direction == "restore" else -1
        agreeing = ((sign * self.by_draw).flatten(1).argmax(1) == (sign * self.profile).argmax()).sum()
        return f"The top site is the same in {agreeing} of {len(self.by_draw)} draws."

    def to_frame(self, by: str = "layer") -> pd.DataFrame:
        """A row per module and layer, and `by` each answer "token", or the gradient method's "position" or "head"."""
        require_choice("axis", by, ("layer", "token", "position", "head"))
        if by == "token" and self.token_scores is None:
            raise MechuqError('The gradient method has no scores by token: take by="position".')
        if by == "head":
            columns = {"log_effect": _of_the_gradient(self.head_effects, by)[None]}
        elif by == "position":
            columns = {"log_effect": _of_the_gradient(self.position_effects, by)}
        else:
            by_layer = {"score": self.scores, "log_effect": self.log_effects, "spread": self.spread}
            given = by_layer if by == "layer" else {"score": self.token_scores}
            columns = {name: column for name, column in given.items() if column is not None}
        modules, *sizes = next(iter(columns.values())).shape
        names = ["module", "layer", by][: 1 + len(sizes)]
        index = pd.MultiIndex.from_product([["attention", "mlp"][:modules], *map(range, sizes)], names=names)
        table = pd.DataFrame({name: column.flatten().numpy() for name, column in columns.items()}, index).reset_index()
        texts = {"token": self.tokens, "position": self.prompt_tokens + self.tokens}.get(by)
        return table.assign(text=[texts[at] for at in table[by]]) if texts else table

    def plot(self, **style: Unpack[Style]) -> go.Figure:
        """The two curves, over a map for each module. It takes the keywords of `plots.Style`."""
        look, is_estimate = Look.of(**style), self.scores is None
        maps = self.position_effects if is_estimate else self.token_scores
        cells = torch.zeros(*self.profile.shape, 0) if maps is None else maps
        texts = self.prompt_tokens + self.tokens if is_estimate else self.tokens
        spread = None if self.spread is None else self.spread.numpy()
        unit = ESTIMATE if is_estimate else "Restoration score" if self.direction == "restore" else "Noising score"
        figure = draw_trace(self.profile.numpy(), spread, cells.numpy(), texts, unit, look)

        title = f"{unit} by layer" + (f", for the answer {self.answer!r}" if self.answer else "")
        flag = ", too small for the scores to mean much" if self.flagged else ""
        facts = [f"Total effect {self.total_effect:.2f}{flag}."]
        facts.append(f"The noise is {self.noise_ratio:.2g} times the embeddings' spread.")
        facts += ["Noised outputs go into the clean pass."] if self.direction == "corrupt" else []
        facts += [] if spread is None else [f"Bands are standard deviations. {self.stability}"]
        facts += [f"{_ESTIMATES}."] if is_estimate else []
        return look.headed(figure, title, self.prompt and f"Prompt: {quoted(self.prompt)}", " ".join(facts))

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return {"application/vnd.plotly.v1+json": json.loads(self.plot().to_json())}

    def _repr_html_(self) -> str:
        """For notebooks without plotly's own renderer."""
        return self.plot().to_html(full_html=False, include_plotlyjs="cdn")

    def __repr__(self) -> str:
        flag = " (near or below zero)" if self.flagged else ""
        after = f" after {quoted(self.prompt)}" if self.prompt else ""
        after += "" if self.direction == "restore" else ", corrupting the clean pass"
        size = f"{len(self.p_clean)} tokens, total effect {self.total_effect:.3f}{flag}"
        return f"<Trace of {self.answer!r}{after}: {size}>"


def trace_figure(trace: Trace, **style: Unpack[Style]) -> go.Figure:
    """The two curves, over a layer-by-token map for each module. The gradient method's maps are by position."""
    return trace.plot(**style)


def position_map(result: Trace | Patch, tokens: Sequence[str] | None = None, **style: Unpack[Style]) -> go.Figure:
    """The effect of restoring each site at one position. `tokens` names the positions in place of the result's own."""
    if isinstance(result, Patch) and "position" in result.axes:
        return replace(result, tokens=tokens or result.tokens).plot(**style)
    cells, look = _of_the_gradient(result.position_effects, "position").numpy(), Look.of(**style)
    if isinstance(result, Patch):
        sites, own = result.sites, result.tokens
    else:
        sites, own = MODULES, result.prompt_tokens + result.tokens
    texts = own if tokens is None else tokens
    if texts and len(texts) < cells.shape[-1]:
        raise MechuqError(f"There are {cells.shape[-1]} positions, and only {len(texts)} tokens to name them.")
    return look.headed(
        draw_positions(cells, [SITE_NAMES[site] for site in sites], texts, look),
        "Effect by layer and position",
        f"{_ESTIMATES}.",
    )


def head_map(result: Trace | Patch, **style: Unpack[Style]) -> go.Figure:
    """The effect of restoring each attention head."""
    if isinstance(result, Patch) and "head" in result.axes:
        return result.plot(**style)
    look = Look.of(**style)
    return look.headed(
        draw_heads(_of_the_gradient(result.head_effects, "head").numpy(), look), "Effect of each head", f"{_ESTIMATES}."
    )


def _of_the_gradient(effects: Tensor | None, kind: str) -> Tensor:
    if effects is None:
        raise MechuqError(f'This result has no effects by {kind}: by="{kind}" or method="gradient" gives them.')
    return effects
