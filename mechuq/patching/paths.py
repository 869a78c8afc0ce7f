"""Path patching: a patch that only some receivers see. The plain loop defines it, and branches equal that loop.

1. Patch the sender, with the outputs of all later heads and MLPs frozen, and record what the receivers compute.
2. Give them that in the unpatched pass, and let all else follow.

That is the direct path: an edge of a circuit, as in ACDC and EAP. Receivers take their turns by depth, so each gets the
sender's change on top of what the earlier ones have done. Through the MLPs it is Wang et al.'s (2023) algorithm: only
attention is frozen, and all receivers are recorded in one pass.

Where the stream is a sum, step 1 needs no pass between sender and receiver, since it only adds the sender's change.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from jaxtyping import Float
from torch import Tensor

from mechuq import hooks
from mechuq.engine import Entry, Record, Row, forward, memory
from mechuq.engine.model import Model
from mechuq.engine.rows import BySite, Place
from mechuq.hooks import MODULES, Edit, hook_name
from mechuq.hooks.sites import PATTERNS
from mechuq.patching.branches import Trunk, recording, stacked
from mechuq.patching.grid import Cell
from mechuq.patching.receivers import LOGITS, Path, Receiver, output_of
from mechuq.patching.trials import Batch

Final = Float[Tensor, "last d_model"]
Seen = dict[str, Tensor]
_MIXING = ("q", "k", "v", "pattern")  # at which a patch of one token changes what the module writes at others
_OFF_THE_STREAM = {"embed", "z", "post", *_MIXING, *PATTERNS, *MODULES}


def plain_path(
    model: Model, path: Path, run: Callable[..., Tensor], base: Row, outputs: BySite, cell: Cell, edits: list[Edit]
) -> Float[Tensor, "1 last d_model"]:
    """`run` makes a whole pass of a row with further hooks, and `outputs` are those of the unpatched modules."""
    live, final = base, None
    for stage in path.stages(cell.site, cell.layers.start):
        seen = Seen()
        final = run(_frozen(path, cell, _with(base, edits), outputs, stage, seen), [])
        if stage[0].site != LOGITS:
            live = _with(live, _settings(stage, seen, base))
            final = run(live, recording(model, seen, MODULES))
            outputs = {site: stacked(model, seen, site) for site in MODULES}
    return run(base, []) if final is None else final


def can_branch(batch: Batch, path: Path) -> bool:
    """Receivers at several depths need a stream that is a sum, or else the plain loop."""
    return path.through_mlps or path.receivers[0].depth == path.receivers[-1].depth or _is_a_sum(batch)


def path_states(batch: Batch, path: Path, cells: Iterable[tuple[int, Cell]]) -> Iterator[Final]:
    """The final states of each trial's cell in turn. Neighbours at one site and layer share their passes."""
    follow = _by_adding if _is_a_sum(batch) and not path.through_mlps else _by_freezing
    tokens = memory.tokens_per_pass(batch.grid.model, True, 0, batch.budget)
    for _, alike in groupby(cells, lambda pair: pair[1][:2]):
        branches = (_branch(batch, path, *pair) for pair in alike)
        for some in memory.in_groups(branches, lambda branch: branch[2].count, tokens):
            trunks, [cell, *_], rows = zip(*some, strict=True)
            for trunk, final in zip(trunks, follow(batch, path, cell, trunks, rows), strict=True):
                yield trunk.whole(final[-trunk.row.last :])


def _branch(batch: Batch, path: Path, number: int, cell: Cell) -> tuple[Trunk, Cell, Row]:
    trunk = batch.trunks[number]
    if path.receivers[0].site == LOGITS and cell.site not in _MIXING:  # no head carries it to a measured token
        measured = [at for at in cell.positions if at >= trunk.row.length - trunk.row.last]
        cell = cell._replace(positions=measured or cell.positions[-1:])
    return trunk, cell, trunk.branch(batch.grid.edits(cell, batch.sources[number].at(*cell[:3])))


