"""The modules that the fast path puts into a model's blocks, to reach the taps of the pass under way."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from mechuq.engine.attention import Attention
from mechuq.engine.rows import Packed
from mechuq.engine.taps import Taps
from mechuq.model.lens import Resid


@dataclass
class Pass:
    """`calls` holds what the model would pass to each block beside its input, such as the rotary angles."""

    taps: Taps
    attention: Attention
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)
    resid_pre: Packed = field(init=False)


current: ContextVar[Pass] = ContextVar("pass")


class _Tap(nn.Module):
    def __init__(self, module: nn.Module, site: str, layer: int) -> None:
        super().__init__()
        self.module, self.site, self.layer = module, site, layer

    def tap(self, activation: Resid) -> Resid:
        return current.get().taps(self.site, self.layer, activation[0])[None]


class TapBefore(_Tap):
    def forward(self, activation: Resid) -> Resid:
        return self.module(self.tap(activation))


class TapAfter(_Tap):
    def forward(self, *arguments: Any, **options: Any) -> Any:
        output = self.module(*arguments, **options)
        return (self.tap(output[0]), *output[1:]) if isinstance(output, tuple) else self.tap(output)


class TapAttention(TapAfter):
    """The block adds this to its input itself, so a change to `resid_mid` is made here."""

    def tap(self, activation: Resid) -> Resid:
        state, added = current.get(), super().tap(activation)
        if not state.taps.touches("resid_mid", self.layer):
            return added
        return (state.taps("resid_mid", self.layer, state.resid_pre + added[0]) - state.resid_pre)[None]


class TapHeads(nn.Module):
    """After a projection whose output is `groups` runs of the sites' heads. `counts` has each site's number of them."""

    def __init__(self, module: nn.Module, layer: int, counts: dict[str, int], groups: int, d_head: int) -> None:
        super().__init__()
        self.module, self.layer, self.counts, self.groups, self.d_head = module, layer, counts, groups, d_head

    def forward(self, resid: Resid) -> Resid:
        taps, output = current.get().taps, self.module(resid)
        if not any(taps.touches(site, self.layer) for site in self.counts):
            return output
        sizes = [count // self.groups for count in self.counts.values()]
        parts = output[0].unflatten(-1, (self.groups, -1, self.d_head)).split(sizes, dim=2)
        tapped = [
            taps(site, self.layer, part.flatten(1, 2)).reshape_as(part)
            for site, part in zip(self.counts, parts, strict=True)
        ]
        return torch.cat(tapped, dim=2).view_as(output)


class OnlyWhereRead(nn.Module):
    """The last MLP, on only the tokens whose final states are wanted. No later layer reads the others."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, resid: Resid) -> Resid:
        taps = current.get().taps
        if taps.sees_every_token:
            return self.module(resid)
        read = taps.last_index(resid.device)[: np.searchsorted(taps.last_tokens, resid.shape[1])]
        return torch.zeros_like(resid).index_copy_(1, read, self.module(resid.index_select(1, read)).to(resid.dtype))
