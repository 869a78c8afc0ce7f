"""Estimates of every cell of a sweep, from a few passes forward and back.

A patch has a strength, from 0 (none) to 1 (whole). The metric's slope in the strength of one cell, at 0, is that
cell's effect to first order: (source - unpatched activation) . the gradient there. One pass gives all those slopes.
Integrated gradients move all the cells of one layer together from 0 to 1, and average their slopes on the way. They
so see through the saturation that hides an effect from one gradient.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechuq.engine import Row, forward, memory
from mechuq.engine.model import Model
from mechuq.engine.projection import no_weight_gradients
from mechuq.errors import MechuqError
from mechuq.hooks import Edit
from mechuq.hooks.sites import BY_HEAD
from mechuq.patching.grid import Cell, Grid
from mechuq.patching.trials import Batch, Outcome, Trial

Slopes = Float[Tensor, "layer pos unit"]


class _Point(NamedTuple):
    """A pass with some `layers` patched part of the way. Each site has a nudge: a zero added to its strength."""

    trial: int
    layers: range
    serves: Sequence[int]  # places along the grid's layers
    nudges: dict[str, Slopes]
    row: Row


def gradient_sites(grid: Grid) -> Sequence[str]:
    """The grid's sites, and `z` if the effects of attention can be split by head."""
    has_heads = grid.is_by_layer and "attn_out" in grid.sites and grid.model.has_site("z")
    return list(dict.fromkeys([*grid.sites, "z"])) if has_heads else grid.sites


def gradient_effects(batch: Batch) -> list[Outcome]:
    """Of the metric's mean, to first order: one pass forward and one back for each trial."""
    grid, outcomes = batch.grid, []
    for point, base, slopes in _differentiated(batch, (_unpatched(batch, at) for at in range(len(batch.trials)))):
        trial, effects = batch.trials[point.trial], torch.zeros(grid.shape)
        _add_to_cells(effects, grid, trial, point, slopes)
        splits = _splits(batch, trial, slopes) if grid.is_by_layer else ()
        source = batch.sources[point.trial].metric.float().cpu()
        outcomes.append(Outcome(base, source, effects / grid.passes(trial.prompt_columns), *splits))
    return outcomes


@torch.no_grad()
def integrated_effects(batch: Batch, steps: int) -> list[Outcome]:
    """Of the metric's mean, by integrated gradients in so many steps."""
    grid, sums = batch.grid, torch.zeros(len(batch.trials), *batch.grid.shape)
    points = (point for at, trial in enumerate(batch.trials) if trial.positions for point in _path(batch, at, steps))
    for point, _, slopes in _differentiated(batch, points):
        _add_to_cells(sums[point.trial], grid, batch.trials[point.trial], point, slopes)
    return [
        Outcome(
            trial.measure(trunk.output.final[None])[0].float().cpu(),
            source.metric.float().cpu(),
            own / steps / grid.passes(trial.prompt_columns),
        )
        for trial, trunk, source, own in zip(batch.trials, batch.trunks, batch.sources, sums, strict=True)
    ]


def mean_splits(outcomes: Sequence[Outcome]) -> tuple[Tensor | None, Tensor | None]:
    """The effects by position and by head of one prompt's draws, where the method gave them."""

    def mean(parts: Sequence[Tensor | None]) -> Tensor | None:
        return torch.stack(given).mean(0) if (given := [part for part in parts if part is not None]) else None

    return mean([one.position_effects for one in outcomes]), mean([one.head_effects for one in outcomes])


def gradient_tokens(model: Model) -> int:
    """How many tokens go forward and back at once."""
    fitting = memory.budget(model) // 4 // _kept_bytes(model)
    return min(fitting, memory.tokens_per_pass(model, is_fast=True, longest=0))


def _must_recompute(model: Model, rows: Sequence[Row]) -> bool:
    """Whether a row is so long that each block is run again on the way back, to save memory at the cost of a pass."""
    most = gradient_tokens(model) if model.device.type == "cpu" else memory.budget(model) // _kept_bytes(model)
    return max(row.count for row in rows) > most


def _kept_bytes(model: Model) -> int:
    """About what autograd keeps for a token."""
    return model.n_layers * memory.working_bytes(model) + 3 * memory.site_bytes(model)


def _unpatched(batch: Batch, number: int) -> _Point:
    """Every site and layer at a strength of zero."""
    grid, row = batch.grid, batch.rows[number]
    layers = range(grid.span(min(grid.layers)).start, grid.span(max(grid.layers)).stop)
    sites = batch.sites if batch.trials[number].positions else ()
    patches = {site: _partly_patched(batch, number, site, layers, 0.0) for site in sites}
    row = replace(row, edits=[*row.edits, *(edit for edits, _ in patches.values() for edit in edits)])
    return _Point(number, layers, range(len(grid.layers)), {site: nudge for site, (_, nudge) in patches.items()}, row)


