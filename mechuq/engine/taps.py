"""What happens at the sites of one pass: the rows' edits and hooks are applied, and activations are recorded."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from operator import itemgetter
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mechuq.engine.rows import NOTHING, Output, Packed, Pattern, Place, Record, Row
from mechuq.hooks import Edit, hook_name
from mechuq.hooks.edits import Indices
from mechuq.hooks.sites import PATTERNS, parse_site, positions_first
from mechuq.model.device import send


class Reached(BaseException):
    """Ends a pass at `Record.until`, with the activation there. No handler inside a model takes it for a failure."""


class Taps:
    def __init__(self, rows: Sequence[Row], record: Record, standing: Sequence[Edit]) -> None:
        self.rows, self.record, self._edits = rows, record, standing
        self.starts = np.cumsum([0, *(row.count for row in rows)]).tolist()
        ends = zip(rows, self.starts[1:], strict=True)
        self.last_tokens = np.concatenate([np.arange(end - row.last, end) for row, end in ends])
        self.standing = BatchEdits(rows, self.starts, [[e.placed(row.prompt_length) for e in standing] for row in rows])
        self.own = BatchEdits(rows, self.starts, [row.placed_edits for row in rows])
        self._hooked = [(row, start) for row, start in zip(rows, self.starts, strict=False) if row.hooks]
        self._places = {*record.places}
        self._recorded: dict[Place, Packed] = {}
        self._states: dict[int, Packed] = {}
        self._last_tokens_on: dict[torch.device, Tensor] = {}
        self.summaries: dict[int, list[Sequence[Tensor]]] = {i: [] for i, row in enumerate(rows) if row.summary}

    @property
    def sees_every_token(self) -> bool:
        """Whether all of the last layer's work is read, or may be."""
        edited = [*self.standing.pieces, *self.own.pieces, *self._places]
        is_watched = self.record.sites or self._hooked or any(site == "post" for site, _ in edited)
        return bool(is_watched) or len(self.last_tokens) == self.starts[-1]

    def touches(self, site: str, layer: int) -> bool:
        """Whether anything may read or change a site."""
        is_edited = (site, layer) in self.standing.pieces or (site, layer) in self.own.pieces
        return is_edited or site in self.record.sites or bool(self._hooked) or (site, layer) in self._places

    def at_patterns(self, layer: int) -> dict[int, "Taps"]:
        """The rows whose pattern in this layer is edited or hooked. Their keys differ, so each has taps of its own."""
        return {index: own for index, (own, layers) in self._pattern_rows.items() if layer in layers}

    @cached_property
    def _pattern_rows(self) -> dict[int, tuple["Taps", set[int]]]:
        found = {}
        for index, row in enumerate(self.rows):
            layers = {at for edit in (*self._edits, *row.edits) if edit.site in PATTERNS for at in edit.layers}
            layers |= {
                at for site, at in (parse_site(name) for name, _ in row.hooks) if site in PATTERNS and at is not None
            }
            if layers := {at for at in layers if at >= row.first_layer}:
                found[index] = Taps([row], NOTHING, self._edits), layers
        return found

    def __call__(self, site: str, layer: int, packed: Packed) -> Packed:
        """`packed` holds the tokens of the rows that have joined the pass by this layer."""
        packed = self.before_hooks(site, layer, packed)
        packed = self._call_hooks(site, layer, packed) if self._hooked else packed
        return self.after_hooks(site, layer, packed)

    def before_hooks(self, site: str, layer: int, packed: Packed) -> Packed:
        return self.standing.apply((site, layer), packed)

    def after_hooks(self, site: str, layer: int, packed: Packed) -> Packed:
        packed = self.own.apply((site, layer), packed)
        if (site, layer) in self.record.rewire:
            packed = self.record.rewire[site, layer](packed)
        if site in self.record.sites:
            self._recorded[site, layer] = packed.detach()
        if site == "resid_post" and layer in self.record.layers:
            self._states[layer] = self.at_last(packed.detach())
        if (site, layer) == self.record.until:
            raise Reached(packed)
        return packed

    def summarise(self, patterns: Callable[[int], Iterable[Pattern]]) -> None:
        """For one layer. `patterns` gives a row's, for its last positions, a few queries at a time."""
        for index, kept in self.summaries.items():
            kept.append(self.rows[index].summary(patterns(index)))  # type: ignore[misc]

    def at_last(self, packed: Packed) -> Packed:
        """The tokens whose states the rows asked for."""
        if len(self.last_tokens) == len(packed):
            return packed
        return packed.index_select(0, self.last_index(packed.device))

    def last_index(self, device: torch.device) -> Tensor:
        if device not in self._last_tokens_on:
            self._last_tokens_on[device] = send(self.last_tokens, device)
        return self._last_tokens_on[device]

    def outputs(self, final: Packed, device: torch.device) -> list[Output]:
        """Each row's share of the final `resid_post` and of what was recorded, all on one device."""
        lasts, counts = [row.last for row in self.rows], [row.count for row in self.rows]
        final = self.at_last(final).to(device)
        kept = [self._states[layer].to(device) for layer in self.record.layers]
        states = torch.stack(kept, dim=1) if kept else final.detach()[:, None][:, :0]
        by_site = {
            site: torch.stack([x.to(device) for (at, _), x in self._recorded.items() if at == site]).split(counts, 1)
            for site in self.record.sites
        }
        return [
            Output(*own, {site: shares[index] for site, shares in by_site.items()}, self.summaries.get(index, ()))
            for index, own in enumerate(zip(final.split(lasts), states.split(lasts), strict=True))
        ]

    def _call_hooks(self, site: str, layer: int, packed: Packed) -> Packed:
        name = hook_name(site, layer)
        point = SimpleNamespace(name=name, layer=lambda: layer, ctx={})
        calls = [
            (slice(start, start + row.count), function)
            for row, start in self._hooked
            for at, function in row.hooks
            if at == name and layer >= row.first_layer
        ]
        packed = packed.clone() if calls else packed
        for tokens, function in calls:
            own = positions_first(site, packed[None, tokens]).clone()  # a hook may write in place
            result = function(own, hook=point)
            packed[tokens] = positions_first(site, own if result is None else result)[0]
        return packed


