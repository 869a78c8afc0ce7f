"""How much goes into one batch, or one pass, and what to do when that was too much."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from mechuq.hooks import hook_name
from mechuq.model.device import free_memory, gpus_of, is_out_of_memory, total_memory
from mechuq.model.lens import hugging_face_model
from mechuq.model.network import Network
from mechuq.model.precision import activation_dtype

T = TypeVar("T")
R = TypeVar("R")

_CPU_BUDGET = 2**32
# On a CPU, a pass is fastest if its tensors stay near the cache, as long as its matrix products have enough rows.
_CPU_WORKING_BYTES, _CPU_LEAST_TOKENS = 2**26, 1024
_GPU_MOST_TOKENS = 2**15
_CPU_MOST_ROWS, _GPU_MOST_ROWS = 256, 1024


def budget(model: Network) -> int:
    """The bytes that a batch may hold. On a CPU they do not depend on what else runs, so that batches repeat."""
    if model.device.type == "cuda":
        spread = gpus_of(getattr(hugging_face_model(model.lens), "hf_device_map", {}))
        return min(map(free_memory, spread or [model.device])) // 2
    beside_weights = total_memory() - model.n_weights * model.dtype.itemsize
    return min(_CPU_BUDGET, max(beside_weights, total_memory() // 4) // 4)  # offloaded weights take none of it


def working_bytes(model: Network) -> int:
    """About what one layer holds for a token."""
    return (8 * model.d_model + 3 * mlp_width(model)) * activation_dtype(model.dtype).itemsize


def site_bytes(model: Network, site: str = "resid_post") -> int:
    """What one site's activations take for a token, in all layers."""
    width = mlp_width(model) if ".mlp." in hook_name(site) else model.d_model
    return model.n_layers * width * activation_dtype(model.dtype).itemsize


def mlp_width(model: Network) -> int:
    return model.lens.cfg.d_mlp or 4 * model.d_model


def cache_bytes(model: Network) -> int:
    """What a token's keys and values take, in all layers."""
    cfg, config = model.lens.cfg, getattr(hugging_face_model(model.lens), "config", None)
    key_size = getattr(config, "qk_head_dim", cfg.d_head)  # latent attention has keys of a size of their own
    width = (cfg.n_key_value_heads or cfg.n_heads) * key_size
    return 2 * model.n_layers * width * activation_dtype(model.dtype).itemsize


def row_bytes(model: Network) -> int:
    """What a row takes whatever its length: its `logits_bytes`, and the states of a hybrid's linear attention."""
    config = getattr(hugging_face_model(model.lens), "config", None)
    shape = [getattr(config, f"linear_{size}", 0) for size in ("num_value_heads", "key_head_dim", "value_head_dim")]
    layers = [*(getattr(config, "layer_types", None) or ())].count("linear_attention")
    return logits_bytes(model) + layers * math.prod(shape) * torch.float32.itemsize


def logits_bytes(model: Network) -> int:
    """What choosing one row's next token takes: its logits, and a few tensors of their size."""
    return 4 * model.lens.cfg.d_vocab * torch.float32.itemsize


def most_rows(model: Network) -> int:
    """Beyond so many rows, a step gets no faster for each."""
    return _CPU_MOST_ROWS if model.device.type == "cpu" else _GPU_MOST_ROWS


def answers_at_once(model: Network, tokens: int) -> int:
    """How many answers of so many tokens can be generated beside a batch of prompts."""
    return min(
        most_rows(model), budget(model) // 2 // (min(tokens, model.window) * cache_bytes(model) + row_bytes(model))
    )


def tokens_per_pass(model: Network, is_fast: bool, longest: int, memory: int | None = None) -> int:
    """For rows of up to `longest` tokens with their pasts."""
    per_token = working_bytes(model)
    if not is_fast:  # eager attention holds scores, masked scores and the pattern
        per_token += 3 * model.lens.cfg.n_heads * longest * activation_dtype(model.dtype).itemsize
    most = (budget(model) // 4 if memory is None else memory) // per_token
    if model.device.type != "cpu":
        return min(most, _GPU_MOST_TOKENS)
    return min(most, max(_CPU_LEAST_TOKENS, _CPU_WORKING_BYTES // per_token)) if is_fast else most


def in_groups(items: Iterable[T], size: Callable[[T], float], limit: float) -> Iterator[list[T]]:
    """Neighbours whose sizes add up to at most `limit`. An item that is larger is a group by itself."""
    group: list[T] = []
    total = 0.0
    for item in items:
        own = size(item)
        if group and total + own > limit:
            yield group
            group, total = [], 0.0
        group.append(item)
        total += own
    if group:
        yield group


def halving(work: Callable[[Sequence[T]], Iterable[R]], items: Sequence[T]) -> Iterator[R]:
    """The results of `work` on all items, on half as many at a time whenever memory runs out."""
    size, done = len(items), 0
    while done < len(items):
        some = items[done : done + size]
        try:
            results = list(work(some))
        except (RuntimeError, MemoryError) as error:
            if len(some) == 1 or not is_out_of_memory(error):
                raise
            size = (len(some) + 1) // 2
            continue
        yield from results
        done += len(some)
