"""The exact effect of each cell of a sweep: by the plain loop that defines it, and by branches that equal that loop.

A patched pass equals the unpatched one below its layer and before its first position. So each cell is a branch of the
recorded pass, which starts at that position and joins a batch of other branches at that layer.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, tee

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechuq import hooks
from mechuq.engine import Entry, Row
from mechuq.engine.model import Model
from mechuq.hooks.sites import for_a_hook
from mechuq.metrics import Measure
from mechuq.patching.branches import Trunk, final_states, recording, stacked
from mechuq.patching.grid import Cell, Grid, Index
from mechuq.patching.paths import can_branch, path_states, plain_path
from mechuq.patching.trials import Batch, Outcome, SourcePass, Trial

_MEASURED_AT_ONCE = 512  # positions


@torch.no_grad()
def plain_effects(batch: Batch) -> list[Outcome]:
    """A whole pass through TransformerLens for each cell, with nothing skipped."""
    return [_plain_outcome(batch.grid, trial) for trial in batch.trials]


def _plain_outcome(grid: Grid, trial: Trial) -> Outcome:
    def run(row: Row, more: Iterable[hooks.Hook]) -> Tensor:
        return trial.measure(_plain_states(grid.model, row, more))[0].float().cpu()

    if isinstance(trial.source, Row):
        seen: dict[str, Tensor] = {}
        metric = run(trial.source, recording(grid.model, seen, grid.sites))
        source = SourcePass(metric, trial.aligned({site: stacked(grid.model, seen, site) for site in grid.sites}))
    else:
        source = SourcePass(torch.tensor(torch.nan), {site: trial.source(site) for site in grid.sites})
    seen = {}
    base = run(trial.base, recording(grid.model, seen, grid.compared_sites))
    unpatched = {site: stacked(grid.model, seen, site) for site in grid.compared_sites}
    source = source.along(grid, unpatched, trial.base.count) if grid.directions else source

    def with_patch(cell: Cell) -> Tensor:
        edits = grid.edits(cell, source.at(*cell[:3]))
        if not grid.path:
            return run(replace(trial.base, edits=[*trial.base.edits, *edits]), [])
        states = plain_path(
            grid.model, grid.path, partial(_plain_states, grid.model), trial.base, unpatched, cell, edits
        )
        return trial.measure(states)[0].float().cpu()

    positions, effects = np.flatnonzero(trial.columns >= 0).tolist(), []
    for index in np.ndindex(grid.shape):
        patched = [with_patch(cell) for cell in grid.cells(index, trial.prompt_columns, positions)]
        effects.append(torch.stack(patched).mean(0) - base if patched else torch.full_like(base, torch.nan))
    return Outcome(base, source.metric, torch.stack(effects).unflatten(0, grid.shape))


def _plain_states(model: Model, row: Row, more: Iterable[hooks.Hook]) -> Float[Tensor, "1 last d_model"]:
    own = [(name, _on_a_copy(name, function)) for name, function in row.hooks]
    edits = [hook for edit in row.edits for hook in edit.hooks()]
    return model.plain_states(row.ids, [*own, *edits, *more], row.prompt_length)[:, -row.last :]


def _on_a_copy(name: str, function: Callable[..., Tensor | None]) -> Callable[..., Tensor]:
    def call(activation: Tensor, hook: object) -> Tensor:
        own = for_a_hook(name, activation)
        return own if (result := function(own, hook=hook)) is None else result

    return call


@torch.no_grad()
def exact_effects(batch: Batch, wanted: Sequence[Index] | None = None) -> list[Outcome]:
    """Of the whole grid, or as a list of the `wanted` cells. NaN where a prompt has no token in a cell."""
    grid, indices = batch.grid, list(np.ndindex(batch.grid.shape)) if wanted is None else wanted
    if grid.path and not can_branch(batch, grid.path):
        return plain_effects(batch)
    tallies = [_Tally(one.measure, trunk.output.final) for one, trunk in zip(batch.trials, batch.trunks, strict=True)]
    to_patch, to_measure = tee(_layer_by_layer(batch, indices))
    if grid.path:
        finals = path_states(batch, grid.path, ((number, cell) for number, _, cell in to_patch))
    else:
        finals = final_states(grid.model, (_branch(batch, number, cell) for number, _, cell in to_patch), batch.budget)
    for (number, place, _), final in zip(to_measure, finals, strict=True):
        tallies[number].add(place, final)

    outcomes, chosen = [], tuple(torch.tensor(indices).T)
    for trial, source, tally in zip(batch.trials, batch.sources, tallies, strict=True):
        base, sums = tally.sums(len(indices))
        effects = sums / grid.passes(trial.prompt_columns)[chosen].view(-1, *[1] * base.ndim)
        effects = effects.unflatten(0, grid.shape) if wanted is None else effects
        outcomes.append(Outcome(base, source.metric.float().cpu(), effects))
    return outcomes


def _layer_by_layer(batch: Batch, indices: Sequence[Index]) -> Iterator[tuple[int, int, Cell]]:
    """Each patched pass with the number of its trial and its place among `indices`, so that neighbours start alike.

    A pass that could change nothing is left out: one after all of a path's receivers, or along an unmoved direction.
    """
    grid = batch.grid

    def start(pair: tuple[int, Index]) -> tuple[int, int]:
        site, layer, *_ = pair[1]
        return layer, site if grid.path else 0

    for _, alike in groupby(sorted(enumerate(indices), key=start), start):
        places = list(alike)
        for number, (trial, source) in enumerate(zip(batch.trials, batch.sources, strict=True)):
            moved = {site: one.ne(0).cpu().numpy() for site, one in source.by_site.items() if "direction" in grid.by}
            for place, index in places:
                for cell in grid.cells(index, trial.prompt_columns, trial.positions):
                    tokens = np.subtract(cell.positions, source.skipped) if moved else None
                    is_moved = not moved or moved[cell.site][cell.layers.start, tokens, cell.unit].any()
                    if is_moved and (not grid.path or grid.path.after(cell.site, cell.layers.start)):
                        yield number, place, cell


def _branch(batch: Batch, number: int, cell: Cell) -> tuple[Trunk, Row]:
    trunk, value = batch.trunks[number], batch.sources[number].at(cell.site, cell.layers, cell.positions)
    row = trunk.branch(batch.grid.edits(cell, value))
    if cell.site == "mlp_out" and batch.skips_patched_mlps and len(cell.positions) == row.count:
        # The layer's output is known, so the branch joins above it.
        layer, recorded = cell.layers.start, trunk.output.by_site
        resid = recorded["resid_pre"][layer, -row.count :] + recorded["attn_out"][layer, -row.count :]
        row = replace(row, entry=Entry(layer + 1, resid.add_(value[0].to(resid.dtype))))
    return trunk, row


class _Tally:
    """The metric of one trial's passes. They are measured many at a time, since each call reads the unembedding."""

    def __init__(self, measure: Measure, unpatched: Float[Tensor, "last d_model"]) -> None:
        self._measure, self._waiting = measure, [unpatched]
        self._places: list[int] = []
        self._measured: list[Tensor] = []

    def add(self, place: int, final: Float[Tensor, "last d_model"]) -> None:
        if len(self._waiting) * len(final) >= _MEASURED_AT_ONCE:
            self._measure_waiting()
        self._places.append(place)
        self._waiting.append(final)

    def sums(self, places: int) -> tuple[Tensor, Float[Tensor, "place ..."]]:
        """The unpatched metric, and at each place the sum of its passes' effects."""
        self._measure_waiting()
        values = torch.cat([one.float().cpu() for one in self._measured])
        base, index = values[0].clone(), torch.tensor(self._places, dtype=torch.long)
        return base, torch.zeros(places, *base.shape).index_add_(0, index, values[1:] - base)

    def _measure_waiting(self) -> None:
        self._measured.append(self._measure(torch.stack(self._waiting)))
        self._waiting = []
