"""The exact effect of each cell of a sweep: by branches, or by the plain loop that defines it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice, tee

import torch
from jaxtyping import Float
from torch import Tensor

from mechuq import hooks
from mechuq.engine import Row
from mechuq.model.model import Model
from mechuq.patching.branches import Trunk, final_states
from mechuq.patching.grid import Cell, Grid
from mechuq.patching.reference import on_a_copy
from mechuq.patching.trials import Started

Index = tuple[int, ...]
_MEASURED_AT_ONCE = 256  # positions


def changing(grid: Grid, start: Started, index: Index) -> list[Cell]:
    """A trial's cells at a place in the grid, without the positions at which a patch would change nothing."""
    cells = grid.cells(index, start.trial.columns)
    trimmed = (cell._replace(positions=[at for at in cell.positions if at >= start.trial.same]) for cell in cells)
    return [cell for cell in trimmed if cell.positions]


def exact_effects(
    grid: Grid, group: Sequence[Started], wanted: Sequence[Index], budget: int | None = None
) -> Float[Tensor, "trial wanted ..."]:
    """NaN where a prompt has no token in the cell."""
    effects = torch.zeros(len(group), len(wanted), *group[0].metric.shape)
    by_layer = groupby(sorted(range(len(wanted)), key=lambda i: wanted[i][1]), lambda i: wanted[i][1])
    to_patch, to_measure = tee(
        (number, place, cell)
        for places in [list(places) for _, places in by_layer]
        for number, start in enumerate(group)
        for place in places
        for cell in changing(grid, start, wanted[place])
    )
    finals = final_states(grid.model, (_branch(grid, group[number], cell) for number, _, cell in to_patch), budget)
    for number, jobs in groupby(to_measure, lambda job: job[0]):
        start = group[number]
        while some := [place for _, place, _ in islice(jobs, max(1, _MEASURED_AT_ONCE // start.trial.base.last))]:
            with torch.no_grad():
                measured = start.trial.measure(torch.stack(list(islice(finals, len(some)))))
            effects[number].index_add_(0, torch.tensor(some), measured.float().cpu() - start.metric)
    counts = torch.stack([grid.passes(start.trial.columns)[tuple(torch.tensor(wanted).T)] for start in group])
    return effects / counts.view(*counts.shape, *[1] * group[0].metric.ndim)


def _branch(grid: Grid, start: Started, cell: Cell) -> tuple[Trunk, Row]:
    return start.trunk, start.trunk.branch([grid.edit(cell, start.donor[cell.site])])


@torch.no_grad()
def effects_one_by_one(
    grid: Grid, group: Sequence[Started], wanted: Sequence[Index]
) -> Float[Tensor, "trial wanted ..."]:
    """A whole pass through TransformerLens for each cell, with nothing skipped."""
    return torch.stack([torch.stack(list(_plain_effects(grid, start, wanted))) for start in group])


def _plain_effects(grid: Grid, start: Started, wanted: Sequence[Index]) -> Iterator[Tensor]:
    trial, model, donor = start.trial, grid.model, start.donor

    def run(row: Row, more: Iterable[hooks.Hook]) -> Tensor:
        return trial.measure(_plain_states(model, row, more))[0].float().cpu()

    if trial.donor:
        seen: dict[str, Tensor] = {}
        layers = range(model.n_layers)
        run(trial.donor, hooks.record(seen, layers, grid.sites))
        donor = {site: torch.cat([seen[hooks.hook_name(site, layer)] for layer in layers]) for site in grid.sites}
    base = run(trial.base, [])
    for index in wanted:
        each = [run(trial.base, grid.edit(cell, donor[cell.site]).hooks()) for cell in grid.cells(index, trial.columns)]
        yield torch.stack(each).mean(0) - base if each else torch.full_like(base, torch.nan)


def _plain_states(model: Model, row: Row, more: Iterable[hooks.Hook]) -> Float[Tensor, "1 last d_model"]:
    own = [(name, on_a_copy(name, function)) for name, function in row.hooks]
    edits = [hook for edit in row.edits for hook in edit.hooks()]
    return model.plain_states(row.ids, [*own, *edits, *more])[:, -row.last :]
