"""A recorded pass, and branches of it: passes with further edits, which compute nothing before the first of those.

Some models have heads or neurons in only some layers, or of several sizes. Such a site is recorded as one tensor all
the same, padded with zeros, and `setting` takes the padding off again.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechuq import hooks
from mechuq.engine import Entry, Output, Past, Record, Row, forward, memory
from mechuq.engine.cache import copied
from mechuq.engine.model import Model
from mechuq.engine.reading import shares_prefixes
from mechuq.hooks import Edit, hook_name
from mechuq.hooks.sites import PATTERNS, positions_first

_PASSES_AT_ONCE = 4


@dataclass(frozen=True, eq=False)
class Trunk:
    """A `row` that has been read. A branch may start at any token that `past` covers, or at the next."""

    row: Row
    output: Output
    past: Past

    def branch(self, edits: Sequence[Edit]) -> Row:
        """The edits must list their positions, in order."""
        row = self.row
        start = min(self.past.length, *(edit.positions[0] for edit in edits))  # type: ignore[index]
        skipped = start - row.past.length
        return replace(
            row,
            ids=row.ids[skipped:],
            past=self.past.first(start),
            edits=[*row.edits, *edits],
            last=min(row.last, row.count - skipped),
            entry=self._resume_point(min(min(edit.layers) for edit in edits), skipped),
        )

    def rejoined(self, branch: Row, layer: int) -> Row:
        """The same tokens as a branch, without its edits, from this layer on."""
        return replace(branch, edits=self.row.edits, entry=self._resume_point(layer, self.row.count - branch.count))

    def _resume_point(self, layer: int, skipped: int) -> Entry | None:
        return Entry(layer, self.output.by_site["resid_post"][layer - 1, skipped:]) if layer else None

    def whole(self, final: Float[Tensor, "some d_model"]) -> Float[Tensor, "last d_model"]:
        """A branch's final states, after the trunk's at any measured positions before it."""
        return final if len(final) == self.row.last else torch.cat([self.output.final[: -len(final)], final])


def unit_shapes(model: Model, site: str) -> dict[int, tuple[int, ...]]:
    """Of one token's activation, in each layer that has the site. A pattern has at most a window of keys."""
    if site in PATTERNS:
        return dict.fromkeys(model.layers_with(site), (model.lens.cfg.n_heads, model.window))
    return {at: model.sites.shapes.get(hook_name(site, at), (model.d_model,)) for at in model.layers_with(site)}


def recorded(model: Model, rows: Sequence[Row], sites: Sequence[str], budget: int | None = None) -> list[Output]:
    """`forward`, with these sites of every layer."""
    uneven = [site for site in sites if site in PATTERNS or not model.has_site(site)]
    seen = [dict[str, Tensor]() for _ in rows]
    rows = [
        replace(row, hooks=[*row.hooks, *recording(model, own, uneven)]) for row, own in zip(rows, seen, strict=True)
    ]
    outputs = forward(model, rows, Record(sites=[site for site in sites if site not in uneven]), budget)
    return [
        replace(output, by_site={**output.by_site, **{site: stacked(model, own, site) for site in uneven}})
        for output, own in zip(outputs, seen, strict=True)
    ]


def recording(model: Model, seen: dict[str, Tensor], sites: Sequence[str]) -> list[hooks.Hook]:
    return [hook for site in sites for hook in hooks.record(seen, model.layers_with(site), [site])]


def stacked(model: Model, seen: Mapping[str, Tensor], site: str) -> Float[Tensor, "layer pos ..."]:
    """What `recording` has seen of a site."""
    by_layer = {
        at: positions_first(site, seen[hook_name(site, at)])[0].to(model.device) for at in model.layers_with(site)
    }
    largest = map(max, zip(*(one.shape for one in by_layer.values()), strict=True))
    padded = next(iter(by_layer.values())).new_zeros(model.n_layers, *largest)
    for layer, one in by_layer.items():
        padded[layer][*map(slice, one.shape)] = one
    return padded


def setting(
    shapes: Mapping[int, tuple[int, ...]],
    site: str,
    layers: range,
    value: Float[Tensor, "layer pos ..."],
    positions: Sequence[int],
    strength: Tensor | float,
) -> list[Edit]:
    """The edits that set a site with these `unit_shapes` to recorded values."""
    whole = Edit(site, layers, "set", value, positions, strength=strength)
    if all(shapes.get(layer) == value.shape[2:] for layer in layers):
        return [whole]

    def cropped(given: Tensor | float, layer: int) -> Tensor | float:
        own = whole.by_layer(given)[layer]
        index: tuple[Any, ...] = (..., *map(slice, shapes[layer]))
        return own[index] if isinstance(own, Tensor) else own

    present = [layer for layer in layers if layer in shapes]
    return [replace(whole, layers=at, value=cropped(value, at), strength=cropped(strength, at)) for at in present]


@torch.no_grad()
def trunks(
    model: Model, rows: Sequence[Row], sites: Sequence[str] = (), budget: int | None = None, keep: bool = True
) -> list[Trunk]:
    """Read rows, record `sites`, and `keep` their keys and values for branches that start at a later token.

    Hooks may count positions, so their rows' branches start at the first.
    """
    kept = rows
    if keep and shares_prefixes(model) and not any(row.hooks for row in rows):
        cache, pasts = copied([row.past for row in rows], sum(row.count for row in rows))
        kept = [
            replace(row, past=past, after=cache.extend(past, row.count)) for row, past in zip(rows, pasts, strict=True)
        ]
    outputs = recorded(model, kept, list(dict.fromkeys([*sites, "resid_post"])), budget)
    return [Trunk(row, output, own.after or row.past) for row, own, output in zip(rows, kept, outputs, strict=True)]


def final_states(
    model: Model, branches: Iterable[tuple[Trunk, Row]], budget: int | None = None
) -> Iterator[Float[Tensor, "last d_model"]]:
    """Of each branch in turn. Neighbours share passes, and do so best if they start in the same layer."""
    passes = memory.in_groups(branches, lambda pair: pair[1].count, memory.tokens_per_pass(model, True, 0, budget))
    for several in memory.in_groups(passes, lambda _: 1, _PASSES_AT_ONCE):
        some = list(chain.from_iterable(several))
        with torch.no_grad():
            outputs = forward(model, [row for _, row in some], memory=budget)
        yield from (trunk.whole(output.final) for (trunk, _), output in zip(some, outputs, strict=True))
