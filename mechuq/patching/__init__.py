"""Activation patching.

sweep         `patch`, over the cells of a `grid`, for `trials` made of `prompts` that `alignment` lines up
cells         their exact effects, as `branches` of a recorded pass, and by the plain loop
estimates     their effects by gradients; `screening` chooses which to compute exactly, and `filling` does both
whole_layers  DUD's `experiment`, for many answers at once: `exact`, by the `gradient`, or by the `reference` loop
"""

from mechuq.patching import metrics
from mechuq.patching.experiment import CleanPass, Experiment
from mechuq.patching.noise import Noise
from mechuq.patching.prompts import Marked
from mechuq.patching.result import Patch
from mechuq.patching.sweep import patch
from mechuq.patching.whole_layers import run_experiment, run_experiments

__all__ = [
    "CleanPass", "Experiment", "Marked", "Noise", "Patch", "metrics", "patch", "run_experiment", "run_experiments",
]  # fmt: skip
