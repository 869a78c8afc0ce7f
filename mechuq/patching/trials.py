"""A trial is one prompt under one draw of noise: the pass that is patched, and where the patches come from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechuq.data import seed_for
from mechuq.engine import Record, Row, forward, memory
from mechuq.engine.cache import common_length
from mechuq.engine.prefix import shares_prefixes
from mechuq.engine.rows import BySite
from mechuq.errors import MechuqError
from mechuq.hooks import Edit
from mechuq.model.model import Model
from mechuq.patching.alignment import Alignment, Columns
from mechuq.patching.branches import Trunk, trunks
from mechuq.patching.experiment import Measure
from mechuq.patching.metrics import Metric
from mechuq.patching.noise import Noise
from mechuq.patching.prompts import Tokens, tokenised

_HELD = 3  # of each site: the trunk's, the donor's, and their copies in passes


@dataclass(frozen=True, eq=False)
class Trial:
    """`base` is patched with the activations of `donor`, or with `fixed` ones. Their first `same` tokens agree."""

    base: Row
    donor: Row | None
    measure: Measure
    columns: Columns
    same: int = 0
    fixed: Callable[[str], Float[Tensor, "layer pos ..."]] | None = None


@dataclass(frozen=True, eq=False)
class Started:
    """A trial whose two passes have been made. `other` is the donor's metric."""

    trial: Trial
    trunk: Trunk
    donor: BySite
    metric: Tensor
    other: Tensor


def is_hooks(corrupt: Any) -> bool:
    return isinstance(corrupt, list | tuple) and all(isinstance(one, tuple) and callable(one[-1]) for one in corrupt)


def corrupted(model: Model, prompts: Sequence[Tokens], corrupt: Any) -> list[list[Row]]:
    """For each prompt, its corrupted pass under each draw."""
    if isinstance(corrupt, Noise):
        return [list(_noised(model, prompt, corrupt, index)) for index, prompt in enumerate(prompts)]
    if is_hooks(corrupt):
        if late := [name for name, _ in corrupt if str(name).startswith(("ln_final", "unembed", "hook_unembed"))]:
            raise MechuqError(f"{late[0]} comes after every layer, so no restoration could undo a hook there.")
        return [[Row(prompt.ids, hooks=corrupt)] for prompt in prompts]
    others = tokenised(model, corrupt, "corrupt")
    if len(others) != len(prompts):
        raise MechuqError(
            f"There are {len(prompts)} clean prompts and {len(others)} corrupted ones: they must pair up."
        )
    for number, (prompt, other) in enumerate(zip(prompts, others, strict=True), 1):
        if len(other.ids) != len(prompt.ids):
            which = f" of pair {number}" if len(prompts) > 1 else ""
            raise MechuqError(
                f"The corrupted sequence{which} has {len(other.ids)} tokens and the clean one {len(prompt.ids)}: "
                "they must match."
            )
    return [[Row(other.ids)] for other in others]


def _noised(model: Model, prompt: Tokens, noise: Noise, index: int) -> Iterator[Row]:
    if noise.on is None and noise.span in ("context", "question"):
        raise MechuqError(f"These prompts have no {noise.span}: say where the noise goes, as in Noise(on='subject').")
    mask = prompt.mask(noise.on)
    first, last = mask.nonzero()[[0, -1], 0].tolist()
    for draw in replace(noise, seed=seed_for(noise.seed, str(index)) if index else noise.seed).draw(model, mask):
        yield Row(prompt.ids, edits=[Edit.noise(draw[first : last + 1].clone(), first)])


def same_tokens(model: Model, clean: Row, corrupt: Row) -> int:
    if corrupt.hooks or not shares_prefixes(model):
        return 0
    return min([common_length(clean.ids, corrupt.ids), *(edit.positions[0] for edit in corrupt.edits)])  # type: ignore[index]


