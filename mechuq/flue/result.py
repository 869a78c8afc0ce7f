"""The result of sampling layers for one answer."""

from dataclasses import dataclass
from typing import Unpack

import pandas as pd
from jaxtyping import Bool, Float, Int
from plotly.graph_objects import Figure
from torch import Tensor

from mechuq.drawing.look import Style
from mechuq.drawing.pages import coloured_answer
from mechuq.flue.figure import similarity_figure
from mechuq.model.prompts import prompt_line


@dataclass(frozen=True, repr=False)
class LayerSample:
    """An answer with an uncertainty for every token, in nats.

    Attributes:
        answer: Its text.
        tokens: The text of each token.
        prompt: The text of each of the prompt's tokens, as the model read it.
        ids: The prompt's tokens, and then the answer's.
        measures: `mean_entropy` of the sampled distributions, `total_entropy` of their mean, the difference
            (`mutual_information`), and the token's mean `surprisal`.
        used: The layers mixed for each token.
        similarity: The cosine between layers, averaged over the answer.
        note: Says so when no useful block exists.
    """

    answer: str
    tokens: list[str]
    prompt: list[str]
    ids: Int[Tensor, " pos"]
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

    def plot(self, **style: Unpack[Style]) -> Figure:
        """The cosine map of this answer, with the block boxed. It takes `width`, `font` and `names`."""
        return similarity_figure(self.similarity.numpy(), self.layers, **style)

    def _repr_html_(self) -> str:
        caption = self.note or f"Uncertainty in nats, from a mixture of {len(self.layers)} layers"
        return coloured_answer(self.tokens, self.token_uncertainty.tolist(), caption, prompt_line(self.prompt))

    def __repr__(self) -> str:
        about = f"{len(self.tokens)} tokens, layers {self.layers}"
        return f"<LayerSample of {self.answer!r}: {about}. {prompt_line(self.prompt)}>"
