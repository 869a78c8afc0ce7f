"""Restoring whole layers, by the method that is asked for."""

from collections.abc import Sequence
from dataclasses import replace

from mechuq.engine import PrefixCache
from mechuq.errors import require_choice
from mechuq.model.model import Model
from mechuq.patching import exact, gradient
from mechuq.patching.exact import patch_exactly
from mechuq.patching.experiment import Experiment
from mechuq.patching.gradient import patch_by_gradient
from mechuq.patching.reference import patch_one_by_one
from mechuq.patching.result import Patch

METHODS = ("exact", "reference", "gradient")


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
