"""Exact patching in few passes.

1. Compute the keys and values of the prefix that all passes share.
2. Record the activations of the rest of the clean sequence, unless the pass that wrote the answer has them.
3. If only the last positions are restored, all branches also share the corrupted pass before them: run that once.
4. Fork the corrupted pass at each layer (`hooks.fork`), taking a group of layers at a time. The corrupted row
   leaves a group's pass once its branches have left it, and the next group's pass picks it up there.
"""

import torch
from einops import rearrange
from torch import Tensor

from mechuq import hooks
from mechuq.hooks import MODULES, hook_name
from mechuq.model import PrefixCache
from mechuq.model.devices import free_memory
from mechuq.model.fused import late_fork
from mechuq.model.past import Past
from mechuq.patching.experiment import CleanPass, Experiment, Patch

_CPU_BUDGET = 2**30
# On a CPU, enough for matrix products to run at full speed, and few enough for their results to stay in cache.
_CPU_TOKENS = 1536


@torch.no_grad()
def patch_by_forking(experiment: Experiment, prefix: PrefixCache, memory: int | None = None) -> Patch:
    model, ids = experiment.model, experiment.corrupt_ids
    past = experiment.shared_past(prefix)
    clean = experiment.clean_pass(experiment.sites, past)

    untouched = len(ids) - experiment.last
    if experiment.only_last and past.length < untouched and not (experiment.hooks or model.has_user_hooks):
        past = model.advance(ids[:untouched], experiment.corruption(past, untouched), past, last=1)[1]

    size, done, branches = _layers_at_once(experiment, past, memory), 0, []
    corrupted: dict[int, Tensor] = {}
    while done < model.n_layers:
        group = experiment.layers[done : done + size]
        try:
            every_hook = experiment.corruption(past) + _pick_up(corrupted, done) + _fork(experiment, clean, group)
            if group.stop < model.n_layers:
                every_hook += _put_down(corrupted, group.stop)
            branches.append(experiment.states(ids, every_hook, past, first_layer=done).clone())
            done = group.stop
        except torch.OutOfMemoryError:
            if len(group) == 1:
                raise
            size = len(group) // 2
    # Only the last group still has the corrupted row, as its first.
    values = experiment.measure(torch.cat([branches[-1][:1], *branches[:-1], branches[-1][1:]]))
    restored = rearrange(values[1:], "(layer site) ... -> site layer ...", site=len(experiment.sites))
    return Patch.from_passes(clean.metric, values[0], restored)


def _fork(experiment: Experiment, clean: CleanPass, layers: range) -> list[hooks.Hook]:
    if tuple(experiment.sites) == MODULES and experiment.model.takes_fused_path(experiment.hooks):
        return late_fork(clean.activations, layers, experiment.positions)
    return hooks.fork(clean.activations, layers, experiment.sites, experiment.positions)


def _put_down(corrupted: dict[int, Tensor], layer: int) -> list[hooks.Hook]:
    """Take the corrupted row out of the batch as it enters `layer`, after any other hook there, and keep it."""

    def take(resid: Tensor, hook: object) -> Tensor:
        corrupted[layer] = resid[:1].clone()
        return resid[1:]

    return [(hook_name("resid_pre", layer), take)]


def _pick_up(corrupted: dict[int, Tensor], layer: int) -> list[hooks.Hook]:
    return [(hook_name("resid_pre", layer), lambda resid, hook: corrupted[layer].to(resid.device))] if layer else []


def _layers_at_once(experiment: Experiment, past: Past, memory: int | None) -> int:
    """How many layers' branches fit the budget, by an estimate of the tensors that one layer holds for a row."""
    model, total = experiment.model, len(experiment.corrupt_ids)
    cfg, fused = model.lens.cfg, model.takes_fused_path(experiment.hooks)
    if memory is None:
        memory = free_memory(model.device) // 2 if model.device.type == "cuda" else _CPU_BUDGET
    per_token = 8 * cfg.d_model + 3 * (cfg.d_mlp or 4 * cfg.d_model)
    if not fused:
        per_token += 3 * cfg.n_heads * total  # eager attention: scores, masked scores and pattern
    per_row = ((total - past.length) * per_token + 2 * total * cfg.d_model) * model.dtype.itemsize
    rows = memory // per_row - 1
    if fused and model.device.type == "cpu":  # elsewhere a small group pays for the layers below it
        rows = min(rows, _CPU_TOKENS // (total - past.length))
    return max(1, rows // len(experiment.sites))
