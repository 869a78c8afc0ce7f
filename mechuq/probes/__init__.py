"""Folds, and scikit-learn estimators of the risk that an answer is wrong. torch loads with the first neural probe.

Probes run on the CPU, follow `random_state`, and leave the global random generators as they were. `fit(X, y, groups)`
keeps groups together in up to five inner folds, of which it uses enough to hold out 1,000 rows, and a neural probe the
first. If no split has both classes on both sides, a neural probe trains on everything for all its epochs, and a linear
one takes the middle layer and strength.

To train an MLP otherwise than its authors, pass `hidden=`, or a `schedule=` of `mechuq.probes.training.Schedule`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mechuq.probes.base import folds
from mechuq.probes.linear import CombinedProbe, FusedProbe, LinearProbe, PCAProbe, SEPProbe, SignedColumn
from mechuq.probes.registry import PROBES, make_probe, probe_kind, reads_sequences, register_probe
from mechuq.probes.tokens import TokenProbe

if TYPE_CHECKING:
    from mechuq.probes.mlp import DUDProbe, ICRProbe, RiskiestToken, SaplmaProbe
    from mechuq.probes.transition import TransitionModel

__all__ = [
    "PROBES", "CombinedProbe", "DUDProbe", "FusedProbe", "ICRProbe", "LinearProbe", "PCAProbe", "RiskiestToken",
    "SEPProbe", "SaplmaProbe", "SignedColumn", "TokenProbe", "TransitionModel", "folds", "make_probe", "probe_kind",
    "reads_sequences", "register_probe",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{'transition' if name == 'TransitionModel' else 'mlp'}"), name)
