"""Attention for rows that lie end to end, each after its own cached prefix."""

from collections.abc import Callable, Iterator, Sequence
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
from mechuq.engine.rows import Pattern, Row
from mechuq.model.architectures import Reach
from mechuq.model.device import send

Heads = Float[Tensor, "token head d_head"]
Tiled = Float[Tensor, "*tile key_head item d_head"]
Mask = Float[Tensor, "#tile 1 query key"]

# Not cuDNN, which an H100 prefers: it plans anew for every shape, and has given NaN gradients with a mask.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_BUCKETS_OF_MASKS = 4  # larger masks than fill so many buckets are made again in each layer, and not kept
_CPU_SCORES, _GPU_SCORES = 2**20, 2**26


class Scoring(NamedTuple):
    """What a layer's scores are multiplied by, which keys count, and its soft cap and sinks if it has them.

    A head's sink is a score beside those of its keys, which takes attention and adds nothing.
    """

    scale: float
    reach: Reach
    cap: float | None = None
    sinks: Float[Tensor, " head"] | None = None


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
        self._step = rows[0].step
        self._layouts: dict[tuple[torch.Size, bool], _Layout] = {}
        self._laid_out_for: tuple[int, torch.device, bool] | None = None

    def __call__(self, queries: Heads, entries: Entries, scoring: Scoring, only_last: bool) -> Heads:
        """For the leading rows, which are all that have joined the pass by this layer.

        With `only_last`, the results are meaningless but at each row's `last` positions.
        """
        if self._laid_out_for != (len(queries), queries.device, only_last):
            self._layouts, self._laid_out_for = {}, (len(queries), queries.device, only_last)
        # Fused attention has no cap and no sinks.
        is_fused = scoring.cap is None and scoring.sinks is None and entries.shape[-1] <= 2 * queries.shape[-1]
        kind = (queries.shape[1:] + entries.shape[1:], is_fused)
        if kind not in self._layouts:
            rows = zip(np.cumsum(self.counts), self.lasts if only_last else self.counts, self.slots, strict=True)
            spans = [tiles.Span(end - count, count, slots) for end, count, slots in rows if end <= len(queries)]
            self._layouts[kind] = _Layout(self._step or spans, queries, entries, is_fused)
        return self._layouts[kind].attend(queries.to(entries.dtype), entries, scoring)

    def patterns(self, queries: Heads, entries: Entries, scoring: Scoring, row: int) -> Iterator[Pattern]:
        """Those of a row's `last` positions, which fused attention never holds, a few queries at a time."""
        slots, end, last = self.slots[row], sum(self.counts[: row + 1]), self.lasts[row]
        keys = entries.index_select(0, send(slots, entries.device))[..., : queries.shape[-1]].transpose(0, 1).float()
        positions = torch.arange(len(slots), device=keys.device)
        size = max(1, (_CPU_SCORES if keys.is_cpu else _GPU_SCORES) // (queries.shape[1] * len(slots)))
        seen = len(slots) - last
        for some in queries[end - last : end].split(size):
            seen += len(some)
            hidden = scoring.reach.hides(positions[seen - len(some) : seen, None], positions[:seen])
            mask = torch.where(hidden, -torch.inf, 0.0).repeat_interleave(queries.shape[1] // len(keys), dim=0)
            grouped = some.unflatten(1, (len(keys), -1)).transpose(0, 1).flatten(1, 2)
            pattern = _softmax(_scores(grouped, keys[:, :seen], mask, scoring), scoring)
            yield pattern.unflatten(1, (len(some), -1)).transpose(1, 2).flatten(0, 1)

    def tapped(
        self, queries: Heads, entries: Entries, scoring: Scoring, row: int, tap: Callable[..., Tensor]
    ) -> tuple[Heads, Float[Tensor, "query head key"]]:
        """The results and the pattern of one row's queries, with a `tap` before the softmax and after it."""
        (count, heads, d_head), key_heads = queries.shape, entries.shape[1]
        own = entries.index_select(0, send(self.slots[row], entries.device)).transpose(0, 1)
        positions = torch.arange(own.shape[1], device=own.device)
        hidden = scoring.reach.hides(positions[-count:, None], positions)
        by_key_head = queries.transpose(0, 1).unflatten(0, (key_heads, -1))
        scores = _scores(by_key_head, own[:, None, :, :d_head], torch.where(hidden, -torch.inf, 0.0), scoring)
        scores = tap("attn_scores", packed=scores.flatten(0, 1).transpose(0, 1))
        pattern = tap("pattern", packed=_softmax(scores.transpose(0, 1), scoring).transpose(0, 1))
        mixed = pattern.transpose(0, 1).unflatten(0, (key_heads, -1)).to(own.dtype) @ own[:, None, :, d_head:]
        return mixed.reshape(heads, count, -1).transpose(0, 1), pattern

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

    def __init__(
        self, spans: Sequence[tiles.Span] | tiles.Spans, queries: Heads, entries: Entries, is_fused: bool
    ) -> None:
        (self.tokens, self.heads, _), self.device, self.is_fused = queries.shape, queries.device, is_fused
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
            mixed = [bucket.attend(flat, entries, scoring, self.is_fused) for bucket in self.buckets]
        joined = mixed[0] if len(mixed) == 1 else torch.cat(mixed)
        return joined.index_select(0, self._origins).view(self.tokens, self.heads, -1)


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
        self._masks: dict[Reach, Mask] = {}

    def attend(
        self, flat: Float[Tensor, "token*head d_head"], entries: Entries, scoring: Scoring, is_fused: bool
    ) -> Float[Tensor, "fetched d_head"]:
        d_head = flat.shape[-1]
        queries = flat.index_select(0, self.query_index).view(self.tiles, -1, self.key_heads, d_head).transpose(1, 2)
        fetched = entries.index_select(0, self.key_index).view(self.tiles, -1, *entries.shape[1:]).transpose(1, 2)
        keys, values, mask = fetched[..., :d_head], fetched[..., d_head:], self._mask(scoring.reach, flat.dtype)
        if is_fused:  # which wants values as wide as keys, so DeepSeek's narrower ones borrow columns from those
            mixed = scaled_dot_product_attention(queries, keys, fetched[..., -d_head:], mask, scale=scoring.scale)
            mixed = mixed[..., -values.shape[-1] :]
        else:
            mixed = _softmax(_scores(queries, keys, mask, scoring), scoring).to(values.dtype) @ values
        return mixed.transpose(1, 2).flatten(0, 2)

    def _mask(self, reach: Reach, dtype: torch.dtype) -> Mask:
        if reach in self._masks:
            return self._masks[reach]
        (query_position, query_owner), (key_position, key_owner) = self.queries, self.keys
        hidden = reach.hides(query_position, key_position) | ((key_owner != query_owner) & (key_owner != tiles.SHARED))
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        mask = mask[:, :, None].expand(-1, -1, self.group, -1).flatten(1, 2)[:, None]
        if self.keeps_masks:
            self._masks[reach] = mask
        return mask


def _scores(queries: Tiled, keys: Tiled, mask: Tensor, scoring: Scoring) -> Float[Tensor, "... key_head query key"]:
    """In float32, as in fused attention: with large key biases, 16 bits round scores by more than they differ."""
    queries, keys = queries.float(), keys.float()
    with torch.autocast(queries.device.type, enabled=False):
        scores = (queries * (scoring.scale if scoring.cap is None else 2 * scoring.scale / scoring.cap)) @ keys.mT
    if scoring.cap is None:
        return scores.add_(mask)
    # tanh(x) is 2 sigmoid(2x) - 1. On a CPU, a sigmoid is several times as fast.
    return torch.add(mask.float() - scoring.cap, scores.sigmoid_(), alpha=2 * scoring.cap)


def _softmax(scores: Float[Tensor, "... key_head query key"], scoring: Scoring) -> Tensor:
    """The heads that share a key head take turns among its queries."""
    if scoring.sinks is None:
        return scores.softmax(-1)
    sinks = scoring.sinks.float().view(scores.shape[-3], -1)
    column = sinks.repeat(1, scores.shape[-2] // sinks.shape[1])[..., None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], dim=-1).softmax(-1)[..., :-1]
