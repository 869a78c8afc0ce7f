"""Choosing which cells of a large sweep to compute exactly.

1. Estimate every cell by integrated gradients, in as many steps as a third of the budget pays for.
2. Rank cells by that or by the plain gradient, whichever is larger: each misses some cells that the other sees.
3. Spend the rest of the budget on the first of them, and on a random sample of the others.
4. Compute both exactly. The sample shows how far off the estimates are.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechuq.patching.estimates import gradient_effects, integrated_effects
from mechuq.patching.exact import exact_effects
from mechuq.patching.grid import Grid
from mechuq.patching.trials import Batch, Outcome, Trial

SAMPLE = 20
_MOST_STEPS = 8
_FORWARD_AND_BACK = 3  # in forward passes: the way back is slower on a CPU, though no weight gets a gradient
Places = Int[np.ndarray, " cell"]
Method = Callable[[Batch], list[Outcome]]


@dataclass(frozen=True)
class Screening:
    """How a screened sweep went. Errors and effects are in the metric's units.

    Attributes:
        steps: Of the integrated gradients.
        largest: How many cells were computed exactly for the size of their estimates.
        sampled: How many of the others were, at random.
        mean_error: The mean distance between estimate and exact effect, in that sample.
        largest_error: The largest such distance.
        largest_sampled: The largest exact effect in the sample, by size.
    """

    steps: int
    largest: int
    sampled: int
    mean_error: float
    largest_error: float
    largest_sampled: float

    def __str__(self) -> str:
        exact = f"{self.largest + self.sampled:,} cells were computed exactly."
        if not self.sampled:
            return exact
        off = f"off by {self.mean_error:.2g} on average, and by {self.largest_error:.2g} at most"
        return f"{exact} On {self.sampled} random ones, the estimate was {off}."


@dataclass(frozen=True)
class Budget:
    """Costs are in tokens times layers, summed over trials. A cell that costs nothing has no effect."""

    costs: Float[np.ndarray, "site layer ..."]
    steps: int
    left: float

    @classmethod
    def of(cls, grid: Grid, trials: Sequence[Trial], share: float) -> "Budget":
        depths = np.array([grid.model.n_layers - grid.span(layer).start for layer in grid.layers])
        by_column, whole = np.zeros(len(grid.labels)), 0
        for trial in trials:
            positions = np.array([at for at in trial.positions if at < len(trial.prompt_columns)], dtype=int)
            np.add.at(by_column, trial.columns[positions], trial.base.count - positions)
            whole += trial.base.count - positions[0] if len(positions) else 0
        tokens = grid.along("position", by_column) if "position" in grid.by else whole
        costs = grid.exists * grid.along("layer", depths) * tokens
        step = _FORWARD_AND_BACK * whole * depths.sum() * len(grid.sites)
        passes = 2 * grid.model.n_layers * sum(trial.base.count for trial in trials)
        allowed = share * costs.sum() - passes - _FORWARD_AND_BACK * whole * depths.max() * len(grid.sites)
        steps = int(np.clip(allowed / 3 // max(step, 1), 1, _MOST_STEPS))
        return cls(costs, steps, allowed - steps * step)

    def chosen(self, sizes: Float[np.ndarray, " cell"]) -> tuple[Places, Places]:
        """The flat places of the largest cells, at least `SAMPLE` of them, and of a sample of the others."""
        costs = self.costs.ravel()
        order = np.argsort(-np.nan_to_num(sizes), kind="stable")
        order = order[costs[order] > 0]
        left = self.left - SAMPLE * costs[order].sum() / max(1, len(order))
        largest, others = np.split(order, [max(SAMPLE, np.searchsorted(costs[order].cumsum(), left, side="right"))])
        return largest, np.random.default_rng(0).permutation(others)[:SAMPLE]


def screened_effects(
    over_trials: Callable[[Method], list[Outcome]], budget: Budget, exactly: Callable[[], AbstractContextManager[None]]
) -> tuple[list[Outcome], Bool[Tensor, "site layer ..."], Screening]:
    """Each trial's effects, which cells are exact, and how far off the others are. All are of the metric's mean.

    The exact ones are computed inside `exactly()`.
    """
    outcomes = over_trials(partial(integrated_effects, steps=budget.steps))
    estimates, slopes = _mean(outcomes), _mean(over_trials(gradient_effects))
    largest, sampled = budget.chosen(torch.maximum(estimates.abs(), slopes.abs()).numpy())
    places, exact = np.concatenate([largest, sampled]), torch.as_tensor(budget.costs == 0)
    if len(places):
        wanted = [tuple(index) for index in np.transpose(np.unravel_index(places, exact.shape)).tolist()]
        with exactly():
            patched = over_trials(partial(exact_effects, wanted=wanted))
        for outcome, found in zip(outcomes, patched, strict=True):
            outcome.effects.view(-1)[places] = found.effects.reshape(len(places), -1).mean(-1)
        outcomes = [found._replace(effects=own.effects) for own, found in zip(outcomes, patched, strict=True)]
        exact.view(-1)[places] = True
    true = _mean(outcomes)[sampled]
    errors = (estimates[sampled] - true).abs()
    sizes = [float(errors.mean()), float(errors.max()), float(true.abs().max())] if len(sampled) else [0.0] * 3
    return outcomes, exact, Screening(budget.steps, len(largest), len(sampled), *sizes)


def _mean(outcomes: Sequence[Outcome]) -> Float[Tensor, " cell"]:
    return torch.stack([outcome.effects for outcome in outcomes]).nanmean(0).flatten()
