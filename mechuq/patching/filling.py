"""Filling a sweep's grid by the method that is asked for, a group of trials at a time."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from mechuq.errors import MechuqError
from mechuq.patching.cells import effects_one_by_one, exact_effects
from mechuq.patching.estimates import estimated_effects
from mechuq.patching.grid import Grid
from mechuq.patching.result import Patch
from mechuq.patching.screening import Budget, Places, Screening
from mechuq.patching.trials import Started, Trial, started

Each = Float[Tensor, "trial site layer ..."]


def fill(grid: Grid, trials: Sequence[Trial], method: str, direction: str, share: float, memory: int | None) -> Patch:
    groups, screening = _Groups(grid, trials, memory), None
    exact = torch.full(grid.shape, method != "gradient")
    if method == "gradient":
        each = groups.map(partial(estimated_effects, grid, steps=0))
    elif method == "screened":
        each, exact, screening = _screened(grid, groups, Budget.of(grid, trials, share), memory)
    else:
        work = effects_one_by_one if method == "reference" else partial(exact_effects, budget=memory)
        each = groups.map(partial(work, grid, wanted=list(np.ndindex(grid.shape)))).unflatten(1, grid.shape)
    bases, others = (_joined([value[None] for value in values]) for values in (groups.metrics, groups.others))
    is_there = torch.stack([grid.passes(trial.columns) > 0 for trial in trials])
    if not bases.isfinite().all() or not each[is_there].isfinite().all():
        raise MechuqError(f"The metric is not finite in {grid.model.dtype}: try a wider dtype, or another metric.")

    def by_cell(values: Float[Tensor, "trial ..."]) -> Float[Tensor, "site layer ..."]:
        """The mean over the trials that have each cell."""
        values = values if each.ndim > is_there.ndim else values.reshape(len(values), -1).mean(1)
        weights = is_there.float() / is_there.sum(0)
        return torch.tensordot(weights, values, dims=([0], [0]))

    base, other, effects = bases.mean(0), others.mean(0), each.nanmean(0)
    return Patch(
        clean=other if direction == "restore" else base,
        corrupt=base if direction == "restore" else other,
        restored=None if method == "gradient" else effects + by_cell(bases),
        effects=effects,
        sites=grid.sites,
        axes=grid.axes,
        exact=exact,
        each=each.unflatten(0, (len(grid.alignment.columns), -1)),
        gaps=by_cell(others.nan_to_num() - bases),
        direction=direction,
        screening=screening,
    )


class _Groups:
    """Trials as memory holds them. If it holds all, their two passes are made only once."""

    def __init__(self, grid: Grid, trials: Sequence[Trial], memory: int | None) -> None:
        self._start, self._count = partial(started, grid.model, trials, grid.sites, memory), len(trials)
        self._all: list[Started] | None = None
        self.metrics: list[Tensor] = []
        self.others: list[Tensor] = []

    def map(self, work: Callable[[Sequence[Started]], Tensor]) -> Tensor:
        found, self.metrics, self.others = [], [], []
        groups: Iterable[list[Started]] = [self._all] if self._all else self._start()
        with tqdm(desc="Patching", total=self._count, unit="trial", delay=10, leave=False) as progress:
            for group in groups:
                self._all = group if len(group) == self._count else None
                self.metrics += [start.metric for start in group]
                self.others += [start.other for start in group]
                _joined([metric[None] for metric in self.metrics])  # refuses a metric of many shapes before the work
                found.append(work(group))
                progress.update(len(group))
        return _joined(found)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    if len({part.shape[1:] for part in parts}) > 1:
        raise MechuqError("The metric has another shape for each prompt: make it one number, or give `last`.")
    return torch.cat(list(parts))


def _screened(grid: Grid, groups: _Groups, budget: Budget, memory: int | None) -> tuple[Each, Tensor, Screening]:
    each = groups.map(partial(estimated_effects, grid, steps=budget.steps))
    estimates = each.nanmean(0).flatten()
    slopes = groups.map(partial(estimated_effects, grid, steps=0)).nanmean(0).flatten()
    largest, sampled = budget.chosen(torch.maximum(estimates.abs(), slopes.abs()).numpy())
    places: Places = np.concatenate([largest, sampled])
    exact = torch.as_tensor(budget.costs == 0)
    if len(places):
        wanted = [tuple(index) for index in np.transpose(np.unravel_index(places, grid.shape)).tolist()]
        found = groups.map(partial(exact_effects, grid, wanted=wanted, budget=memory))
        each.flatten(1)[:, places] = found.reshape(len(found), len(places), -1).mean(-1)
        exact.view(-1)[places] = True
    true = each.nanmean(0).flatten()[sampled]
    errors = (estimates[sampled] - true).abs()
    sizes = [float(errors.mean()), float(errors.max()), float(true.abs().max())] if len(sampled) else [0.0] * 3
    return each, exact, Screening(budget.steps, len(largest), len(sampled), *sizes)
