"""Our probes, and what each declares. A class is imported when it is first built, since some need torch."""

from functools import partial
from pkgutil import resolve_name
from typing import Any

from mechuq.probes.registry import KINDS, ProbeKind

_SCALING = ("mean_", "scale_")
_REGRESSION = ("coef_", "intercept_")
_NETWORK = (*_SCALING, "weights_", "held_out_losses_")


def _build(place: str) -> Any:
    return resolve_name(f"mechuq.probes.{place}")()


def _declare(name: str, place: str, state: tuple[str, ...], log_odds: bool = True, **abilities: Any) -> None:
    build, state = partial(_build, place), ("example_shape_", *state)
    KINDS[name] = ProbeKind(name, build, log_odds=log_odds, state=state, is_built_in=True, **abilities)


# Saved detectors hold these names, of probes and of attributes.
_declare("mlp", "mlp:DUDProbe", ("hidden", *_NETWORK))
_declare("icr", "mlp:ICRProbe", ("hidden", *_NETWORK))
_declare("saplma", "mlp:SaplmaProbe", ("hidden", *_NETWORK))
_declare("linear", "linear:LinearProbe", ("layer_", "C_", *_SCALING, *_REGRESSION), reads="layers")
_declare("sep", "sep:SEPProbe", ("layer_", "threshold_", *_REGRESSION), reads="layers", target="target")
_declare("signed_column", "signed_column:SignedColumn", ("column_", "sign_", *_SCALING), log_odds=False, reads="array")
_declare(
    "transition",
    "transition:TransitionModel",
    ("channels", "blocks", "kernels", "empty_risk_", *_NETWORK),
    reads="sequence",
)
_declare("fused", "fused:FusedProbe", ("starts", *_SCALING, *_REGRESSION), prepared=("starts",))
_declare(
    "combined",
    "combined:CombinedProbe",
    ("variances_", *_SCALING, *_REGRESSION),
    prepared=("starts", "variances", "has_offset"),
)
_declare(
    "tokens",
    "tokens:TokenProbe",
    ("narrow", "ridge_", "token_", "sentence_", "answer_", "threshold_", "empty_log_odds_"),
    reads="sequence",
)
_declare("riskiest_token", "riskiest_token:RiskiestToken", ("hidden", *_NETWORK), reads="sequence")
_declare("pca_linear", "linear:PCAProbe", ("layer_", "C_", *_SCALING, *_REGRESSION))

PROBES = tuple(KINDS)
