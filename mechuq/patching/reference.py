"""The plain loop: a whole pass through TransformerLens for each site. Every faster path is tested against it."""

from collections.abc import Callable

import torch
from torch import Tensor

from mechuq import hooks
from mechuq.hooks.sites import for_a_hook
from mechuq.patching.experiment import Experiment
from mechuq.patching.result import Patch


@torch.no_grad()
def patch_one_by_one(experiment: Experiment) -> Patch:
    def run(ids: Tensor, extra: list[hooks.Hook]) -> Tensor:
        return experiment.measure(experiment.model.plain_states(ids, extra)[:, -experiment.last :])[0]

    activations: dict[str, Tensor] = {}
    positions = slice(-experiment.last if experiment.only_last else None, None)
    noise = [] if experiment.noise is None else hooks.noise(experiment.noise)
    corruption = noise + [(name, on_a_copy(name, function)) for name, function in experiment.hooks]
    clean = run(experiment.clean_ids, hooks.record(activations, experiment.layers, experiment.sites))
    corrupt = run(experiment.corrupt_ids, corruption)
    restored = [
        run(experiment.corrupt_ids, corruption + hooks.restore(activations, layer, site, positions))
        for site in experiment.sites
        for layer in experiment.layers
    ]
    return Patch.from_passes(clean, corrupt, torch.stack(restored).unflatten(0, (len(experiment.sites), -1)))


def on_a_copy(name: str, function: Callable[..., Tensor | None]) -> Callable[..., Tensor]:
    def call(activation: Tensor, hook: object) -> Tensor:
        own = for_a_hook(name, activation)
        return own if (result := function(own, hook=hook)) is None else result

    return call