def _path(batch: Batch, number: int, steps: int) -> Iterator[_Point]:
    """Each site and window of layers on its own, at the middle of each step."""
    for place, layers in enumerate(map(batch.grid.span, batch.grid.layers)):
        for step in range(steps):
            for site in batch.grid.sites:
                edits, nudge = _partly_patched(batch, number, site, layers, (step + 0.5) / steps)
                if edits:
                    yield _Point(number, layers, [place], {site: nudge}, batch.trunks[number].branch(edits))


def _partly_patched(batch: Batch, number: int, site: str, layers: range, way: float) -> tuple[list[Edit], Slopes]:
    grid, positions = batch.grid, batch.trials[number].positions
    value = batch.sources[number].at(site, layers, positions)
    units = grid.width(site) if site in BY_HEAD or grid.units else 1
    nudge = torch.zeros(len(layers), len(positions), units, device=value.device, requires_grad=True)
    with torch.enable_grad():
        strength = way + (nudge[..., None] if site in BY_HEAD else nudge)
        return grid.edits(Cell(site, layers, positions, None), value, strength), nudge


def _differentiated(batch: Batch, points: Iterable[_Point]) -> Iterator[tuple[_Point, Tensor, dict[str, Slopes]]]:
    """Each point with its metric, and the slopes of that metric's mean in its nudges."""
    for some in memory.in_groups(points, lambda point: point.row.count, gradient_tokens(batch.grid.model)):
        metrics, slopes = _forward_and_back(batch, some)
        for point, metric in zip(some, metrics, strict=True):
            yield point, metric, {site: next(slopes) for site in point.nudges}


@torch.enable_grad()
@no_weight_gradients()
def _forward_and_back(batch: Batch, points: Sequence[_Point]) -> tuple[list[Tensor], Iterator[Slopes]]:
    model, rows = batch.grid.model, [point.row for point in points]
    metrics, means = list[Tensor](), list[Tensor]()
    outputs = forward(model, rows, recompute=_must_recompute(model, rows))
    for number, pairs in groupby(zip(points, outputs, strict=True), lambda pair: pair[0].trial):
        trial, finals = batch.trials[number], [output.final for _, output in pairs]
        finals = [final if len(final) == trial.base.last else batch.trunks[number].whole(final) for final in finals]
        measured = trial.measure(torch.stack(finals))
        metrics += measured.detach().unbind()
        means += [measured.reshape(len(finals), -1).float().mean(1).sum()] if trial.positions else []
    if not all(mean.requires_grad for mean in means):
        raise MechuqError("An estimate needs the metric's gradient: return a tensor, without .item() or .detach().")
    nudges = [nudge for point in points for nudge in point.nudges.values()]
    slopes = torch.autograd.grad(means, nudges, materialize_grads=True) if nudges else ()
    fetched = _on_cpu([*metrics, *slopes])
    return fetched[: len(metrics)], iter(fetched[len(metrics) :])


def _on_cpu(tensors: Sequence[Tensor]) -> list[Tensor]:
    """In one transfer, since each waits for the GPU."""
    flat = torch.cat([one.flatten().float().to(tensors[0].device) for one in tensors]).cpu()
    parts = flat.split([one.numel() for one in tensors])
    return [part.view(one.shape).clone() for part, one in zip(parts, tensors, strict=True)]


def _add_to_cells(sums: Tensor, grid: Grid, trial: Trial, point: _Point, slopes: dict[str, Slopes]) -> None:
    """Summed over the layers of each window, the tokens of each column, and the axes that the sweep lacks."""
    windows = [grid.span(grid.layers[place]) for place in point.serves]
    in_window = torch.tensor([[layer in window for layer in point.layers] for window in windows]).float()
    columns = torch.as_tensor(trial.columns[list(trial.positions)])
    for index, site in enumerate(grid.sites):
        if site not in slopes:
            continue
        by_token = torch.einsum("wl,lpu->wpu", in_window, slopes[site])
        found = torch.zeros(len(windows), len(grid.labels), by_token.shape[-1]).index_add_(1, columns, by_token)
        if grid.unit_axis and grid.units:
            lacking = max(0, max(grid.units) + 1 - found.shape[-1])  # at a site with fewer key heads
            found = torch.nn.functional.pad(found, (0, lacking))[..., list(grid.units)]
        else:
            found = found.sum(-1)
        if "position" not in grid.by:
            found = found.sum(1)
        elif grid.by[0] != "position":
            found = found.transpose(1, 2)
        sums[index, list(point.serves)] += found


def _splits(batch: Batch, trial: Trial, slopes: dict[str, Slopes]) -> tuple[Tensor, Tensor | None]:
    """The effects of whole layers by position, and those of attention by head."""
    model, sites = batch.grid.model, batch.grid.sites
    by_position = torch.zeros(len(sites), model.n_layers, trial.base.count)
    if not slopes:  # nothing is corrupted
        return by_position, torch.zeros(model.n_layers, model.width("z")) if "z" in batch.sites else None
    by_position[..., list(trial.positions)] = torch.stack([slopes[site].sum(-1) for site in sites])
    return by_position, slopes["z"].sum(1) if "z" in slopes else None
