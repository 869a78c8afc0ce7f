"""Attention for rows that lie end to end, each after its own cached prefix."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from mechuq.engine import tiles
from mechuq.engine.cache import Entries, KVCache
from mechuq.engine.projection import MKL_IS_SLOW
from mechuq.engine.rows import Pattern, Row
from mechuq.model.device import send

Heads = Float[Tensor, "token head d_head"]
Tiled = Float[Tensor, "tile key_head item d_head"]
Mask = Float[Tensor, "#tile 1 query key"]

# Not cuDNN, which an H100 prefers: it plans anew for every shape, and has given NaN gradients with a mask.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_BUCKETS_OF_MASKS = 4  # larger masks than fill so many buckets are made again in each layer, and not kept
_CPU_SCORES, _GPU_SCORES = 2**20, 2**26


class Scoring(NamedTuple):
    """What a layer's scores are multiplied by, and its sliding window and soft cap if it has them."""

    scale: float
    window: int | None
    cap: float | None


class Attention:
    """For one pass. The rows' pasts lie in `cache`, and either all rows keep their keys and values or none does."""

    def __init__(self, rows: Sequence[Row], cache: KVCache) -> None:
        self.cache, self.keeps = cache, rows[0].after is not None
        self.counts, self.lasts = [row.count for row in rows], [row.last for row in rows]
        if self.keeps:
            self.slots = [row.after.slots for row in rows if row.after]
            self._touched = np.concatenate(
                [slots[row.past.length :] for row, slots in zip(rows, self.slots, strict=True)]
            )
        else:  # the rows attend to the cached tokens that they need, followed by their own
            self._touched = np.unique(np.concatenate([row.past.slots for row in rows]))
            starts = len(self._touched) + np.cumsum([0, *self.counts])
            self.slots = [
                np.concatenate([self._touched.searchsorted(row.past.slots), np.arange(start, start + row.count)])
                for row, start in zip(rows, starts, strict=False)
            ]
        self._touched_on: dict[torch.device, Tensor] = {}
        self._layout: _Layout | None = None
        self._laid_out_for: tuple[int, torch.device, bool] | None = None

    def __call__(self, queries: Heads, entries: Entries, scoring: Scoring, only_last: bool) -> Heads:
        """For the leading rows, which are all that have joined the pass by this layer.

        With `only_last`, the results are meaningless but at each row's `last` positions.
        """
        if self._layout is None or self._laid_out_for != (len(queries), queries.device, only_last):
            rows = zip(np.cumsum(self.counts), self.lasts if only_last else self.counts, self.slots, strict=True)
            spans = [tiles.Span(end - count, count, slots) for end, count, slots in rows if end <= len(queries)]
            self._layout = _Layout(spans, queries, entries, _is_fused(scoring, entries))
            self._laid_out_for = (len(queries), queries.device, only_last)
        return self._layout.attend(queries.to(entries.dtype), entries, scoring)

    def patterns(self, queries: Heads, entries: Entries, scoring: Scoring, row: int) -> Iterator[Pattern]:
        """Those of a row's `last` positions, which fused attention never holds, a few queries at a time."""
        slots, end, last = self.slots[row], sum(self.counts[: row + 1]), self.lasts[row]
        keys = entries.index_select(0, send(slots, entries.device))[..., : queries.shape[-1]].permute(1, 2, 0)
        positions = torch.arange(len(slots), device=keys.device)
        size = max(1, (_CPU_SCORES if keys.is_cpu else _GPU_SCORES) // (queries.shape[1] * len(slots)))
        seen = len(slots) - last
        for some in queries[end - last : end].split(size):
            seen += len(some)
            grouped = (some * scoring.scale).to(keys.dtype).transpose(0, 1).reshape(len(keys), -1, keys.shape[1])
            scores = (grouped @ keys[..., :seen]).float().view(-1, len(some), seen)
            scores = scores if scoring.cap is None else scoring.cap * torch.tanh(scores / scoring.cap)
            back = positions[seen - len(some) : seen, None] - positions[:seen]
            hidden = (back < 0) | (back >= (scoring.window or seen))
            yield scores.add_(torch.where(hidden, -torch.inf, 0.0)).softmax(-1)

    def entries(self, layer: int, keys: Heads, values: Heads) -> Entries:
        """All that the rows attend to in this layer: their own keys and values, and those of their pasts."""
        new = torch.cat([keys, values.to(keys.dtype)], dim=-1)
        if not len(self._touched):
            return new
        if new.device not in self._touched_on:
            self._touched_on[new.device] = send(self._touched, new.device)
        touched = self._touched_on[new.device]
        if not self.keeps:
            return torch.cat([self.cache.layers[layer].index_select(0, touched), new])
        self.cache.write(layer, touched, new)
        return self.cache.layers[layer]


class _Layout:
    """The buckets of some rows on one device.

    Query heads that share a key head count as further queries of it. With `enable_gqa` and a mask, CUDA would fall
    back to storing the whole pattern.
    """

    def __init__(self, spans: Sequence[tiles.Span], queries: Heads, entries: Entries, is_fused: bool) -> None:
        (self.tokens, self.heads, _), self.device = queries.shape, queries.device
        key_heads, limits = entries.shape[1], tiles.CPU_LIMITS if queries.is_cpu else tiles.GPU_LIMITS
        mask_bytes = self.heads // key_heads * torch.float32.itemsize
        pair_bytes = mask_bytes if is_fused else mask_bytes * key_heads  # which then holds every head's scores
        arranged = tiles.arrange(spans, limits, pair_bytes, entries[0].numel() * entries.element_size())
        pairs = sum(bucket.queries.source.size * bucket.keys.source.shape[1] for bucket in arranged)
        keeps_masks = pairs * mask_bytes <= _BUCKETS_OF_MASKS * limits.size
        self.buckets = [_Bucket(bucket, self.heads, key_heads, self.device, keeps_masks) for bucket in arranged]

    @cached_property
    def _origins(self) -> Tensor:
        """For each token and head, where its result lies among those of the buckets."""
        fetched = np.concatenate([bucket.fetched for bucket in self.buckets])
        origins = np.zeros(self.tokens * self.heads, dtype=np.int64)
        origins[fetched] = np.arange(len(fetched))
        return send(origins, self.device)

    def attend(self, queries: Heads, entries: Entries, scoring: Scoring) -> Heads:
        flat = queries.flatten(0, 1)
        with sdpa_kernel(BACKENDS):
            mixed = [bucket.attend(flat, entries, scoring) for bucket in self.buckets]
        joined = mixed[0] if len(mixed) == 1 else torch.cat(mixed)
        return joined.index_select(0, self._origins).view_as(queries)


class _Bucket:
    def __init__(
        self, bucket: tiles.Bucket, heads: int, key_heads: int, device: torch.device, keeps_masks: bool
    ) -> None:
        group = heads // key_heads
        self.tiles, self.key_heads, self.group = len(bucket.keys.source), key_heads, group
        self.keeps_masks = keeps_masks
        head_of = np.arange(heads).reshape(key_heads, group).T
        self.fetched = (bucket.queries.source[..., None, None] * heads + head_of).ravel()
        self.query_index, self.key_index = send(self.fetched, device), send(bucket.keys.source.ravel(), device)
        places = [np.array(axis[1:], dtype=np.int32) for axis in bucket]
        if all((axis == axis[:, :1]).all() for axis in places):  # as for the branches of one trace: one mask serves all
            places = [axis[:, :1].copy() for axis in places]
        self.queries, self.keys = send(places[0], device)[..., None], send(places[1], device)[:, :, None]
        self._masks: dict[int | None, Mask] = {}

    def attend(
        self, flat: Float[Tensor, "token*head d_head"], entries: Entries, scoring: Scoring
    ) -> Float[Tensor, "fetched d_head"]:
        d_head = flat.shape[-1]
        queries = flat.index_select(0, self.query_index).view(self.tiles, -1, self.key_heads, d_head).transpose(1, 2)
        fetched = entries.index_select(0, self.key_index).view(self.tiles, -1, *entries.shape[1:]).transpose(1, 2)
        (keys, values), mask = fetched.split(d_head, dim=-1), self._mask(scoring.window, flat.dtype)
        if _is_fused(scoring, entries):
            mixed = scaled_dot_product_attention(queries, keys, values, mask, scale=scoring.scale)
        elif scoring.cap is None:
            mixed = ((queries * scoring.scale) @ keys.mT).add_(mask).softmax(-1) @ values
        else:
            mixed = _capped_attention(queries, keys, values, mask, scoring.scale, scoring.cap)
        return mixed.transpose(1, 2).reshape(-1, d_head)

    def _mask(self, window: int | None, dtype: torch.dtype) -> Mask:
        if window in self._masks:
            return self._masks[window]
        (query_position, query_owner), (key_position, key_owner) = self.queries, self.keys
        hidden = (key_position > query_position) | ((key_owner != query_owner) & (key_owner != tiles.SHARED))
        if window is not None:
            hidden |= key_position <= query_position - window
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        mask = mask[:, :, None].expand(-1, -1, self.group, -1).flatten(1, 2)[:, None]
        if self.keeps_masks:
            self._masks[window] = mask
        return mask


def _is_fused(scoring: Scoring, entries: Entries) -> bool:
    """On a CPU, fused attention multiplies with MKL. Where that is slow, plain products in bfloat16 are faster."""
    return scoring.cap is None and not (MKL_IS_SLOW and entries.is_cpu and entries.dtype == torch.bfloat16)


def _capped_attention(queries: Tiled, keys: Tiled, values: Tiled, mask: Mask, scale: float, cap: float) -> Tiled:
    """With Gemma-2's soft cap on the scores, which fused attention lacks.

    tanh(x) is 2 sigmoid(2x) - 1, and softmax ignores the constant. On a CPU, a sigmoid is several times as fast.
    """
    squashed = ((queries * (2 * scale / cap)) @ keys.mT).float().sigmoid_()
    return torch.add(mask, squashed, alpha=2 * cap).softmax(-1).to(values.dtype) @ values
