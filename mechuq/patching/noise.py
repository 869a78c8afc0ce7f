"""The Gaussian noise that corrupts a prompt."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechuq.errors import MechuqError, require_choice
from mechuq.model.model import Model
from mechuq.model.prompts import SPANS
from mechuq.patching.prompts import Words


@dataclass(frozen=True)
class Noise:
    """How to corrupt a prompt.

    Attributes:
        level: The standard deviation, at `hook_embed`.
        span: "query" (the context and the question), "context", "question", or the whole "prompt".
        relative: Take `level` as a multiple of the embeddings' own spread.
        draws: How many draws to average over.
        seed: Fixes the draws.
        on: In place of `span`: words of the prompt, or the name of a span that it is `Marked` with.
    """

    level: float = 0.15
    span: str = "query"
    relative: bool = False
    draws: int = 1
    seed: int = 0
    on: Words | None = None

    def __post_init__(self) -> None:
        require_choice("noise span", self.span, SPANS)
        if not 0 <= self.level < math.inf or self.draws < 1:
            raise MechuqError(
                f"Noise needs a level of 0 or more and at least one draw, not {self.level} and {self.draws}."
            )

    def deviation(self, model: Model) -> float:
        return self.level * (model.embedding_spread if self.relative else 1)

    def draw(self, model: Model, noised: Bool[Tensor, " pos"]) -> Float[Tensor, "draw pos d_model"]:
        """Drawn on the CPU, so that every device gets the same noise."""
        generator = torch.Generator().manual_seed(self.seed)
        noise = torch.zeros(self.draws, len(noised), model.d_model)
        for draw in noise:
            draw[noised] = self.deviation(model) * torch.randn(int(noised.sum()), model.d_model, generator=generator)
        return noise