def measures(model: Model, metric: Any, cleans: Sequence[Row]) -> list[Measure]:
    """For each prompt, the metric as a function of final states."""
    if isinstance(metric, Metric):
        with torch.no_grad():
            finals = [output.final for output in forward(model, cleans)] if metric.reads_clean else [None] * len(cleans)
        return [_ready(model, metric, metric.ids(model, index, len(cleans)), own) for index, own in enumerate(finals)]
    functions = metric if isinstance(metric, list | tuple) else [metric] * len(cleans)
    if len(functions) != len(cleans) or not all(map(callable, functions)):
        raise MechuqError("The metric must be one of mechuq.metrics, a function of logits, or one for each prompt.")
    return [_of_each_pass(model, function) for function in functions]


def _ready(model: Model, metric: Metric, ids: Sequence[int], clean: Tensor | None) -> Measure:
    def measure(states: Float[Tensor, "row last d_model"]) -> Float[Tensor, " row"]:
        target = None if clean is None else model.readout(clean[None, -1:])[0].detach()
        chunks = states[None, :, -1].split(model.readout_chunk, dim=1)
        return torch.cat([metric.formula(model.readout(chunk)[0], target, *ids) for chunk in chunks])

    return measure


def _of_each_pass(model: Model, metric: Callable[[Tensor], Tensor]) -> Measure:
    def measure(states: Float[Tensor, "row last d_model"]) -> Float[Tensor, "row ..."]:
        chunks = states.split(max(1, model.readout_chunk // states.shape[1]))
        # Cloned, since a metric that only indexes would keep all the logits alive.
        return torch.stack([torch.as_tensor(metric(row[None])).clone() for c in chunks for row in model.readout(c)])

    return measure


def mean_columns(alignment: Alignment) -> list[Columns]:
    """The tokens that share a mean: a column's, or all of a lone prompt's. First tokens are huge, and stay apart."""
    alike = alignment.columns if len(alignment.columns) > 1 else [np.zeros_like(alignment.columns[0])]
    return [np.append(0, 1 + columns[1:]) for columns in alike]


@torch.no_grad()
def mean_activations(
    model: Model, rows: Sequence[Row], columns: Sequence[Columns], sites: Sequence[str]
) -> dict[str, Float[Tensor, "layer column ..."]]:
    """`rows` go prompt by prompt, and `columns` are each prompt's."""
    by_row = [own for own in columns for _ in range(len(rows) // len(columns))]
    sizes, means = torch.as_tensor(np.bincount(np.concatenate(by_row))), dict[str, Tensor]()
    pairs = zip(rows, map(torch.as_tensor, by_row), strict=True)
    for some in memory.in_groups(pairs, lambda pair: pair[0].count, _tokens_at_once(model, sites)):
        for (_, own), output in zip(some, forward(model, [row for row, _ in some], Record(sites=sites)), strict=True):
            for site, values in output.by_site.items():
                shares = values.float() / sizes[own].to(values.device).view(-1, *[1] * (values.ndim - 2))
                total = means.setdefault(site, shares.new_zeros(len(values), len(sizes), *values.shape[2:]))
                total.index_add_(1, own.to(values.device), shares)
    return means


def started(model: Model, trials: Sequence[Trial], sites: Sequence[str], budget: int | None) -> Iterator[list[Started]]:
    """As many trials at a time as memory holds."""
    for some in memory.in_groups(trials, lambda trial: trial.base.count, _tokens_at_once(model, sites)):
        with torch.no_grad():
            bases = trunks(model, [trial.base for trial in some], sites, budget)
            donors = forward(model, [trial.donor for trial in some if trial.donor], Record(sites=sites), budget)
            group = []
            for index, (trial, trunk) in enumerate(zip(some, bases, strict=True)):
                metric = trial.measure(trunk.output.final[None])[0].float().cpu()
                if donors:
                    donor, other = donors[index].by_site, trial.measure(donors[index].final[None])[0].float().cpu()
                else:
                    own = trunk.output.by_site
                    donor = {site: trial.fixed(site) if trial.fixed else torch.zeros_like(own[site]) for site in sites}
                    other = torch.full_like(metric, torch.nan)
                group.append(Started(trial, trunk, donor, metric, other))
        yield group


def _tokens_at_once(model: Model, sites: Sequence[str]) -> int:
    per_token = _HELD * sum(memory.site_bytes(model, site) for site in [*sites, "resid_post"]) + memory.cache_bytes(
        model
    )
    return memory.budget(model) // 2 // per_token
