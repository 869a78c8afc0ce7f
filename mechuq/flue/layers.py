"""Which layers to mix: a block of late layers whose states are alike."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import normalize

from mechuq.errors import MechuqError

States = Float[Tensor, "token layer d_model"]
Similarity = Float[Tensor, "layer layer"]


def cosines(states: States) -> Float[Tensor, "token layer layer"]:
    unit = normalize(states.float(), dim=-1)
    return (unit @ unit.mT).cpu()


def fixed_block(similarity: Similarity, epsilon: float) -> list[int]:
    """The longest run of layers with all pairs at `1 - epsilon` or more, that ends at one of the last two.

    Earlier blocks can be longer, but their logits say nothing about the answer yet. Of equals, the later wins.
    """

    def ending_at(stop: int) -> range:
        start = stop - 1
        while start > 0 and similarity[start - 1, start:stop].min() >= 1 - epsilon:
            start -= 1
        return range(start, stop)

    count = len(similarity)
    longest = max((ending_at(stop) for stop in (count, count - 1) if stop > 0), key=len)
    return list(longest)


def last_two(count: int) -> list[int]:
    """The block for a tuned lens. Even through one, each earlier layer adds more noise than it tells."""
    return list(range(count))[-2:]


def adaptive_blocks(states: States, beta: float) -> Bool[Tensor, "token layer"]:
    """Equations 7 to 9: from the first to the last layer that is more like the others than `beta` times the average.

    A token that has no such layer gets the last one.
    """
    similarity = cosines(states)
    to_others = similarity.sum(-1) - similarity.diagonal(dim1=-2, dim2=-1)
    chosen = to_others > beta * to_others.mean(-1, keepdim=True)
    chosen[:, -1] |= ~chosen.any(-1)
    return (chosen.cumsum(-1) > 0) & (chosen.flip(-1).cumsum(-1).flip(-1) > 0)


@dataclass(frozen=True)
class LayerBlock:
    """The layers to mix, or None to choose for each token. `note` says so when the block is of no use."""

    layers: list[int] | None
    note: str = ""

    def used(self, states: States, beta: float) -> Bool[Tensor, "token layer"]:
        if self.layers is None:
            return adaptive_blocks(states, beta)
        used = torch.zeros(states.shape[:2], dtype=torch.bool)
        used[:, self.layers] = True
        return used


def choose_block(layers: Any, similarity: Similarity, epsilon: float) -> LayerBlock:
    """The block for a setting: "fixed" (or None), "adaptive", a range such as "23-30", or layer indices."""
    if not 0 <= epsilon <= 2:
        raise MechuqError(f"epsilon is a distance between cosines, from 0 to 2, not {epsilon}.")
    rule = layers if isinstance(layers, str) else "fixed" if layers is None else "own"
    if rule == "adaptive":
        return LayerBlock(None)
    if rule != "fixed":
        return LayerBlock(parse_layers(layers, len(similarity)))
    block = fixed_block(similarity, epsilon)
    if len(block) >= 2:
        return LayerBlock(block)
    note = (
        f"No two late layers have a cosine of {1 - epsilon:g} or more, so there is nothing to mix and FLUE gives "
        "the model's own entropy: raise epsilon, or name the layers."
    )
    return LayerBlock(block, note)


def parse_layers(layers: str | int | Iterable[int], count: int) -> list[int]:
    """Layer indices, from one, several, or a range such as "23-30" that includes both ends."""
    if isinstance(layers, str):
        ends = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", layers)
        found = list(range(int(ends[1]), int(ends[2] or ends[1]) + 1)) if ends else []
    else:
        found = list(layers) if isinstance(layers, Iterable) else [layers]
    if not found or not all(layer in range(count) for layer in found):
        raise MechuqError(
            f'Layers are indices from 0 to {count - 1}, as in "{count // 2}-{count - 1}", not {layers!r}.'
        )
    return sorted({int(layer) for layer in found})
