"""Keys and values of tokens already read. A `Past` never changes, so any number of passes can continue from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

Heads = Float[Tensor, "batch head pos d_head"]
KeysValues = tuple[Heads, Heads]


@dataclass(frozen=True)
class Past:
    """By layer: the positions that all rows share, stored once, and then those that each row has of its own.

    Attributes:
        padding: Which positions hold no token, in a past that `stack` made. Only the fused pass reads it.
    """

    length: int = 0
    shared: dict[int, KeysValues] = field(default_factory=dict)
    own: dict[int, KeysValues] = field(default_factory=dict)
    padding: Bool[Tensor, "batch pos"] | None = None

    @classmethod
    def stack(cls, pasts: Sequence["Past"], common: int) -> "Past":
        """Single sequences as the rows of one past. They share their first `common` tokens, which padding follows."""
        length = max(past.length for past in pasts)

        def own(layer: int, side: int) -> Heads:
            return torch.cat([pad(p.shared[layer][side][:, :, common:], (0, 0, length - p.length, 0)) for p in pasts])

        gaps, offsets = torch.tensor([[length - past.length] for past in pasts]), torch.arange(length) - common
        rows = {layer: (own(layer, 0), own(layer, 1)) for layer in pasts[0].shared}
        return cls(length, pasts[0].first(common).shared, rows, (offsets >= 0) & (offsets < gaps))

    def real(self, new: int, device: torch.device) -> Bool[Tensor, "#batch pos"]:
        """Which positions hold a token, in this past and the `new` ones after it."""
        if self.padding is None:
            return torch.ones(1, self.length + new, dtype=torch.bool, device=device)
        return pad(~self.padding, (0, self.length + new - self.padding.shape[1]), value=True).to(device)

    def first(self, count: int) -> "Past":
        """The past of the first tokens of a single sequence."""
        if min(count, self.length) <= 0:
            return Past()
        shared = {layer: (k[:, :, :count], v[:, :, :count]) for layer, (k, v) in self.shared.items()}
        return Past(min(count, self.length), shared)

    def rows(self, kept: list[int]) -> "Past":
        own = {layer: (k[kept], v[kept]) for layer, (k, v) in self.own.items()}
        return Past(self.length, self.shared, own, None if self.padding is None else self.padding[kept])


def join(*parts: KeysValues | None) -> KeysValues:
    """Keys and values end to end, with a shared part repeated for every row."""
    present = [part for part in parts if part is not None]
    if len(present) == 1:
        return present[0]
    rows = len(present[-1][0])
    keys, values = (torch.cat([t.expand(rows, -1, -1, -1) for t in side], dim=2) for side in zip(*present, strict=True))
    return keys, values


class Continuation:
    """One pass after a `Past`. With `keep`, it gathers the longer past that the pass leaves."""

    def __init__(self, past: Past, keep: bool) -> None:
        self.past, self.keep = past, keep
        self._shared, self._own = dict(past.shared), dict(past.own)

    def split(self, layer: int, new: KeysValues) -> tuple[KeysValues | None, KeysValues]:
        """All that a layer attends to, as the part that the rows share and the part that they do not."""
        shared, own = self.past.shared.get(layer), self.past.own.get(layer)
        if len(new[0]) == 1 and own is None:
            whole = join(shared, new)
            if self.keep:
                self._shared[layer] = whole
            return None, whole
        own = join(own, new)
        if self.keep:
            self._own[layer] = own
        return shared, own

    def whole(self, layer: int, new: KeysValues) -> KeysValues:
        return join(*self.split(layer, new))

    def result(self, length: int) -> Past:
        return Past(length, self._shared, self._own, self.past.padding)
