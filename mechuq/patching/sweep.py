"""A sweep of restorations over sites and layers, by the method that is asked for."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq.engine import PrefixCache
from mechuq.errors import MechuqError, require_choice
from mechuq.hooks import MODULES, Hook
from mechuq.model import Model, as_model
from mechuq.model.lens import Lens
from mechuq.patching import exact, gradient
from mechuq.patching.exact import patch_exactly
from mechuq.patching.experiment import Experiment, Patch
from mechuq.patching.gradient import patch_by_gradient
from mechuq.patching.reference import patch_one_by_one

METHODS = ("exact", "reference", "gradient")


@torch.inference_mode(False)  # in which the gradient method could not work
def patch(
    model: Model | Lens,
    clean_ids: Int[Tensor, " pos"],
    corrupt: Int[Tensor, " pos"] | Sequence[Hook],
    metric: Callable[[Float[Tensor, "1 last vocab"]], Tensor],
    *,
    sites: Sequence[str] = MODULES,
    method: str = "exact",
    last: int | None = None,
    restore: str = "all",
    memory: int | None = None,
) -> Patch:
    """Restore each site of each layer in a corrupted pass, one at a time, and measure the logits.

    Args:
        model: From `mechuq.load`, or a TransformerBridge or HookedTransformer.
        clean_ids: One sequence.
        corrupt: Other token ids of the same length, or hooks. Hooks run many times, so they must not be random.
        metric: Takes the logits of one pass, with a batch of one as in TransformerLens, and returns a tensor.
        sites: Any of `attn_out`, `mlp_out`, `resid_pre` and `resid_post`.
        method: "exact", "reference" (the plain loop) or "gradient" (to first order).
        last: Give the metric only this many last positions. This is much faster, and lets passes share a prefix.
        restore: At "all" positions, or only at the "last" ones.
        memory: A budget in bytes for one pass. The default is 1 GiB on a CPU, and an eighth of a GPU's free memory.
    """
    wrapped = as_model(model)
    require_choice("restore", restore, ("all", "last"))
    for site in sites or [""]:
        require_choice("site", site, (*MODULES, "resid_pre", "resid_post"))
    ids = one_sequence(wrapped, clean_ids, "clean_ids")
    if not 0 < (last := len(ids) if last is None else last) <= len(ids):
        raise MechuqError(f"Cannot measure the last {last} positions of {len(ids)} tokens.")

    def measure(states: Float[Tensor, "row last d_model"]) -> Float[Tensor, "row ..."]:
        chunks = states.split(max(1, wrapped.readout_chunk // states.shape[1]))
        # Cloned, since a metric that only indexes would keep all the logits alive.
        return torch.stack([torch.as_tensor(metric(row[None])).clone() for c in chunks for row in wrapped.readout(c)])

    experiment = Experiment(wrapped, ids, ids, measure, last, sites=sites, only_last=restore == "last")
    if isinstance(corrupt, Sequence) and all(isinstance(hook, tuple) for hook in corrupt):
        if late := [name for name, _ in corrupt if str(name).startswith(("ln_final", "unembed", "hook_unembed"))]:
            raise MechuqError(f"{late[0]} comes after every layer, so no restoration could undo a hook there.")
        return run_experiment(replace(experiment, hooks=corrupt), method, memory=memory)
    other = one_sequence(wrapped, corrupt, "corrupt")
    if len(other) != len(ids):
        raise MechuqError(
            f"The corrupted sequence has {len(other)} tokens and the clean one {len(ids)}: they must match."
        )
    return run_experiment(replace(experiment, corrupt_ids=other), method, memory=memory)


def run_experiment(
    experiment: Experiment, method: str, prefix: PrefixCache | None = None, memory: int | None = None
) -> Patch:
    return run_experiments([experiment], method, prefix, memory)[0]


def run_experiments(
    experiments: Sequence[Experiment], method: str, prefix: PrefixCache | None = None, memory: int | None = None
) -> list[Patch]:
    """Experiments on one model with the same sites, in shared passes. `tokens_at_once` says how many fit."""
    require_choice("tracing method", method, METHODS)
    if method == "reference":
        found = [patch_one_by_one(experiment) for experiment in experiments]
    else:
        prefix = prefix or PrefixCache(experiments[0].model)
        pasts = [experiment.shared_past(prefix) for experiment in experiments]
        found = (
            patch_by_gradient(experiments, pasts) if method == "gradient" else patch_exactly(experiments, pasts, memory)
        )
    return [replace(one, sites=tuple(experiments[0].sites)) for one in found]


def tokens_at_once(model: Model, method: str) -> int:
    """How many tokens, after their shared prefixes, the experiments of one call should have in all."""
    if not model.is_fast:  # TransformerLens takes only rows of one shape together
        return 0
    return gradient.tokens_at_once(model) if method == "gradient" else exact.tokens_at_once(model)


def one_sequence(model: Model, ids: object, name: str) -> Int[Tensor, " pos"]:
    """Token ids as a 1-D tensor on the CPU. A batch of one is accepted too."""
    found = torch.as_tensor(ids).cpu()
    found = found[0] if found.ndim == 2 and len(found) == 1 else found
    if found.ndim != 1 or (len(found) and found.is_floating_point()):
        raise MechuqError(f"{name} must be one sequence of token ids, not {found.dtype} of shape {tuple(found.shape)}.")
    if ((found < 0) | (found >= model.lens.cfg.d_vocab)).any():
        raise MechuqError(f"{name} has an id outside the model's vocabulary of {model.lens.cfg.d_vocab}.")
    return found.long().clone()
