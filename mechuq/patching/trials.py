"""A trial is one prompt under one draw of noise: the pass that is patched, and the source of its patches.

A batch of trials reads nothing twice:
1. The tokens before the first patched one are read once, and every later pass starts from their keys and values.
2. The source pass shares those tokens as far as they are its own, and is not made at all if the trial brings it.
3. The unpatched pass is recorded only for the methods that branch from it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq.engine import NO_PAST, Past, Row, forward, memory
from mechuq.engine.cache import common_length, copied, with_room
from mechuq.engine.model import Model
from mechuq.engine.projection import fixed_weights
from mechuq.engine.reading import shares_prefixes
from mechuq.engine.rows import BySite
from mechuq.metrics import Measure
from mechuq.patching.alignment import Columns
from mechuq.patching.branches import Trunk, recorded, trunks
from mechuq.patching.grid import Grid

_HELD = 3  # copies of each site: the source's, the unpatched pass's or its branches', and those inside a pass
_PASSES_WORTH_A_LAYOUT = 2
_TOKENS_WORTH_A_PASS = 32  # fewer are read with the tokens that follow, since each pass reads all the weights


@dataclass(frozen=True)
class SourcePass:
    """The pass that patches are taken from: its metric, and its activations after the first `skipped` tokens."""

    metric: Float[Tensor, "..."]
    by_site: BySite
    skipped: int = 0

    def at(self, site: str, layers: range, positions: Sequence[int]) -> Float[Tensor, "layer pos ..."]:
        values = self.by_site[site][layers.start : layers.stop]
        if isinstance(positions, range):  # a view, and not a copy
            return values[:, positions.start - self.skipped : positions.stop - self.skipped]
        return values[:, [at - self.skipped for at in positions]]

    def along(self, grid: Grid, base: BySite, length: int) -> "SourcePass":
        """With how far the grid's directions lie from those of the `base`: the last of a pass's `length` tokens."""
        assert grid.directions
        coordinates, layers, count = grid.directions.coordinates, list(grid.layers), base[grid.sites[0]].shape[1]
        by_site = {}
        for site in grid.sites:
            changes = coordinates(self.by_site[site][layers, -count:]) - coordinates(base[site][layers])
            by_site[site] = changes.new_zeros(max(layers) + 1, *changes.shape[1:])
            by_site[site][layers] = changes
        return SourcePass(self.metric, by_site, length - count)


@dataclass(frozen=True, eq=False)
class Trial:
    """A pass to patch.

    Attributes:
        base: The whole sequence that is patched.
        source: The one whose activations are patched in. For an ablation, a function from a site to its values.
        measure: The metric, as a function of final states.
        columns: Each token's column in the grid, or -1 if it is not patched.
        same: How many leading tokens are the same in both passes.
        past: The keys and values of some of the base's first tokens, if they are at hand.
        known: The source pass, if it is at hand. It is used if it holds all that is needed.
        counterparts: For each token, its position in a source of another length.
    """

    base: Row
    source: Row | Callable[[str], Float[Tensor, "layer pos ..."]]
    measure: Measure
    columns: Columns
    same: int = 0
    past: Past = NO_PAST
    known: SourcePass | None = None
    counterparts: Int[np.ndarray, " pos"] | None = None

    def aligned(self, by_site: BySite, skipped: int = 0) -> BySite:
        """The source's activations after the `skipped` tokens, at the positions of the pass that is patched."""
        if self.counterparts is None:
            return by_site
        return {site: values[:, (self.counterparts[skipped:] - skipped).tolist()] for site, values in by_site.items()}

    @cached_property
    def positions(self) -> Sequence[int]:
        """Those to patch, without the tokens at which that would change nothing."""
        listed = (self.same + np.flatnonzero(self.columns[self.same :] >= 0)).tolist()
        return range(listed[0], listed[-1] + 1) if listed and listed[-1] - listed[0] < len(listed) else listed

    @property
    def prompt_columns(self) -> Columns:
        """Without the tokens that a metric forces, which are patched together with the prompt's last."""
        return self.columns[: self.base.prompt_length]

    @property
    def first_patched(self) -> int:
        return self.positions[0] if self.positions else self.base.count


class Outcome(NamedTuple):
    """One trial's metric in its two passes, and each cell's patched metric minus `base`, all on the CPU.

    In a sweep by layer, the gradient method also splits the effects by position, and those of attention by head.
    """

    base: Float[Tensor, "..."]
    source: Float[Tensor, "..."]
    effects: Float[Tensor, "site layer ..."]
    position_effects: Float[Tensor, "site layer pos"] | None = None
    head_effects: Float[Tensor, "layer head"] | None = None


