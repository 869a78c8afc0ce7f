"""The edits of a pass's rows. Those of one kind are applied together, so that more rows take no more operations."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mechuq.engine.rows import Packed, Row
from mechuq.hooks import Edit
from mechuq.hooks.edits import Indices
from mechuq.model.devices import send

Place = tuple[str, int]  # a site and a layer


class _Piece(NamedTuple):
    """What one edit does to one row in one layer."""

    edit: Edit
    tokens: Indices
    value: Tensor | float
    strength: Tensor | float


class BatchEdits:
    """For rows whose packed tokens begin at `starts`.

    Attributes:
        pieces: By place, and then by their turn among their row's edits there, and their kind.
    """

    def __init__(self, rows: Sequence[Row], starts: Sequence[int], edits: Sequence[Sequence[Edit]]) -> None:
        self.pieces: dict[Place, dict[tuple[int, Hashable], list[_Piece]]] = defaultdict(lambda: defaultdict(list))
        for row, start, own in zip(rows, starts, edits, strict=False):
            self._add(row, start, own)

    def apply(self, place: Place, packed: Packed) -> Packed:
        for key in sorted(self.pieces.get(place, ()), key=itemgetter(0)):
            packed = _apply(self.pieces[place][key], packed)
        return packed

    def _add(self, row: Row, start: int, edits: Sequence[Edit]) -> None:
        earlier: Counter[Place] = Counter()
        for edit in edits:
            tokens, places = edit.reach(row.past.length, row.count)
            if not len(tokens):
                continue
            values, strengths = edit.by_layer(edit.value), edit.by_layer(edit.strength)
            for layer in (layer for layer in edit.layers if layer >= row.first_layer):
                piece = _Piece(edit, start + tokens, edit.at(values[layer], places), edit.at(strengths[layer], places))
                kind = (edit.operation, edit.heads, edit.neurons, _form(edit, piece.value), _form(edit, piece.strength))
                self.pieces[edit.site, layer][earlier[edit.site, layer], kind].append(piece)
                earlier[edit.site, layer] += 1


def _form(edit: Edit, given: Tensor | float) -> Hashable:
    """Values of one form can be joined along their positions."""
    return (given.shape[-edit.unit_axes :], given.dtype, given.device) if isinstance(given, Tensor) else given


def _apply(pieces: Sequence[_Piece], packed: Packed) -> Packed:
    edit, tokens = pieces[0].edit, np.concatenate([piece.tokens for piece in pieces])
    value = _joined(pieces, [piece.value for piece in pieces])
    strength = _joined(pieces, [piece.strength for piece in pieces])
    if np.array_equal(tokens, np.arange(len(packed))):
        return edit.apply(packed, value, strength)
    index = send(tokens, packed.device)
    return packed.index_copy(0, index, edit.apply(packed.index_select(0, index), value, strength))


def _joined(pieces: Sequence[_Piece], given: Sequence[Tensor | float]) -> Tensor | float:
    first, unit_axes = given[0], pieces[0].edit.unit_axes
    if len(given) == 1 or not isinstance(first, Tensor):
        return first
    unit = (1,) * (unit_axes - first.ndim) + tuple(first.shape[-unit_axes:])
    shapes = [(len(piece.tokens), *unit) for piece in pieces]
    tensors = [torch.as_tensor(one) for one in given]
    return torch.cat([x if x.shape == shape else x.expand(shape) for x, shape in zip(tensors, shapes, strict=True)])
