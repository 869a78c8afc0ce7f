"""The result of sampling layers for one answer."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
from jaxtyping import Bool, Float
from torch import Tensor

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


@dataclass(frozen=True, repr=False)
class LayerSample:
    """An answer with an uncertainty for every token, in nats.

    Attributes:
        answer: Its text.
        tokens: The text of each token.
        measures: `mean_entropy` of the sampled distributions, `total_entropy` of their mean, the difference
            (`mutual_information`), and the token's mean `surprisal`.
        used: The layers mixed for each token.
        similarity: The cosine between layers, averaged over the answer.
        note: Says so when no useful block exists.
    """

    answer: str
    tokens: list[str]
    measures: dict[str, Float[Tensor, " token"]]
    used: Bool[Tensor, "token layer"]
    similarity: Float[Tensor, "layer layer"]
    note: str = ""

    @property
    def layers(self) -> list[int]:
        """Every layer that was used, counted from 0."""
        return self.used.any(0).nonzero()[:, 0].tolist()

    @property
    def token_uncertainty(self) -> Float[Tensor, " token"]:
        return self.measures["mean_entropy"]

    def to_frame(self) -> pd.DataFrame:
        """A row per token."""
        return pd.DataFrame({"token": self.tokens, **{name: values.numpy() for name, values in self.measures.items()}})

    def plot(self, **style: Any) -> "Figure":
        """The cosine map of this answer, with the block boxed. It takes `width`, `font` and `names`."""
        from mechuq.plots import similarity_figure

        return similarity_figure(self.similarity.numpy(), self.layers, **style)

    def _repr_html_(self) -> str:
        from mechuq.plots import coloured_answer

        caption = self.note or f"Uncertainty in nats, from a mixture of {len(self.layers)} layers"
        return coloured_answer(self.tokens, self.token_uncertainty.tolist(), caption)

    def __repr__(self) -> str:
        return f"<LayerSample of {self.answer!r}: {len(self.tokens)} tokens, layers {self.layers}>"
