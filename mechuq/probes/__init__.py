"""Folds, and scikit-learn estimators of the risk that an answer is wrong. torch loads with the first neural probe."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mechuq.probes.built_in import PROBES
from mechuq.probes.combined import CombinedProbe
from mechuq.probes.fused import FusedProbe
from mechuq.probes.linear import LinearProbe, PCAProbe
from mechuq.probes.registry import make_probe, probe_kind, reads_sequences, register_probe
from mechuq.probes.sep import SEPProbe
from mechuq.probes.signed_column import SignedColumn
from mechuq.probes.splits import folds
from mechuq.probes.tokens import TokenProbe

if TYPE_CHECKING:
    from mechuq.probes.mlp import DUDProbe, ICRProbe, SaplmaProbe
    from mechuq.probes.riskiest_token import RiskiestToken
    from mechuq.probes.transition import TransitionModel

__all__ = [
    "PROBES",
    "CombinedProbe",
    "DUDProbe",
    "FusedProbe",
    "ICRProbe",
    "LinearProbe",
    "PCAProbe",
    "RiskiestToken",
    "SEPProbe",
    "SaplmaProbe",
    "SignedColumn",
    "TokenProbe",
    "TransitionModel",
    "folds",
    "make_probe",
    "probe_kind",
    "reads_sequences",
    "register_probe",
]

_TORCH_MODULES = {
    "DUDProbe": "mlp",
    "ICRProbe": "mlp",
    "SaplmaProbe": "mlp",
    "TransitionModel": "transition",
    "RiskiestToken": "riskiest_token",
}


def __getattr__(name: str) -> Any:
    if name not in _TORCH_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_TORCH_MODULES[name]}"), name)
