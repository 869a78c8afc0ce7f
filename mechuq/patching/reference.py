"""The plain loop: a whole pass through TransformerLens for each site. Every faster path is tested against it."""

import torch
from torch import Tensor

from mechuq import hooks
from mechuq.model.model import NO_PAST
from mechuq.patching.experiment import Experiment, Patch


@torch.no_grad()
def patch_one_by_one(experiment: Experiment) -> Patch:
    def run(ids: Tensor, extra: list[hooks.Hook]) -> Tensor:
        return experiment.measure(experiment.model.plain_states(ids, extra)[:, -experiment.last :])[0]

    activations: dict[str, Tensor] = {}
    corruption = experiment.corruption(NO_PAST)
    clean = run(experiment.clean_ids, hooks.record(activations, experiment.layers, experiment.sites))
    corrupt = run(experiment.corrupt_ids, corruption)
    restored = [
        run(experiment.corrupt_ids, corruption + hooks.restore(activations, layer, site, experiment.positions))
        for site in experiment.sites
        for layer in experiment.layers
    ]
    return Patch.from_passes(clean, corrupt, torch.stack(restored).unflatten(0, (len(experiment.sites), -1)))
