"""A recorded pass, and branches of it: passes with further edits, which compute nothing before the first of those."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from mechuq.engine import NO_PAST, Entry, Output, Past, Record, Row, forward, memory
from mechuq.engine.cache import KVCache
from mechuq.engine.prefix import shares_prefixes
from mechuq.hooks import Edit
from mechuq.model.model import Model

_PASSES_AT_ONCE = 4


@dataclass(frozen=True, eq=False)
class Trunk:
    """A whole `row` that has been read, with its keys and values if later passes may start from them."""

    row: Row
    output: Output
    past: Past

    def branch(self, edits: Sequence[Edit]) -> Row:
        """The edits must list their positions."""
        row = self.row
        layer = min(min(edit.layers) for edit in edits)
        start = min(self.past.length, *(edit.positions[0] for edit in edits))  # type: ignore[index]
        entry = Entry(layer, self.output.by_site["resid_post"][layer - 1, start:]) if layer else None
        last = min(row.last, row.count - start)
        return Row(row.ids[start:], self.past.first(start), None, [*row.edits, *edits], row.hooks, last, entry)

    def without(self, positions: Collection[int]) -> Row:
        """The branch that lacks some tokens, which lie before the measured ones."""
        start = min(self.past.length, *positions)
        kept = [at for at in range(start, self.row.count) if at not in positions]
        return Row(self.row.ids[kept], self.past.first(start), last=min(self.row.last, len(kept)))

    def whole(self, final: Float[Tensor, "some d_model"]) -> Float[Tensor, "last d_model"]:
        """A branch's final states, after the trunk's at any measured positions before it."""
        return final if len(final) == self.row.last else torch.cat([self.output.final[: -len(final)], final])


@torch.no_grad()
def trunks(model: Model, rows: Sequence[Row], sites: Sequence[str] = (), budget: int | None = None) -> list[Trunk]:
    """Read whole rows, and record `sites`. Hooks may count positions, so their rows' branches start at the first."""
    keeps = shares_prefixes(model) and not any(row.hooks for row in rows)
    cache = KVCache(sum(row.count for row in rows))
    kept = [replace(row, after=cache.extend(NO_PAST, row.count)) if keeps else row for row in rows]
    outputs = forward(model, kept, Record(sites=list(dict.fromkeys([*sites, "resid_post"]))), budget)
    return [Trunk(row, output, own.after or NO_PAST) for row, own, output in zip(rows, kept, outputs, strict=True)]


def final_states(
    model: Model, branches: Iterable[tuple[Trunk, Row]], budget: int | None = None
) -> Iterator[Float[Tensor, "last d_model"]]:
    """Of each branch in turn. Neighbours share passes, and do so best if they start in the same layer."""
    most = _PASSES_AT_ONCE * memory.tokens_per_pass(model, True, 0, budget)
    for some in memory.in_groups(branches, lambda pair: pair[1].count, most):
        with torch.no_grad():
            outputs = forward(model, [row for _, row in some], memory=budget)
        yield from (trunk.whole(output.final) for (trunk, _), output in zip(some, outputs, strict=True))
