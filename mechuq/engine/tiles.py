"""Arranging the attention of rows of unequal length as a few dense products.

1. Cut long rows into spans of queries, each of which skips the keys after its last query.
2. Put neighbours that share a prefix into one tile, which then fetches the keys of that prefix once.
3. Put tiles of like size into one bucket, padded to the largest. A bucket is one call of fused attention.

A step of generation does this for hundreds of rows while a GPU waits, so all but step 2 work on whole arrays.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from mechuq.engine.cache import Slots, common_length

BySpan = Int[np.ndarray, " span"]
ByTile = Int[np.ndarray, " tile"]

SHARED = -1  # the owner of a key that all of a tile's queries may see
_UNSEEN = 2**30  # the least position of padding among the keys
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


class Spans(NamedTuple):
    """Many spans, as arrays.

    Attributes:
        length: The tokens of each sequence, up to its last query.
        common: How many leading slots each shares with the one before.
        offset: Where each one's slots begin in `slots`, in rising order.
    """

    start: BySpan
    size: BySpan
    length: BySpan
    common: BySpan
    offset: BySpan
    slots: Slots

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Spans":
        start, size, length = np.array([(span.start, span.size, len(span.slots)) for span in spans]).T
        slots = [span.slots for span in spans]
        return cls(start, size, length, common_lengths(slots), _starts(length), np.concatenate(slots))


class Axis(NamedTuple):
    """Queries or keys: where each lies, its position in its sequence, and the span that owns it."""

    source: Int[np.ndarray, "*tile item"]
    position: Int[np.ndarray, "*tile item"]
    owner: Int[np.ndarray, "*tile item"]


class Bucket(NamedTuple):
    """Tiles of one padded size. Padding repeats its tile's last query or key."""

    queries: Axis
    keys: Axis


class _Tiles(NamedTuple):
    """Each has so many `spans` from the `first` on, with `shared` leading keys."""

    first: ByTile
    spans: ByTile
    shared: ByTile
    queries: ByTile
    keys: ByTile


def arrange(rows: Sequence[Span] | Spans, limits: Limits, pair_bytes: int, key_bytes: int) -> list[Bucket]:
    """The buckets for the queries of these rows. `Spans` are taken as already cut."""
    spans = rows if isinstance(rows, Spans) else Spans.of([*_cut(rows, limits.queries)])
    tiles = _tiles(spans)
    order = np.argsort(_work(tiles.queries, tiles.keys), kind="stable")
    buckets = []
    while len(order):
        count = _bucket_size(tiles.queries[order], tiles.keys[order], limits, pair_bytes, key_bytes)
        buckets.append(_padded(spans, _Tiles(*(column[order[:count]] for column in tiles))))
        order = order[count:]
    return buckets


def common_lengths(sequences: Sequence[Slots]) -> BySpan:
    """How many leading slots each shares with the one before."""
    return np.array([0, *(common_length(*pair) for pair in pairwise(sequences))])


def _cut(rows: Sequence[Span], most: int) -> Iterator[Span]:
    for start, count, slots in rows:
        for done in range(0, count, most):
            size = min(most, count - done)
            yield Span(start + done, size, slots[: len(slots) - count + done + size])


def _tiles(spans: Spans) -> _Tiles:
    """A span joins the tile before, if fetching the prefix once saves more than looking at each other's keys costs."""
    firsts, prefixes = [], []
    count = shared = queries = total = 0
    columns = zip(spans.size.tolist(), spans.length.tolist(), spans.common.tolist(), strict=True)
    for index, (size, length, common) in enumerate(columns):
        shared = common if common < shared else shared
        count, queries, total = count + 1, queries + size, total + length
        if queries * (total - count * shared) > _FETCH * shared:
            count, shared, queries, total = 1, length, size, length
            firsts.append(index)
            prefixes.append(shared)
        else:
            prefixes[-1] = shared
    first, prefix = np.array(firsts), np.array(prefixes)
    counts = np.add.reduceat(np.ones_like(spans.size), first)
    keys = np.add.reduceat(spans.length, first) - (counts - 1) * prefix
    return _Tiles(first, counts, prefix, np.add.reduceat(spans.size, first), keys)


def _work(queries: ByTile, keys: ByTile) -> ByTile:
    return keys * (queries + _FETCH)


def _bucket_size(queries: ByTile, keys: ByTile, limits: Limits, pair_bytes: int, key_bytes: int) -> int:
    """How many of the leading tiles go into one bucket."""
    count, tallest, widest = np.arange(1, len(keys) + 1), np.maximum.accumulate(queries), np.maximum.accumulate(keys)
    is_tight = count * _work(tallest, widest) <= _MOST_PADDING * _work(queries, keys).cumsum() + limits.slack
    is_small = count * widest * np.maximum(tallest * pair_bytes, key_bytes) <= limits.size
    return max(1, int(np.logical_and.accumulate(is_tight & is_small).sum()))


def _padded(spans: Spans, tiles: _Tiles) -> Bucket:
    owner = _ranges(0, tiles.spans)
    members = tiles.first.repeat(tiles.spans) + owner
    size, length = spans.size[members], spans.length[members]
    queries = Axis(_ranges(spans.start[members], size), _ranges(length - size, size), owner.repeat(size))
    places = _starts(tiles.queries)[:, None] + np.minimum(np.arange(tiles.queries.max()), tiles.queries[:, None] - 1)
    return Bucket(Axis(*(column[places] for column in queries)), _keys(spans, tiles, members, owner))


def _keys(spans: Spans, tiles: _Tiles, members: BySpan, owner: BySpan) -> Axis:
    """A tile's keys are runs of positions: the shared prefix, the rest of each span, and padding."""
    width = math.ceil(tiles.keys.max() / _ALIGNMENT) * _ALIGNMENT
    prefixes, shared = _starts(tiles.spans + 2), tiles.shared.repeat(tiles.spans)
    rests, paddings = prefixes.repeat(tiles.spans) + 1 + owner, prefixes + 1 + tiles.spans
    first, count, offset, owners = np.zeros((4, paddings[-1] + 1), dtype=np.int32)
    count[prefixes], offset[prefixes], owners[prefixes] = tiles.shared, spans.offset[tiles.first], SHARED
    first[rests], count[rests] = shared, spans.length[members] - shared
    offset[rests], owners[rests] = spans.offset[members], owner
    first[paddings], count[paddings] = _UNSEEN, width - tiles.keys

    position = _ranges(first, count).reshape(-1, width)
    last_keys = (spans.offset + spans.length - 1)[tiles.first + tiles.spans - 1].astype(np.int32)
    places = np.minimum(position + offset.repeat(count).reshape(-1, width), last_keys[:, None])
    return Axis(spans.slots.take(places), position, owners.repeat(count).reshape(-1, width))


def _starts(counts: BySpan) -> BySpan:
    return counts.cumsum(dtype=counts.dtype) - counts


def _ranges(firsts: BySpan | int, counts: BySpan) -> Int[np.ndarray, " item"]:
    """`counts` rising numbers from each of `firsts`, end to end."""
    shifts = (firsts - _starts(counts)).repeat(counts)
    return shifts + np.arange(len(shifts), dtype=shifts.dtype)
