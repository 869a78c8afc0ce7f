"""The KV cache: one pool of slots for all the rows of a batch, in which rows with a common prefix share its slots."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq.model.device import device_of, send
from mechuq.model.network import Network

Slots = Int[np.ndarray, "*row pos"]
# A token's key and value lie side by side, so that one lookup fetches both.
Entries = Float[Tensor, "slot key_head key_and_value"]
MixerState = dict[str, Tensor]  # what a linear attention or convolution keeps of its past


class KVCache:
    """Each layer's pool is allocated once, when it is first written. No slot is ever used for a second token."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        self.layers: dict[int, Entries] = {}
        self.mixer_states: dict[int, dict[int, MixerState]] = defaultdict(dict)  # by layer, and a past's last slot

    def extend(self, past: "Past", count: int) -> "Past":
        """`past` with slots for `count` more tokens, which a pass must fill before another reads them."""
        self.used += count
        return Past(self, np.concatenate([past.slots, np.arange(self.used - count, self.used)]))

    def write(self, layer: int, slots: Int[Tensor, " slot"], entries: Entries) -> None:
        if layer not in self.layers:
            self.layers[layer] = entries.new_empty(self.capacity, *entries.shape[1:])
        self.layers[layer].index_copy_(0, slots, entries)


@dataclass(frozen=True, eq=False)
class Past:
    """Where the keys and values of a sequence lie. It never changes, so any number of passes can continue from it."""

    cache: KVCache | None = None
    slots: Slots = field(default_factory=lambda: np.zeros(0, dtype=np.int64))

    @property
    def length(self) -> int:
        return self.slots.shape[-1]

    def first(self, count: int) -> "Past":
        return Past(self.cache, self.slots[..., :count]) if min(count, self.length) > 0 else NO_PAST

    def rows(self, kept: list[int]) -> "Past":
        """Some rows of the past of a batch, as `Model.advance` gives it."""
        return self if self.slots.ndim == 1 else Past(self.cache, self.slots[kept])


NO_PAST = Past()


def with_room(pasts: Sequence[Past], count: int) -> tuple[KVCache, list[Past]]:
    """One cache that holds all these pasts and has `count` free slots: their own if it does, and otherwise a copy."""
    caches = _caches_of(pasts)
    if len(caches) == 1 and caches[0].used + count <= caches[0].capacity:
        return caches[0], list(pasts)
    return copied(pasts, count)


def copied(pasts: Sequence[Past], count: int) -> tuple[KVCache, list[Past]]:
    """A new cache that holds all these pasts and has `count` free slots. Gradients flow back through the copy."""
    caches = _caches_of(pasts)
    needed = {old: np.unique(np.concatenate([past.slots for past in pasts if past.cache is old])) for old in caches}
    cache, starts = KVCache(sum(map(len, needed.values())) + count), {}
    for old, slots in needed.items():
        starts[old] = cache.extend(NO_PAST, len(slots)).slots[0]
    for layer, like in caches[0].layers.items() if caches else ():
        cache.layers[layer] = pool = like.new_empty(cache.capacity, *like.shape[1:])
        for old, slots in needed.items():
            pool[starts[old] : starts[old] + len(slots)] = old.layers[layer].index_select(0, send(slots, pool.device))
    return cache, [
        past if past.cache is None else Past(cache, starts[past.cache] + needed[past.cache].searchsorted(past.slots))
        for past in pasts
    ]


def _caches_of(pasts: Sequence[Past]) -> list[KVCache]:
    return list(dict.fromkeys(past.cache for past in pasts if past.cache is not None))


def common_length(first: Tensor | np.ndarray, second: Tensor | np.ndarray) -> int:
    """How many leading tokens, or slots, two sequences share."""
    count = min(len(first), len(second))
    differs = np.flatnonzero(np.asarray(first)[:count] != np.asarray(second)[:count])
    return int(differs[0]) if len(differs) else count


def can_adopt(model: Network, theirs: Any, columns: int) -> bool:
    """Whether the cache of Hugging Face's `generate` can be taken over, so that no token is read twice.

    Not if a sliding window has dropped some of the first `columns`, or the cache is quantised or holds latents.
    """
    if not model.is_fast or hasattr(model.lens.original_model.config, "kv_lora_rank"):
        return False
    keys = [getattr(layer, "keys", None) for layer in getattr(theirs, "layers", ())]
    is_whole = all(one is not None and one.ndim == 4 and one.shape[2] >= columns for one in keys)
    return len(keys) == model.n_layers and is_whole


def adopt(model: Network, theirs: Any, columns: dict[int, Int[np.ndarray, " pos"]]) -> list[Past]:
    """A copy of some `columns` of each row of their cache."""
    counts = [len(own) for own in columns.values()]
    cache, where = KVCache(sum(counts)), np.stack([np.repeat([*columns], counts), np.concatenate([*columns.values()])])
    for layer, (held, block) in enumerate(zip(theirs.layers, model.lens.blocks, strict=True)):
        rows, positions = send(where, held.keys.device)
        entries = torch.cat([held.keys[rows, :, positions], held.values[rows, :, positions]], dim=-1)
        cache.layers[layer] = entries.to(device_of(block), model.dtype)  # theirs may be offloaded
    return [cache.extend(NO_PAST, count) for count in counts]
