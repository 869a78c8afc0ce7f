"""Estimates of every cell of a sweep, from a few passes forward and back.

A patch has a strength, from 0 (none) to 1 (whole). The metric's slope in the strength of one cell, at 0, is that
cell's effect to first order. Integrated gradients move all the cells of one layer together from 0 to 1, and average
their slopes on the way. They so see through the saturation that hides an effect from one gradient.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechuq.engine import Row, forward, memory
from mechuq.engine.projection import no_weight_gradients
from mechuq.errors import MechuqError
from mechuq.hooks import Edit
from mechuq.hooks.sites import BY_HEAD
from mechuq.patching import gradient
from mechuq.patching.grid import Grid, width
from mechuq.patching.trials import Started


class _Point(NamedTuple):
    """A pass with one site's `layers` patched part of the way. `nudge` is a zero that is added to the strength."""

    trial: int
    site: int
    layers: range
    serves: Sequence[int]
    positions: list[int]
    nudge: Float[Tensor, "layer pos unit"]
    row: Row


def estimated_effects(grid: Grid, group: Sequence[Started], steps: int) -> Float[Tensor, "trial site layer ..."]:
    """Of the metric's mean, by integrated gradients in so many steps. With no steps, by one gradient."""
    effects = torch.zeros(len(group), *grid.shape)
    points = (point for number, start in enumerate(group) for point in _points(grid, number, start, steps))
    for some in memory.in_groups(points, lambda point: point.row.count, gradient.tokens_at_once(grid.model)):
        for point, slopes in zip(some, _slopes(grid, group, some), strict=True):
            for index in point.serves:
                window, first = grid.span(grid.layers[index]), point.layers.start
                summed = slopes[window.start - first : window.stop - first].sum(0)
                effects[point.trial, point.site, index] += _by_cell(grid, group[point.trial], point, summed)
    return effects / max(1, steps) / torch.stack([grid.passes(start.trial.columns) for start in group])


def _points(grid: Grid, number: int, start: Started, steps: int) -> Iterator[_Point]:
    positions = [at for at in np.flatnonzero(start.trial.columns >= 0).tolist() if at >= start.trial.same]
    windows = [grid.span(layer) for layer in grid.layers]
    if steps:
        plan = [
            (window, [index], (step + 0.5) / steps) for index, window in enumerate(windows) for step in range(steps)
        ]
    else:
        every = range(min(window.start for window in windows), max(window.stop for window in windows))
        plan = [(every, list(range(len(windows))), 0.0)]
    for layers, serves, way in plan if positions else ():
        for index, site in enumerate(grid.sites):
            value = start.donor[site][layers.start : layers.stop, positions]
            units = 1 if grid.units is None else width(grid.model, site)
            nudge = torch.zeros(len(layers), len(positions), units, requires_grad=True)
            with torch.enable_grad():
                strength = (way + (nudge[..., None] if site in BY_HEAD else nudge)) * grid.mask(site)
            row = start.trunk.branch([Edit(site, layers, "set", value, positions, strength=strength)])
            yield _Point(number, index, layers, serves, positions, nudge, row)


def _slopes(grid: Grid, group: Sequence[Started], points: Sequence[_Point]) -> Sequence[Tensor]:
    rows = [point.row for point in points]
    with torch.enable_grad(), no_weight_gradients():
        outputs = forward(grid.model, rows, recompute=gradient.must_recompute(grid.model, rows))
        metrics = []
        for number in dict.fromkeys(point.trial for point in points):
            own = [output.final for point, output in zip(points, outputs, strict=True) if point.trial == number]
            states = torch.stack([group[number].trunk.whole(final) for final in own])
            metrics.append(group[number].trial.measure(states).reshape(len(own), -1).mean(1).sum())
        if not all(metric.requires_grad for metric in metrics):
            raise MechuqError("An estimate needs the metric's gradient: return a tensor, without .item() or .detach().")
        return torch.autograd.grad(metrics, [point.nudge for point in points], materialize_grads=True)


def _by_cell(grid: Grid, start: Started, point: _Point, slopes: Float[Tensor, "pos unit"]) -> Tensor:
    """Summed over the tokens of each column, and over the axes that the sweep lacks."""
    columns = torch.as_tensor(start.trial.columns[point.positions])
    found = torch.zeros(len(grid.alignment.labels), slopes.shape[1]).index_add_(0, columns, slopes)
    if grid.unit_axis and grid.units:
        found = torch.nn.functional.pad(found, (0, max(0, max(grid.units) + 1 - found.shape[1])))[:, list(grid.units)]
    else:
        found = found.sum(1)
    if "position" not in grid.by:
        return found.sum(0)
    return found if grid.by[0] == "position" else found.T
