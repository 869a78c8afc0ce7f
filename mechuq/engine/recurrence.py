"""A hybrid's linear attention or convolution on the fast path, for rows that lie end to end.

Such a mixer sums up its past in a state, which cannot be cut back to a prefix as keys and values can. So the cache's
slots hold the mixer's inputs, from which the state after any prefix is worked out when it is needed. Only the state
at the end of each kept sequence is stored, so that a step of generation reads one token.
"""

import inspect
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import pad

from mechuq.engine.cache import KVCache, MixerState, Past
from mechuq.engine.rows import Packed, Row
from mechuq.model.device import send

Batch = Float[Tensor, "row pos d_model"]


def mix(mixer: nn.Module, layer: int, inputs: Packed, rows: Sequence[Row], cache: KVCache) -> Packed:
    """For the leading rows, whose tokens `inputs` holds. Those of one length go through the mixer together."""
    starts = np.cumsum([0, *(row.count for row in rows)])
    rows = rows[: int(starts.searchsorted(len(inputs)))]
    if kept := [row.after.slots[row.past.length :] for row in rows if row.after]:
        cache.write(layer, send(np.concatenate(kept), inputs.device), inputs[:, None])
    before, stored = _states_after(mixer, layer, [row.past for row in rows], cache), cache.mixer_states[layer]
    outputs: dict[int, Packed] = {}
    for alike in _groups((row.count, row.past.length > 0) for row in rows):
        batch = torch.stack([inputs[starts[index] : starts[index + 1]] for index in alike])
        mixed, state = _run(mixer, batch, [before[_end(rows[i].past)] for i in alike if rows[i].past.length])
        outputs |= zip(alike, mixed, strict=True)
        for place, row in enumerate(rows[index] for index in alike):
            if row.after and not mixed.requires_grad:
                stored.pop(_end(row.past), None)
                stored[_end(row.after)] = {name: part[place].clone() for name, part in state.items()}
    return torch.cat([outputs[index] for index in range(len(rows))])


def _states_after(mixer: nn.Module, layer: int, pasts: Sequence[Past], cache: KVCache) -> dict[int, MixerState]:
    """By each past's last slot."""
    wanted, stored = {_end(past): past for past in pasts if past.length}, cache.mixer_states[layer]
    found = {end: stored[end] for end in wanted if end in stored}
    missing = [past for end, past in wanted.items() if end not in stored]
    for alike in _groups(past.length for past in missing):
        pool = cache.layers[layer]
        _, state = _run(mixer, pool[send(np.stack([missing[index].slots for index in alike]), pool.device), 0], [])
        for place, index in enumerate(alike):
            found[_end(missing[index])] = {name: part[place] for name, part in state.items()}
    return found


def _run(mixer: nn.Module, batch: Batch, before: Sequence[MixerState]) -> tuple[Batch, MixerState]:
    holder = _Holder({name: torch.stack([own[name] for own in before]) for name in (before[0] if before else ())})
    [argument] = inspect.signature(mixer.forward).parameters.keys() & {"cache", "cache_params", "past_key_values"}
    return mixer(batch, **{argument: holder}), holder.state


def _end(past: Past) -> int:
    return int(past.slots[-1]) if past.length else -1


def _groups(keys: Iterable[Hashable]) -> Iterable[list[int]]:
    """The places of equal keys."""
    groups = defaultdict(list)
    for place, key in enumerate(keys):
        groups[key].append(place)
    return groups.values()


class _Holder:
    """What a mixer takes for Hugging Face's cache. That one writes in place, which would break gradients."""

    def __init__(self, state: MixerState) -> None:
        self.state = state

    def get_conv_state(self, *place: Any, **options: Any) -> None:
        """None makes the mixer call `update_conv_state`, also for one token."""

    def update_conv_state(self, new: Float[Tensor, "row channel pos"], layer: int, conv_kernel_size: int) -> Tensor:
        whole = (
            torch.cat([self.state["conv"], new], dim=-1) if "conv" in self.state else pad(new, (conv_kernel_size, 0))
        )
        self.state["conv"] = whole[..., -conv_kernel_size:].clone()
        return whole

    def get_recurrent_state(self, *place: Any, **options: Any) -> Tensor | None:
        return self.state.get("recurrent")

    def update_recurrent_state(self, new: Tensor, layer: int) -> None:
        self.state["recurrent"] = new
