"""Patching to first order: (clean - corrupted activation) . the metric's gradient, taken at the corrupted pass.

Two forward passes and one backward pass give every site, and split each by position and by head for nothing more.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from mechuq import hooks
from mechuq.hooks import hook_name
from mechuq.model import PrefixCache
from mechuq.patching.experiment import Experiment, Patch


@torch.no_grad()
def patch_by_gradient(experiment: Experiment, prefix: PrefixCache) -> Patch:
    layers, sites, total = experiment.layers, list(experiment.sites), len(experiment.clean_ids)
    by_head = "attn_out" in sites and experiment.model.has_site("z")
    watched = sites + ["z"] * by_head
    past = experiment.shared_past(prefix)
    activations: dict[str, Tensor] = {}
    clean = experiment.measure(
        experiment.states(experiment.clean_ids, hooks.record(activations, layers, watched), past)
    )

    corrupted: dict[str, Tensor] = {}

    def watch(activation: Tensor, hook: object, name: str) -> Tensor:
        # A tensor of its own in the graph: the same one may also feed a path that restoring would not change.
        corrupted[name] = activation.view_as(activation) if activation.requires_grad else activation.clone()
        return corrupted[name].requires_grad_()

    watching: list[hooks.Hook] = [(name, partial(watch, name=name)) for name in activations]
    with torch.enable_grad():
        corrupt = experiment.measure(
            experiment.states(experiment.corrupt_ids, experiment.corruption(past) + watching, past)
        )
        gradients = torch.autograd.grad(corrupt.mean(), list(corrupted.values()))

    # Each is [position] or [position, head], for as many last positions as are restored.
    effects = {
        name: ((activations[name] - value).float() * gradient.float())[0, experiment.positions].sum(-1).cpu()
        for (name, value), gradient in zip(corrupted.items(), gradients, strict=True)
    }

    def at(site: str) -> list[Tensor]:
        return [effects[hook_name(site, layer)] for layer in layers]

    by_position = torch.stack([torch.stack([pad(e, (total - len(e), 0)) for e in at(site)]) for site in sites])
    heads = torch.stack([effect.sum(0) for effect in at("z")]) if by_head else None
    return Patch(
        clean[0].float().cpu(), corrupt[0].detach().float().cpu(), None, by_position.sum(-1), by_position, heads
    )
