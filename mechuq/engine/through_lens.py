"""The slow path: rows of one shape as a batch of the TransformerLens model, with their edits as hooks.

It serves every other architecture and site, and any model that has hooks of the user's on it.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq.engine.cache import Past
from mechuq.engine.rows import Packed, Place, Row
from mechuq.engine.taps import Taps
from mechuq.errors import MechuqError
from mechuq.hooks import Hook, hook_name
from mechuq.hooks.sites import for_a_hook, positions_first, written
from mechuq.model import lens as lenses
from mechuq.model.device import send
from mechuq.model.lens import KeysValues, Resid
from mechuq.model.network import Network

Tap = Callable[[str, int, Packed], Packed]


def run(model: Network, rows: Sequence[Row], taps: Taps) -> Packed:
    """The final `resid_post`. Either all rows have an entry, and come in the order of those, or none has."""
    names = dict.fromkeys(name for row in rows for name, _ in row.hooks)
    hooks = with_taps(model, taps, [(name, partial(_row_by_row, rows=rows, name=name)) for name in names])
    if taps.summaries:
        layers = model.layers_with("pattern")
        hooks += [(hook_name("pattern", layer), partial(_summarise, taps=taps)) for layer in layers]
    ids = torch.stack([row.ids for row in rows])
    if rows[0].entry:  # one row stands in below the first entry, since a bridge can only grow a batch of one
        ids, hooks = ids[:1], [*hooks, *_joins(rows)]
    afters = [row.after for row in rows if row.after]
    return states(model, ids, hooks, [row.past for row in rows], afters).flatten(0, 1)


def with_taps(model: Network, taps: Taps, hooks: Sequence[Hook]) -> list[Hook]:
    """The hooks between the two halves of `taps`, so that the order holds under any of a hook point's names."""

    def at(places: Iterable[Place], half: Tap) -> list[Hook]:
        return [
            (hook_name(site, layer), partial(_tap, half=half, starts=taps.starts, site=site, layer=layer))
            for site, layer in dict.fromkeys(places)
        ]

    for site in taps.record.sites:
        model.require_site(site)
    model.sites.require_writable(hook_name(*place) for place in taps.own.pieces)
    after = [*taps.own.pieces, *taps.record.places, *(("resid_post", layer) for layer in taps.record.layers)]
    after += [(site, 0 if site == "embed" else layer) for site in taps.record.sites for layer in range(model.n_layers)]
    return [*at(taps.standing.pieces, taps.before_hooks), *hooks, *at(after, taps.after_hooks)]


def states(
    model: Network, ids: Int[Tensor, "batch pos"], hooks: Sequence[Hook], pasts: Sequence[Past], afters: Sequence[Past]
) -> Resid:
    model.sites.require(name for name, _ in hooks)
    continuation = _Continuation(pasts, afters) if pasts[0].length or afters else None
    return lenses.final_states(model.lens, send(ids, model.device), hooks, continuation)


def _tap(activation: Tensor, hook: object, half: Tap, starts: Sequence[int], site: str, layer: int) -> Tensor:
    by_row = positions_first(site, activation)
    if by_row.shape[:2].numel() not in starts:
        raise MechuqError(f"The activations at {hook_name(site, layer)} do not have a row for each sequence.")
    return written(site, activation, half(site, layer, by_row.flatten(0, 1)).unflatten(0, by_row.shape[:2]))


def _summarise(pattern: Float[Tensor, "batch head query key"], hook: object, taps: Taps) -> None:
    taps.summarise(lambda row: [pattern[row, :, -taps.rows[row].last :].float()])


def _row_by_row(activation: Tensor, hook: object, rows: Sequence[Row], name: str) -> Tensor:
    """Show a row's hooks the batch of one that they were written for."""
    results = []
    for index, row in enumerate(rows[: len(activation)]):
        own = activation[index : index + 1]
        for function in (function for at, function in row.hooks if at == name):
            own = for_a_hook(name, own)
            own = own if (result := function(own, hook=hook)) is None else result
        results.append(own)
    return torch.cat(results)


def _joins(rows: Sequence[Row]) -> list[Hook]:
    def join(resid: Resid, hook: object, layer: int) -> Resid:
        joining = [row.entry.resid[None].to(resid.device) for row in rows if row.entry and row.entry.layer == layer]
        return torch.cat(joining if layer == rows[0].first_layer else [resid, *joining])

    layers = dict.fromkeys(row.first_layer for row in rows)
    return [(hook_name("resid_post", layer - 1), partial(join, layer=layer)) for layer in layers]


class _Continuation:
    """The pasts of rows of one length, which lie in one cache, as TransformerLens reads and extends them."""

    def __init__(self, pasts: Sequence[Past], afters: Sequence[Past]) -> None:
        self.length, self.cache = pasts[0].length, (afters or pasts)[0].cache
        slots = np.stack([past.slots for past in pasts])
        self.read = slots[:1] if (slots == slots[0]).all() else slots
        self.written = np.concatenate([after.slots[self.length :] for after in afters]) if afters else None

    def whole(self, layer: int, new: KeysValues) -> KeysValues:
        keys, values = new
        whole = self._extended(layer, torch.cat(new, dim=-1).transpose(1, 2)).transpose(1, 2)
        if not self.length:
            return new
        return whole[..., : keys.shape[-1]].to(keys.dtype), whole[..., keys.shape[-1] :].to(values.dtype)

    def whole_input(self, layer: int, new: Resid) -> Resid:
        return self._extended(layer, new[:, :, None])[:, :, 0].to(new.dtype)

    def _extended(self, layer: int, entries: Float[Tensor, "batch pos head width"]) -> Tensor:
        """Keep the entries, if the rows ask for that, and put those of their pasts before them."""
        assert self.cache is not None
        if self.written is not None:
            self.cache.write(layer, send(self.written, entries.device), entries.flatten(0, 1))
        if not self.length:
            return entries
        before = self.cache.layers[layer][send(self.read[: len(entries)], entries.device)]
        return torch.cat([before.expand(len(entries), -1, -1, -1), entries], dim=1)
