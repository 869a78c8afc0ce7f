"""Taking over the keys and values that Hugging Face's `generate` has cached, so that no token is read twice."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Int

from mechuq.engine.blocks import blocks_of
from mechuq.engine.cache import NO_PAST, KVCache, Past
from mechuq.model.device import device_of, send
from mechuq.model.network import Network


def can_adopt(model: Network, theirs: Any, columns: int) -> bool:
    """Not if a sliding window has dropped some of the first `columns`, or the cache is quantised or holds latents."""
    if not model.is_fast or hasattr(model.lens.original_model.config, "kv_lora_rank"):
        return False
    keys = [getattr(layer, "keys", None) for layer in getattr(theirs, "layers", ())]
    is_whole = all(one is not None and one.ndim == 4 and one.shape[2] >= columns for one in keys)
    return len(keys) == model.n_layers and is_whole


def adopt(model: Network, theirs: Any, columns: dict[int, Int[np.ndarray, " pos"]]) -> list[Past]:
    """A copy of some `columns` of each row of their cache."""
    counts = [len(own) for own in columns.values()]
    cache, where = KVCache(sum(counts)), np.stack([np.repeat([*columns], counts), np.concatenate([*columns.values()])])
    for layer, (held, block) in enumerate(zip(theirs.layers, blocks_of(model).layers, strict=True)):
        rows, positions = send(where, held.keys.device)
        entries = torch.cat([held.keys[rows, :, positions], held.values[rows, :, positions]], dim=-1)
        cache.layers[layer] = entries.to(device_of(block), model.dtype)  # theirs may be offloaded
    return [cache.extend(NO_PAST, count) for count in counts]
