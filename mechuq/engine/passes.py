"""`forward`: any rows, in as few passes as memory allows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from mechuq.engine import through_lens
from mechuq.engine.blocks import blocks_of
from mechuq.engine.cache import NO_PAST, KVCache, Past, copied, with_room
from mechuq.engine.memory import halving, in_groups, tokens_per_pass
from mechuq.engine.rows import NOTHING, Output, Record, Row
from mechuq.engine.taps import Reached, Taps
from mechuq.hooks import Hook, hook_name
from mechuq.model import lens as lenses
from mechuq.model.lens import Resid
from mechuq.model.network import Network


def forward(
    model: Network, rows: Sequence[Row], record: Record = NOTHING, memory: int | None = None, recompute: bool = False
) -> list[Output]:
    """Read each row after its own past, with its own edits.

    Args:
        model: The `mechuq.Model`.
        rows: Of any lengths. Either all keep their keys and values, in one cache, or none does.
        record: What to keep beside the final states. Not for rows with an entry.
        memory: A budget in bytes for one pass.
        recompute: Save autograd's memory, by running each block again on the way back. Weights then get no gradient.
    """
    if not rows:
        return []
    longest = max(row.length for row in rows)
    model.begin_pass(longest)
    is_fast = takes_fast_path(model, rows, record)
    if not model.shortcuts.fork:
        rows = [replace(row, entry=None) for row in rows]
    cache, rows = _in_one_cache(rows)
    order = sorted(range(len(rows)), key=lambda index: rows[index].first_layer)
    rows = [rows[index] for index in order]
    passes = _passes(rows, tokens_per_pass(model, is_fast, longest, memory), is_fast)
    run = partial(one_pass, model, record=record, cache=cache, is_fast=is_fast, recompute=recompute)
    with lenses.without_dropout(model.modules):
        outputs = run(rows) if record.rewire else [output for some in passes for output in halving(run, some)]
    return [outputs[place] for place in np.argsort(order)]


def one_pass(
    model: Network, rows: Sequence[Row], record: Record, cache: KVCache, is_fast: bool, recompute: bool = False
) -> list[Output]:
    taps, device = Taps(rows, record, model.edits), model.device
    try:
        if is_fast:
            final = blocks_of(model).run(rows, taps, cache, device, recompute)
        else:
            final = through_lens.run(model, rows, taps)
    except Reached as reached:
        [final] = reached.args
    return taps.outputs(final, device)


def takes_fast_path(model: Network, rows: Sequence[Row], record: Record = NOTHING) -> bool:
    """Whether the model's own blocks have every site that these rows touch."""
    if not model.is_fast or not all(map(model.has_site, record.sites)):
        return False
    blocks, edits = blocks_of(model), [*model.edits, *(edit for row in rows for edit in row.edits)]
    names = {name for row in rows for name, _ in row.hooks}
    names |= {hook_name(edit.site, layer) for edit in edits if edit.site not in blocks.sites for layer in edit.layers}
    names |= {hook_name(*place) for place in record.places}
    return {*record.sites} <= {*blocks.sites} and names <= blocks.hook_names | blocks.pattern_names


def _in_one_cache(rows: Sequence[Row]) -> tuple[KVCache, Sequence[Row]]:
    if rows[0].after and rows[0].after.cache:
        return rows[0].after.cache, rows
    cache, pasts = with_room([row.past for row in rows], 0)
    return cache, [row if past is row.past else replace(row, past=past) for row, past in zip(rows, pasts, strict=True)]


def _passes(rows: Sequence[Row], tokens: int, is_fast: bool) -> Iterator[list[Row]]:
    """TransformerLens takes only rows of one shape together."""
    for _, alike in groupby(rows, lambda row: is_fast or (row.past.length, row.count, row.entry is None)):
        yield from in_groups(alike, lambda row: row.count, tokens)


def run_sequences(
    model: Network,
    ids: Int[Tensor, "*batch pos"],
    hooks: Sequence[Hook],
    past: Past | None,
    last: int | None,
    prompt_length: int | None,
    keep: bool,
) -> tuple[Resid, Past]:
    """`Model.states` and `Model.advance`. Hooks go through TransformerLens, where they see the batch as a whole."""
    model.begin_pass(ids.shape[-1])
    past = past or NO_PAST
    new = torch.atleast_2d(ids)[:, past.length :].long()
    count, last = new.shape[1], min(last or new.shape[1], new.shape[1])
    pasts = [Past(past.cache, slots) for slots in np.broadcast_to(past.slots, (len(new), past.length))]
    # Kept keys and values get a cache of their own: the past's may be a batch's, with its room promised to answers.
    cache, pasts = copied(pasts, new.numel()) if keep else with_room(pasts, 0)
    afters = [cache.extend(own, count) if keep else None for own in pasts]
    row = partial(Row, last=last, prompt_length=prompt_length or ids.shape[-1])
    rows = [row(own, before, after) for own, before, after in zip(new, pasts, afters, strict=True)]
    if hooks:
        with lenses.without_dropout(model.modules):
            every_hook = through_lens.with_taps(model, Taps(rows, NOTHING, model.edits), hooks)
            final = through_lens.states(model, new, every_hook, pasts, [a for a in afters if a])[:, -last:]
    else:
        final = torch.stack([output.final for output in forward(model, rows)])
    if not keep:
        return final, NO_PAST
    slots = np.stack([after.slots for after in afters if after])
    return final, Past(cache, slots[0] if len(slots) == 1 else slots)
