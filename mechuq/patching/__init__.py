"""Restoring every site of a corrupted pass: by the plain loop, by forking, or by the gradient."""

from mechuq.patching.engine import patch, run_experiment
from mechuq.patching.experiment import CleanPass, Experiment, Patch

__all__ = ["CleanPass", "Experiment", "Patch", "patch", "run_experiment"]
