"""A recorded pass, and branches of it: passes with further edits, which compute nothing before the first of those."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from jaxtyping import Float
from torch import Tensor

from mechuq.engine import Entry, Output, Past, Record, Row, forward, memory
from mechuq.engine.cache import copied
from mechuq.engine.model import Model
from mechuq.engine.reading import shares_prefixes
from mechuq.hooks import Edit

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

    def _resume_point(self, layer: int, skipped: int) -> Entry | None:
        return Entry(layer, self.output.by_site["resid_post"][layer - 1, skipped:]) if layer else None

    def whole(self, final: Float[Tensor, "some d_model"]) -> Float[Tensor, "last d_model"]:
        """A branch's final states, after the trunk's at any measured positions before it."""
        return final if len(final) == self.row.last else torch.cat([self.output.final[: -len(final)], final])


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
    outputs = forward(model, kept, Record(sites=list(dict.fromkeys([*sites, "resid_post"]))), budget)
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
