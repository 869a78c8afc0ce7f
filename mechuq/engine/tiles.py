"""Arranging the attention of rows of unequal length as a few dense products.

1. Cut long rows into spans of queries, each of which skips the keys after its last query.
2. Put neighbours that share a prefix into one tile, which then fetches the keys of that prefix once.
3. Put tiles of like size into one bucket, padded to the largest. A bucket is one call of fused attention.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from mechuq.engine.cache import Slots, common_length

SHARED = -1  # the owner of a key that all of a tile's queries may see
_UNSEEN = 2**30  # the position of padding among the keys
_FETCH = 32  # fetching a key takes about as long as so many queries take to attend to it
_ALIGNMENT = 16  # of the masks of CUDA's fused attention
_MOST_PADDING = 1.25


class Limits(NamedTuple):
    """The queries of a span; the padding, in query-key pairs, that is worth saving a call; a bucket's bytes."""

    queries: int
    slack: int
    size: int


CPU_LIMITS, GPU_LIMITS = Limits(256, 2**16, 2**24), Limits(1024, 2**21, 2**29)


class Span(NamedTuple):
    """`size` queries from the packed token `start` on, which are the last of the tokens in `slots`."""

    start: int
    size: int
    slots: Slots


class Axis(NamedTuple):
    """Queries or keys: where each lies, its position in its sequence, and the span that owns it."""

    source: Int[np.ndarray, "*tile item"]
    position: Int[np.ndarray, "*tile item"]
    owner: Int[np.ndarray, "*tile item"]


@dataclass
class _Tile:
    spans: list[Span]
    shared: int
    queries: int
    total: int

    @classmethod
    def of(cls, span: Span) -> "_Tile":
        return cls([span], len(span.slots), span.size, len(span.slots))

    @property
    def keys(self) -> int:
        return self.total - (len(self.spans) - 1) * self.shared

    def take(self, span: Span) -> bool:
        """Add the span, if fetching the prefix once saves more than looking at each other's keys costs."""
        shared = min(self.shared, common_length(self.spans[0].slots, span.slots))
        queries, total = self.queries + span.size, self.total + len(span.slots)
        if queries * (total - (len(self.spans) + 1) * shared) > _FETCH * shared:
            return False
        self.spans.append(span)
        self.shared, self.queries, self.total = shared, queries, total
        return True

    def axes(self) -> tuple[Axis, Axis]:
        queries = []
        keys = [(self.spans[0].slots[: self.shared], np.arange(self.shared), np.full(self.shared, SHARED))]
        for owner, (start, count, slots) in enumerate(self.spans):
            end = len(slots)
            queries.append((np.arange(start, start + count), np.arange(end - count, end), np.full(count, owner)))
            keys.append((slots[self.shared :], np.arange(self.shared, end), np.full(end - self.shared, owner)))
        return Axis(*np.concatenate(queries, axis=1)), Axis(*np.concatenate(keys, axis=1))


class Bucket(NamedTuple):
    """Tiles of one padded size. A padding query repeats its tile's last."""

    queries: Axis
    keys: Axis


def arrange(rows: Sequence[Span], limits: Limits, pair_bytes: int, key_bytes: int) -> list[Bucket]:
    """The buckets for the queries of these rows."""
    tiles: list[_Tile] = []
    for span in _spans(rows, limits.queries):
        if not (tiles and tiles[-1].take(span)):
            tiles.append(_Tile.of(span))

    groups: list[list[_Tile]] = []
    queries = keys = work = 0
    for tile in sorted(tiles, key=lambda tile: _work(tile.queries, tile.keys)):
        queries, keys = max(queries, tile.queries), max(keys, tile.keys)
        work += _work(tile.queries, tile.keys)
        count = len(groups[-1]) + 1 if groups else 0
        is_tight = count * _work(queries, keys) <= _MOST_PADDING * work + limits.slack
        if groups and is_tight and count * keys * max(queries * pair_bytes, key_bytes) <= limits.size:
            groups[-1].append(tile)
        else:
            groups.append([tile])
            queries, keys, work = tile.queries, tile.keys, _work(tile.queries, tile.keys)
    return [_padded(group) for group in groups]


def _spans(rows: Sequence[Span], most: int) -> Iterator[Span]:
    for start, count, slots in rows:
        for done in range(0, count, most):
            size = min(most, count - done)
            yield Span(start + done, size, slots[: len(slots) - count + done + size])


def _work(queries: int, keys: int) -> int:
    return keys * (queries + _FETCH)


def _padded(tiles: Sequence[_Tile]) -> Bucket:
    width = math.ceil(max(tile.keys for tile in tiles) / _ALIGNMENT) * _ALIGNMENT
    queries = np.empty((3, len(tiles), max(tile.queries for tile in tiles)), dtype=np.int64)
    keys = np.empty((3, len(tiles), width), dtype=np.int64)
    for index, tile in enumerate(tiles):
        for padded, axis in zip((queries, keys), map(np.array, tile.axes()), strict=True):
            padded[:, index, : axis.shape[1]], padded[:, index, axis.shape[1] :] = axis, axis[:, -1:]
        keys[1, index, tile.keys :] = _UNSEEN
    return Bucket(Axis(*queries), Axis(*keys))
