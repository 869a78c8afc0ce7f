"""Patching to first order.

Every site is restored with a strength of zero, which changes nothing. The metric's gradient with respect to that
strength is (clean - corrupted activation) . its gradient there. So one pass forward and one back give every site, by
position and by head.
"""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from mechuq.engine import Past, Row, forward, memory
from mechuq.engine.projection import no_weight_gradients
from mechuq.hooks import Edit
from mechuq.model.model import Model
from mechuq.patching.experiment import CleanPass, Experiment, clean_passes
from mechuq.patching.result import Patch


def tokens_at_once(model: Model) -> int:
    fitting = memory.budget(model) // 4 // _kept_bytes(model)
    return min(fitting, memory.tokens_per_pass(model, is_fast=True, longest=0))


def must_recompute(model: Model, rows: Sequence[Row]) -> bool:
    """Whether a row is so long that each block is run again on the way back, to save memory at the cost of a pass."""
    most = tokens_at_once(model) if model.device.type == "cpu" else memory.budget(model) // _kept_bytes(model)
    return max(row.count for row in rows) > most


def _kept_bytes(model: Model) -> int:
    """About what autograd keeps for a token."""
    return model.n_layers * memory.working_bytes(model) + 3 * memory.site_bytes(model)


@torch.no_grad()
def patch_by_gradient(experiments: Sequence[Experiment], pasts: Sequence[Past]) -> list[Patch]:
    model, sites = experiments[0].model, list(experiments[0].sites)
    watched = list(dict.fromkeys([*sites, "z"] if "attn_out" in sites and model.has_site("z") else sites))
    cleans = clean_passes(experiments, pasts, watched)
    edits = [[_restoring(one, clean, site) for site in watched] for one, clean in zip(experiments, cleans, strict=True)]
    rows = [one.corrupted(past, *own) for one, past, own in zip(experiments, pasts, edits, strict=True)]
    with torch.enable_grad(), no_weight_gradients():
        outputs = forward(model, rows, recompute=must_recompute(model, rows))
        corrupt = [one.measure(output.final[None])[0] for one, output in zip(experiments, outputs, strict=True)]
        strengths = [torch.as_tensor(edit.strength) for own in edits for edit in own]
        gradients = iter(torch.autograd.grad([metric.mean() for metric in corrupt], strengths))
    return [
        _patch(one, clean, metric, {site: next(gradients)[..., 0] for site in watched})
        for one, clean, metric in zip(experiments, cleans, corrupt, strict=True)
    ]


def _restoring(experiment: Experiment, clean: CleanPass, site: str) -> Edit:
    values = clean.since(experiment.first_restored, site)
    strength = torch.zeros(*values.shape[:-1], 1, device=values.device, requires_grad=True)
    positions = range(experiment.first_restored, len(experiment.clean_ids))
    return Edit(site, experiment.layers, "set", values, positions, strength=strength)


def _patch(
    experiment: Experiment, clean: CleanPass, corrupt: Tensor, effects: dict[str, Float[Tensor, "layer pos ..."]]
) -> Patch:
    by_position = pad(torch.stack([effects[site] for site in experiment.sites]).cpu(), (experiment.first_restored, 0))
    by_head = effects["z"].sum(1).cpu() if "z" in effects else None
    clean_metric, corrupt_metric = (metric.detach().float().cpu() for metric in (clean.metric, corrupt))
    return Patch(clean_metric, corrupt_metric, None, by_position.sum(-1), by_position, by_head)