class _Piece(NamedTuple):
    """What one edit does to one row in one layer."""

    edit: Edit
    tokens: Indices
    value: Tensor | float
    strength: Tensor | float
    positions: Indices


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
            packed = (_apply_to_patterns if place[0] in PATTERNS else _apply)(self.pieces[place][key], packed)
        return packed

    def _add(self, row: Row, start: int, edits: Sequence[Edit]) -> None:
        earlier: Counter[Place] = Counter()
        for edit in (part for whole in edits for part in whole.parts):
            tokens, places = edit.reach(row.past.length, row.count)
            if not len(tokens):
                continue
            values, strengths = edit.by_layer(edit.value), edit.by_layer(edit.strength)
            for layer in (layer for layer in edit.layers if layer >= row.first_layer):
                value, strength = edit.at(values[layer], places), edit.at(strengths[layer], places)
                piece = _Piece(edit, start + tokens, value, strength, row.past.length + tokens)
                where = (edit.heads, edit.neurons, id(edit.basis))
                kind = (edit.operation, where, _form(edit, value), _form(edit, strength))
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


def _apply_to_patterns(pieces: Sequence[_Piece], packed: Packed) -> Packed:
    edited, keys = packed.clone(), np.arange(packed.shape[-1])
    for edit, tokens, value, strength, positions in pieces:
        edited[tokens] = edit.apply_to_pattern(packed[tokens], value, strength, positions, keys)
    return edited


def _joined(pieces: Sequence[_Piece], given: Sequence[Tensor | float]) -> Tensor | float:
    first, unit_axes = given[0], pieces[0].edit.unit_axes
    if len(given) == 1 or not isinstance(first, Tensor):
        return first
    unit = (1,) * (unit_axes - first.ndim) + tuple(first.shape[-unit_axes:])
    shapes = [(len(piece.tokens), *unit) for piece in pieces]
    tensors = [torch.as_tensor(one) for one in given]
    return torch.cat([x if x.shape == shape else x.expand(shape) for x, shape in zip(tensors, shapes, strict=True)])
