"""What happens at the sites of one pass: the rows' edits and hooks are applied, and activations are recorded."""

from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from mechuq.engine.edits import BatchEdits, Place
from mechuq.engine.rows import Output, Packed, Pattern, Record, Row
from mechuq.hooks import Edit, hook_name
from mechuq.model.devices import send


class Taps:
    def __init__(self, rows: Sequence[Row], record: Record, standing: Sequence[Edit]) -> None:
        self.rows, self.record = rows, record
        self.starts = np.cumsum([0, *(row.count for row in rows)]).tolist()
        ends = zip(rows, self.starts[1:], strict=True)
        self.last_tokens = np.concatenate([np.arange(end - row.last, end) for row, end in ends])
        self.standing = BatchEdits(rows, self.starts, [standing] * len(rows))
        self.own = BatchEdits(rows, self.starts, [row.edits for row in rows])
        self._hooked = [(row, start) for row, start in zip(rows, self.starts, strict=False) if row.hooks]
        self._recorded: dict[Place, Packed] = {}
        self._states: dict[int, Packed] = {}
        self._last_tokens_on: dict[torch.device, Tensor] = {}
        self.summaries: dict[int, list[Sequence[Tensor]]] = {i: [] for i, row in enumerate(rows) if row.summary}

    @property
    def sees_every_token(self) -> bool:
        """Whether all of the last layer's work is read, or may be."""
        edited = [*self.standing.pieces, *self.own.pieces]
        is_watched = self.record.sites or self._hooked or any(site == "post" for site, _ in edited)
        return bool(is_watched) or len(self.last_tokens) == self.starts[-1]

    def touches(self, site: str, layer: int) -> bool:
        """Whether anything may read or change a site."""
        is_edited = (site, layer) in self.standing.pieces or (site, layer) in self.own.pieces
        return is_edited or site in self.record.sites or bool(self._hooked)

    def __call__(self, site: str, layer: int, packed: Packed) -> Packed:
        """`packed` holds the tokens of the rows that have joined the pass by this layer."""
        packed = self.before_hooks(site, layer, packed)
        packed = self._call_hooks(site, layer, packed) if self._hooked else packed
        return self.after_hooks(site, layer, packed)

    def before_hooks(self, site: str, layer: int, packed: Packed) -> Packed:
        return self.standing.apply((site, layer), packed)

    def after_hooks(self, site: str, layer: int, packed: Packed) -> Packed:
        packed = self.own.apply((site, layer), packed)
        if site in self.record.sites:
            self._recorded[site, layer] = packed.detach()
        if site == "resid_post" and layer in self.record.layers:
            self._states[layer] = self.at_last(packed.detach())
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
            own = packed[None, tokens].clone()  # a hook may write in place
            result = function(own, hook=point)
            packed[tokens] = (own if result is None else result)[0]
        return packed
