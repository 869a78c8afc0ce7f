"""Folds, and scikit-learn estimators of the risk that an answer is wrong. torch loads with the first neural probe."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sklearn.base import BaseEstimator

from mechuq.errors import require_choice
from mechuq.probes.fused import FusedProbe
from mechuq.probes.linear import LinearProbe
from mechuq.probes.sep import SEPProbe
from mechuq.probes.signed_column import SignedColumn
from mechuq.probes.splits import folds

if TYPE_CHECKING:
    from mechuq.probes.mlp import DUDProbe, ICRProbe, SaplmaProbe
    from mechuq.probes.transition import TransitionModel

__all__ = [
    "PROBES",
    "DUDProbe",
    "FusedProbe",
    "ICRProbe",
    "LinearProbe",
    "SEPProbe",
    "SaplmaProbe",
    "SignedColumn",
    "TransitionModel",
    "folds",
    "make_probe",
]

_CLASS_NAMES = {
    "mlp": "DUDProbe",
    "icr": "ICRProbe",
    "saplma": "SaplmaProbe",
    "linear": "LinearProbe",
    "sep": "SEPProbe",
    "signed_column": "SignedColumn",
    "transition": "TransitionModel",
    "fused": "FusedProbe",
}
_TORCH_MODULES = {"DUDProbe": "mlp", "ICRProbe": "mlp", "SaplmaProbe": "mlp", "TransitionModel": "transition"}

PROBES = tuple(_CLASS_NAMES)


def make_probe(name: str, seed: int = 0) -> BaseEstimator:
    """An unfitted probe with its default settings."""
    require_choice("probe", name, PROBES)
    return getattr(import_module(__name__), _CLASS_NAMES[name])(random_state=seed)


def __getattr__(name: str) -> Any:
    if name not in _TORCH_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_TORCH_MODULES[name]}"), name)
