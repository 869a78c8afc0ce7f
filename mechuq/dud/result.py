"""The result of tracing one answer, and DUD's scores."""

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

SMALLEST_EFFECT = 0.01


@dataclass(frozen=True, repr=False)
class Trace:
    """How much restoring each module gives back of an answer's probability. Module 0 is attention, and 1 the MLP.

    Attributes:
        p_clean: Each answer token's probability.
        p_corrupt: The same, with noise on the prompt.
        p_restored: The same, with noise and one module restored. The gradient method has none.
        log_effects: The mean change in log-probability that each restoration makes.
        position_effects: The gradient method's `log_effects`, split by the position restored.
        head_effects: The gradient method's `log_effects` of attention, split by head.
        noise_ratio: The noise's standard deviation, as a multiple of the embeddings' own.
        answer: The answer's text. Traces of bare ids have none.
        tokens: The text of each answer token.
        prompt_tokens: The text of each prompt token, where `position_effects` needs it.
        by_draw: With several draws of noise, the `profile` that each gives alone.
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

    @property
    def total_effect(self) -> Float[Tensor, ""]:
        """The mean probability that the noise takes from an answer token."""
        return _mean_over_tokens(self.p_clean - self.p_corrupt)

    @property
    def flagged(self) -> bool:
        """Whether the total effect is near or below zero, so that the scores say little."""
        return bool(self.total_effect < SMALLEST_EFFECT)

    @property
    def token_scores(self) -> Float[Tensor, "2 layer token"] | None:
        """The probability given back, over the total effect, which keeps its sign and is at least 0.01 in size."""
        if self.p_restored is None:
            return None
        return (self.p_restored - self.p_corrupt) / self.total_effect.abs().clamp_min(SMALLEST_EFFECT).copysign(
            self.total_effect
        )

    @property
    def scores(self) -> Float[Tensor, "2 layer"] | None:
        token_scores = self.token_scores
        return None if token_scores is None else _mean_over_tokens(token_scores)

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
        agreeing = (self.by_draw.flatten(1).argmax(1) == self.profile.argmax()).sum()
        return f"The top site is the same in {agreeing} of {len(self.by_draw)} draws."

    def to_frame(self) -> pd.DataFrame:
        """A row per module and layer."""
        index = pd.MultiIndex.from_product([["attention", "mlp"], range(self.log_effects.shape[1])])
        columns = {"score": self.scores, "log_effect": self.log_effects, "spread": self.spread}
        values = {name: column.flatten().numpy() for name, column in columns.items() if column is not None}
        return pd.DataFrame(values, index).rename_axis(["module", "layer"]).reset_index()

    def plot(self, **style: Any) -> "Figure":
        """The two curves, over a map for each module. It takes `width`, `font` and `names`."""
        from mechuq.plots import trace_figure

        return trace_figure(self, **style)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return {"application/vnd.plotly.v1+json": json.loads(self.plot().to_json())}

    def _repr_html_(self) -> str:
        """For notebooks without plotly's own renderer."""
        return self.plot().to_html(full_html=False, include_plotlyjs="cdn")

    def __repr__(self) -> str:
        flag = " (near or below zero)" if self.flagged else ""
        return f"<Trace of {self.answer!r}: {len(self.p_clean)} tokens, total effect {self.total_effect:.3f}{flag}>"


def _mean_over_tokens(values: Float[Tensor, "... token"]) -> Float[Tensor, "..."]:
    return values.sum(-1) / max(1, values.shape[-1])  # zero for an empty answer
