"""What takes the place of a clean prompt: Gaussian noise on it, other prompts, hooks, or mean activations."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechuq.data import seed_for
from mechuq.engine import Row, memory
from mechuq.engine.model import Model
from mechuq.errors import MechuqError, require_choice
from mechuq.hooks import Edit
from mechuq.model.device import send
from mechuq.model.prompts import SPANS
from mechuq.patching.alignment import Alignment, Columns
from mechuq.patching.branches import recorded
from mechuq.patching.prompts import Tokens, Words, tokenised
from mechuq.patching.trials import tokens_held


@dataclass(frozen=True)
class Noise:
    """How to corrupt a prompt.

    Attributes:
        level: The standard deviation, at `hook_embed`.
        span: "query" (the context and the question), "context", "question", or the whole "prompt". A text that
            is read as it is counts as the question, without its BOS token.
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

    def mask(self, prompt: Tokens) -> Bool[Tensor, " pos"]:
        """True at the tokens that get noise."""
        if self.on is None:
            return prompt.mask(self.span)
        return torch.isin(torch.arange(len(prompt.ids)), torch.tensor(prompt.positions(self.on)))

    def deviation(self, model: Model) -> float:
        """The standard deviation for this model."""
        return self.level * (model.embedding_spread if self.relative else 1)

    def draw(self, model: Model, noised: Bool[Tensor, " pos"]) -> Float[Tensor, "draw pos d_model"]:
        """Drawn on the CPU, so that every device gets the same noise."""
        generator = torch.Generator().manual_seed(self.seed)
        noise = torch.zeros(self.draws, len(noised), model.d_model)
        for draw in noise:
            draw[noised] = self.deviation(model) * torch.randn(int(noised.sum()), model.d_model, generator=generator)
        return noise


def noise_edits(draw: Float[Tensor, "pos d_model"], device: torch.device) -> list[Edit]:
    """The edit that adds one draw, from its first noised token to its last. A draw of zeros needs none."""
    noised = draw.any(dim=1).nonzero()[:, 0].tolist()
    return [Edit.noise(send(draw[noised[0] : noised[-1] + 1].clone(), device), noised[0])] if noised else []


def corrupted(
    model: Model, prompts: Sequence[Tokens], corrupt: Any, prepend_bos: bool | None
) -> list[tuple[Tokens, list[Row]]]:
    """For each prompt, the corrupted one and its pass under each draw."""
    if isinstance(corrupt, Noise):
        return [(prompt, list(_noised(model, prompt, corrupt, index))) for index, prompt in enumerate(prompts)]
    if _is_hooks(corrupt):
        if late := [name for name, _ in corrupt if str(name).startswith(("ln_final", "unembed", "hook_unembed"))]:
            raise MechuqError(f"{late[0]} comes after every layer, so no restoration could undo a hook there.")
        checked = [(name, _refusing_randomness(name, function)) for name, function in corrupt]
        return [(prompt, [Row(prompt.ids, hooks=checked)]) for prompt in prompts]
    others = tokenised(model, corrupt, "corrupt", prepend_bos)
    if len(others) != len(prompts):
        raise MechuqError(
            f"There are {len(prompts)} clean prompts and {len(others)} corrupted ones: they must pair up."
        )
    return [(other, [Row(other.ids)]) for other in others]


def _is_hooks(corrupt: Any) -> bool:
    items = corrupt if isinstance(corrupt, list | tuple) else ()
    return bool(items) and all(isinstance(one, tuple) and callable(one[-1]) for one in items)


def _refusing_randomness(name: object, function: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
    """Every patched pass must get the same corruption, so the hook is first tried twice on one activation."""
    is_tried = False

    def on_a_copy(activation: Tensor, hook: object) -> Tensor:
        own = activation.detach().clone()
        return own if (result := function(own, hook=hook)) is None else result

    def call(activation: Tensor, hook: object) -> Tensor | None:
        nonlocal is_tried
        if not is_tried and not on_a_copy(activation, hook).allclose(on_a_copy(activation, hook), equal_nan=True):
            raise MechuqError(
                f"The hook at {name} is random, so each patched pass would be corrupted differently: draw its noise "
                "once, outside the hook, or use mechuq.Noise."
            )
        is_tried = True
        return function(activation, hook=hook)

    return call


def _noised(model: Model, prompt: Tokens, noise: Noise, index: int) -> Iterator[Row]:
    own = replace(noise, seed=seed_for(noise.seed, str(index))) if index else noise
    for draw in own.draw(model, noise.mask(prompt)):
        yield Row(prompt.ids, edits=noise_edits(draw, torch.device("cpu")))


def mean_columns(alignment: Alignment) -> list[Columns]:
    """The tokens that share a mean: a column's, or all of a lone prompt's. First tokens are huge, and stay apart."""
    alike = alignment.columns if len(alignment.columns) > 1 else [np.zeros_like(alignment.columns[0])]
    return [np.append(0, 1 + columns[1:]) for columns in alike]


@torch.no_grad()
def mean_activations(
    model: Model, passes: Sequence[tuple[Row, Columns, Columns | None]], sites: Sequence[str]
) -> dict[str, Float[Tensor, "layer column ..."]]:
    """Each pass comes with its clean prompt's columns, and those tokens' counterparts if their lengths differ."""
    sizes, means = torch.as_tensor(np.bincount(np.concatenate([own for _, own, _ in passes]))), dict[str, Tensor]()
    for some in memory.in_groups(passes, lambda one: one[0].count, tokens_held(model, sites)):
        outputs = recorded(model, [row for row, _, _ in some], sites)
        for (_, columns, counterparts), output in zip(some, outputs, strict=True):
            own = torch.as_tensor(columns)
            for site, whole in output.by_site.items():
                values = (whole if counterparts is None else whole[:, counterparts.tolist()])[:, : len(columns)]
                shares = values.float() / sizes[own].to(values.device).view(-1, *[1] * (values.ndim - 2))
                total = means.setdefault(site, shares.new_zeros(len(values), len(sizes), *values.shape[2:]))
                total.index_add_(1, own.to(values.device), shares)
    return means