@dataclass(frozen=True, eq=False)
class Batch:
    """Trials that share their passes, each of which is made when a method first asks for it.

    `sites` are recorded of the source passes, and `budget` is in bytes for one pass.
    """

    grid: Grid
    trials: Sequence[Trial]
    sites: Sequence[str]
    budget: int | None = None

    @cached_property
    @torch.no_grad()
    def rows(self) -> list[Row]:
        """Each unpatched pass after the keys and values of its first tokens, which are neither patched nor measured."""
        model, bases = self.grid.model, [one.base for one in self.trials]
        # A hook may count positions, so it sees the whole sequence.
        starts = [
            0 if one.base.hooks else min(one.first_patched, one.base.count - one.base.last) for one in self.trials
        ]
        pasts = [one.past.first(start) for one, start in zip(self.trials, starts, strict=True)]
        if sum(starts) - sum(past.length for past in pasts) >= _TOKENS_WORTH_A_PASS and shares_prefixes(model):
            pasts = _read_on(model, bases, pasts, starts, self.budget)
        else:
            pasts = with_room(pasts, 0)[1]  # in one cache, or each later pass would copy them
        return [_after(one.base, past) for one, past in zip(self.trials, pasts, strict=True)]

    @cached_property
    @torch.no_grad()
    def sources(self) -> list[SourcePass]:
        found = {one: one.known for one in self.trials if one.known and self._suffices(one.known, one)}
        unread = {}
        for one, row in zip(self.trials, self.rows, strict=True):
            if not isinstance(one.source, Row):
                found[one] = SourcePass(torch.tensor(torch.nan), {site: one.source(site) for site in self.sites})
            elif one not in found:
                unread[one] = _after(one.source, row.past.first(one.same))
        outputs = recorded(self.grid.model, list(unread.values()), self.sites, self.budget)
        for (one, row), output in zip(unread.items(), outputs, strict=True):
            by_site = one.aligned(output.by_site, row.past.length)
            found[one] = SourcePass(one.measure(output.final[None])[0], by_site, row.past.length)
        if self.grid.directions:
            each = zip(self.trials, self.trunks, strict=True)
            return [found[one].along(self.grid, trunk.output.by_site, one.base.count) for one, trunk in each]
        return [found[one] for one in self.trials]

    @cached_property
    def trunks(self) -> list[Trunk]:
        """The unpatched passes, recorded for their branches."""
        starts_later = any(one.first_patched > row.past.length for one, row in zip(self.trials, self.rows, strict=True))
        sites = ("resid_pre", "attn_out") if self.skips_patched_mlps else self.grid.compared_sites
        keep = starts_later or "position" in self.grid.by or self.grid.path is not None
        return trunks(self.grid.model, self.rows, sites, self.budget, keep)

    @cached_property
    def skips_patched_mlps(self) -> bool:
        """Whether a layer's output is its recorded input and attention plus the patch, once its MLP is patched."""
        grid, bases = self.grid, [one.base for one in self.trials]
        patches_whole_mlps = "mlp_out" in grid.sites and grid.window == 1 and not grid.by and grid.units is None
        has_hooks = grid.model.has_user_hooks or any(base.hooks for base in bases)
        has_edits = grid.model.edits or any(edit.site != "embed" for base in bases for edit in base.edits)
        return patches_whole_mlps and not grid.path and grid.model.is_additive and not has_hooks and not has_edits

    def _suffices(self, known: SourcePass, trial: Trial) -> bool:
        return known.skipped <= trial.first_patched and {*self.sites} <= known.by_site.keys()


def batches(grid: Grid, trials: Sequence[Trial], sites: Sequence[str], budget: int | None) -> Iterator[Batch]:
    """As many trials at a time as memory holds."""
    further = len(grid.directions.vectors) * len(sites) if grid.directions else 0
    per_key = grid.width("pattern") if "pattern" in sites else 0

    def size(trial: Trial) -> float:
        """In tokens, to which patterns and the coordinates of directions add their share."""
        return trial.base.count * (1 + (further + per_key * trial.base.count) / len(sites) / grid.model.d_model)

    for some in memory.in_groups(trials, size, tokens_held(grid.model, [*sites, *grid.compared_sites])):
        yield Batch(grid, some, sites, budget)


def tokens_held(model: Model, sites: Sequence[str]) -> int:
    """How many tokens a batch may have, if these sites are recorded."""
    held = sum(memory.site_bytes(model, site) for site in [*sites, "resid_post"])
    return memory.budget(model) // 2 // (_HELD * held + memory.cache_bytes(model))


def same_tokens(model: Model, clean: Row, corrupt: Row, counterparts: Int[np.ndarray, " pos"] | None = None) -> int:
    """How many leading tokens the corruption leaves as they are. A hook might change them all."""
    if corrupt.hooks or not shares_prefixes(model):
        return 0
    ends = [common_length(clean.ids, corrupt.ids), *(edit.positions[0] for edit in corrupt.edits)]  # type: ignore[index]
    if counterparts is not None:  # a token whose counterpart lies elsewhere is patched, and that one is recorded
        ends += [min(at, other) for at, other in enumerate(counterparts.tolist()) if at != other]
    return min(ends)


def weights_laid_out(grid: Grid, trials: Sequence[Trial], method: str) -> AbstractContextManager[None]:
    """`fixed_weights`, if the trials take enough passes to pay for it, and have no hook that might edit a weight."""
    rows = 1 if method == "gradient" else math.prod(grid.shape)
    tokens = rows * sum(trial.base.count - trial.first_patched for trial in trials)
    tokens //= 2 if "position" in grid.by else 1  # whose branches start halfway, on average
    has_hooks = any(isinstance(row, Row) and row.hooks for trial in trials for row in (trial.base, trial.source))
    is_long = tokens > _PASSES_WORTH_A_LAYOUT * memory.tokens_per_pass(grid.model, True, 0)
    return fixed_weights() if is_long and not has_hooks else nullcontext()


def _after(whole: Row, past: Past) -> Row:
    return replace(whole, ids=whole.ids[past.length :], past=past)


def _read_on(
    model: Model, wholes: Sequence[Row], pasts: Sequence[Past], ends: Sequence[int], budget: int | None
) -> list[Past]:
    """Each past, extended by its sequence up to an end, and all in one cache."""
    gaps = [end - past.length for end, past in zip(ends, pasts, strict=True)]
    cache, pasts = copied(pasts, sum(gaps))  # theirs may have been made in inference mode, and be read-only
    afters = [cache.extend(past, gap) if gap else past for past, gap in zip(pasts, gaps, strict=True)]
    rows = [
        replace(whole, ids=whole.ids[past.length : after.length], past=past, after=after, last=1)
        for whole, past, after in zip(wholes, pasts, afters, strict=True)
        if after is not past
    ]
    forward(model, rows, memory=budget)
    return afters
