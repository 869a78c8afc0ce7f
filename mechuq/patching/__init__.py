"""Restoring every site of a corrupted pass: by the plain loop, by branches, or by the gradient."""

from mechuq.patching.experiment import CleanPass, Experiment, Patch
from mechuq.patching.sweep import patch, run_experiment, run_experiments

__all__ = ["CleanPass", "Experiment", "Patch", "patch", "run_experiment", "run_experiments"]