def _by_freezing(batch: Batch, path: Path, cell: Cell, trunks: Sequence[Trunk], rows: Sequence[Row]) -> list[Tensor]:
    [stage], seen = path.stages(cell.site, cell.layers.start), [Seen() for _ in rows]
    each = list(zip(trunks, rows, seen, strict=True))
    frozen = [_frozen(path, cell, row, trunk.output.by_site, stage, own) for trunk, row, own in each]
    if stage[0].site == LOGITS:
        return _read(batch, frozen)
    _read(batch, frozen, ("mlp_out" if any(one.heads is None for one in stage) else "attn_out", stage[-1].layer))
    return _read(batch, [trunk.branch(_settings(stage, own, row)) for trunk, row, own in each])


def _by_adding(batch: Batch, path: Path, cell: Cell, trunks: Sequence[Trunk], rows: Sequence[Row]) -> list[Tensor]:
    output, layer = output_of(cell.site), cell.layers.start
    written = zip(trunks, _read(batch, rows, (output, layer)), strict=True)
    changes = [new - trunk.output.by_site[output][layer, -len(new) :] for trunk, new in written]
    receivers = path.after(cell.site, layer)
    if (layer := receivers[0].layer) == batch.grid.model.n_layers:
        return [
            trunk.output.by_site["resid_post"][-1, -len(one) :] + one
            for trunk, one in zip(trunks, changes, strict=True)
        ]
    live = [trunk.rejoined(row, layer) for trunk, row in zip(trunks, rows, strict=True)]
    for receiver in receivers:
        if receiver.layer > layer:
            layer = receiver.layer
            streams = _read(batch, live, ("resid_post", layer - 1))
            live = [replace(row, entry=Entry(layer, resid)) for row, resid in zip(live, streams, strict=True)]
            if receiver.site == LOGITS:
                return [resid + change for resid, change in zip(streams, changes, strict=True)]
        before = "attn_out" if receiver.depth % 2 else "resid_pre"
        moved = [
            _with(row, [Edit(before, layer, "add", one, _own(row))]) for row, one in zip(live, changes, strict=True)
        ]
        seen = _read(batch, moved, (receiver.site, layer))
        live = [_with(row, [receiver.setting(one, _own(row))]) for row, one in zip(live, seen, strict=True)]
    return _read(batch, live)


def _is_a_sum(batch: Batch) -> bool:
    model, bases = batch.grid.model, [trial.base for trial in batch.trials]
    sites = {edit.site for edits in (model.edits, *(base.edits for base in bases)) for edit in edits}
    has_hooks = model.has_user_hooks or any(base.hooks for base in bases)
    return model.is_additive and not has_hooks and sites <= _OFF_THE_STREAM


def _frozen(path: Path, cell: Cell, row: Row, outputs: BySite, stage: Sequence[Receiver], seen: Seen) -> Row:
    """With later modules held at their `outputs`, and hooks that record the receivers before that."""
    frozen = path.frozen(cell.site, cell.layers.start, len(outputs["attn_out"]))
    edits = [
        Edit(site, at, "set", outputs[site][at.start :, -row.count :], _own(row)) for site, at in frozen.items() if at
    ]
    records = [hook for one in stage if one.site != LOGITS for hook in hooks.record(seen, [one.layer], [one.site])]
    return replace(_with(row, edits), hooks=[*row.hooks, *records])


def _settings(stage: Sequence[Receiver], seen: Seen, row: Row) -> list[Edit]:
    return [one.setting(seen[hook_name(one.site, one.layer)][0], _own(row)) for one in stage]


def _read(batch: Batch, rows: Sequence[Row], until: Place | None = None) -> list[Tensor]:
    """Every token's activation at a place, or else the final states."""
    rows = [replace(row, last=row.count) for row in rows] if until else rows
    return [output.final for output in forward(batch.grid.model, rows, Record(until=until), batch.budget)]


def _with(row: Row, edits: Sequence[Edit]) -> Row:
    return replace(row, edits=[*row.edits, *edits])


def _own(row: Row) -> range:
    return range(row.past.length, row.length)
