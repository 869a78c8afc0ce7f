"""Exact patching, with no pass that repeats another's work.

1. The prefix that all passes share is read once, and the clean pass is that of generation where there is one.
2. If only the last positions are restored, all branches also share the corrupted pass before them.
3. The corrupted pass is recorded.
4. Each restoration is a branch, which equals the corrupted pass below its layer, and so joins the batch there.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from einops import rearrange

from mechuq.engine import Entry, Output, Past, Record, Row, forward, memory
from mechuq.engine.cache import copied
from mechuq.engine.prefix import shares_prefixes
from mechuq.engine.projection import fixed_weights
from mechuq.hooks import Edit
from mechuq.model.model import Model
from mechuq.patching.experiment import CleanPass, Experiment, clean_passes
from mechuq.patching.result import Patch

_RECORDED = ("resid_pre", "attn_out", "resid_post")
_HELD_SITES = 7  # those, the clean pass's two, and the entries of branches with their copy in a pass
# The rows of a pass join it at about the same layer if there are several passes. More only delay the first result.
_CPU_PASSES, _GPU_PASSES = 8, 16
_PASSES_WORTH_A_LAYOUT = 2


def tokens_at_once(model: Model) -> int:
    passes = _CPU_PASSES if model.device.type == "cpu" else _GPU_PASSES
    enough = passes * memory.tokens_per_pass(model, is_fast=True, longest=0) // (2 * model.n_layers)
    return min(enough, memory.budget(model) // 2 // (_HELD_SITES * memory.site_bytes(model)))


@torch.no_grad()
def patch_exactly(experiments: Sequence[Experiment], pasts: Sequence[Past], budget: int | None = None) -> list[Patch]:
    model, sites = experiments[0].model, experiments[0].sites
    cleans = clean_passes(experiments, pasts, sites)
    pasts = _up_to_the_restored(experiments, pasts)
    rows = [experiment.corrupted(past) for experiment, past in zip(experiments, pasts, strict=True)]
    corrupted = forward(model, rows, Record(sites=_RECORDED), budget)
    branches = [row for parts in zip(experiments, pasts, cleans, corrupted, strict=True) for row in _branches(*parts)]
    is_long = sum(row.count for row in branches) > _PASSES_WORTH_A_LAYOUT * memory.tokens_per_pass(model, True, 0)
    with fixed_weights() if is_long and not experiments[0].hooks else nullcontext():  # a hook may edit a weight
        finals = [output.final for output in forward(model, branches, memory=budget)]

    count = len(sites) * model.n_layers
    measured = [
        experiment.measure(torch.stack([own.final, *finals[index * count : (index + 1) * count]]))
        for index, (experiment, own) in enumerate(zip(experiments, corrupted, strict=True))
    ]
    return [
        Patch.from_passes(
            clean.metric, found[0], rearrange(found[1:], "(site layer) ... -> site layer ...", site=len(sites))
        )
        for clean, found in zip(cleans, measured, strict=True)
    ]


def _up_to_the_restored(experiments: Sequence[Experiment], pasts: Sequence[Past]) -> Sequence[Past]:
    """Each past, extended by the corrupted pass over the tokens that are never restored."""
    model = experiments[0].model
    gaps = [0 if one.hooks else one.first_restored - past.length for one, past in zip(experiments, pasts, strict=True)]
    if not (any(gaps) and shares_prefixes(model)):
        return pasts
    cache, pasts = copied(pasts, sum(gaps))  # theirs may have been made in inference mode, and be read-only
    afters = [cache.extend(past, gap) for past, gap in zip(pasts, gaps, strict=True)]
    rows = [
        Row(one.corrupt_ids[past.length : after.length], past, after, one.noise_edits)
        for one, past, after in zip(experiments, pasts, afters, strict=True)
        if after.length > past.length
    ]
    forward(model, rows)
    return afters


def _branches(experiment: Experiment, past: Past, clean: CleanPass, corrupted: Output) -> Iterator[Row]:
    """By site, and then by layer."""
    model, first, plain = experiment.model, experiment.first_restored, experiment.corrupted(past)
    below = corrupted.by_site["resid_post"].unbind()
    is_undisturbed = not (experiment.hooks or model.edits or model.has_user_hooks)
    for site in experiment.sites:
        values = clean.since(first, site)
        # With its MLP restored everywhere, a layer's output is known, and the branch can join above it.
        known = None
        if site == "mlp_out" and first == past.length and is_undisturbed:
            known = (corrupted.by_site["resid_pre"] + corrupted.by_site["attn_out"]).add_(values).unbind()
        for layer, value in enumerate(values):
            entry = Entry(layer + 1, known[layer]) if known else Entry(layer, below[layer - 1]) if layer else None
            yield replace(plain, edits=[*plain.edits, Edit.restore(site, layer, value, first)], entry=entry)
