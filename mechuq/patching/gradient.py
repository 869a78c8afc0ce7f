"""Patching to first order: (clean - corrupted activation) . the metric's gradient, taken at the corrupted pass.

Two forward passes and one backward pass give every site, and split each by position and by head for nothing more.
"""

from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from mechuq import hooks
from mechuq.hooks import hook_name
from mechuq.model import PrefixCache
from mechuq.model.devices import stack_on_cpu
from mechuq.patching.experiment import Experiment, Patch


@torch.no_grad()
def patch_by_gradient(experiment: Experiment, prefix: PrefixCache) -> Patch:
    layers, sites, total = experiment.layers, list(experiment.sites), len(experiment.clean_ids)
    by_head = "attn_out" in sites and experiment.model.has_site("z")
    watched = sites + ["z"] * by_head
    past = experiment.shared_past(prefix)
    clean = experiment.clean_pass(watched, past)
    corrupted: dict[str, Tensor] = {}

    def watch(activation: Tensor, hook: object, name: str) -> Tensor:
        # A tensor of its own in the graph: the same one may also feed a path that restoring would not change.
        corrupted[name] = activation.view_as(activation) if activation.requires_grad else activation.clone()
        return corrupted[name].requires_grad_()

    names = dict.fromkeys(hook_name(site, layer) for layer in layers for site in watched)
    watching: list[hooks.Hook] = [(name, partial(watch, name=name)) for name in names]
    with torch.enable_grad():
        corrupt = experiment.measure(
            experiment.states(experiment.corrupt_ids, experiment.corruption(past) + watching, past)
        )
        gradients = dict(zip(corrupted, torch.autograd.grad(corrupt.mean(), [*corrupted.values()]), strict=True))

    def effect(site: str, layer: int) -> Float[Tensor, "restored ..."]:
        name = hook_name(site, layer)
        change = clean.activations[name][0, -corrupted[name].shape[1] :].float() - corrupted[name][0]
        return (change * gradients[name][0])[experiment.positions].sum(-1)

    effects = (effect(site, layer) for site in sites for layer in layers)
    by_position = stack_on_cpu(pad(e, (total - len(e), 0)) for e in effects).unflatten(0, (len(sites), -1))
    heads = stack_on_cpu(effect("z", layer).sum(0) for layer in layers) if by_head else None
    return Patch(
        clean.metric.float().cpu(), corrupt[0].detach().float().cpu(), None, by_position.sum(-1), by_position, heads
    )
