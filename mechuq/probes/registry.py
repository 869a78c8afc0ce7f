"""The table of probes by name, with what each declares of itself. Nothing here needs torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np
from jaxtyping import Float

from mechuq.errors import MechuqError, require_choice

LAYOUTS = ("vector", "layers", "array", "sequence")


@dataclass(frozen=True)
class ProbeKind:
    """A probe under its name. `register_probe` says what the fields mean.

    `prepared` names the settings that it takes from what its method has prepared, where that has them.
    """

    name: str
    build: Callable[[], Any]
    reads: str = "vector"
    log_odds: bool = False
    target: str | None = None
    state: tuple[str, ...] = ()
    is_built_in: bool = False
    prepared: tuple[str, ...] = ()

    @property
    def reads_sequences(self) -> bool:
        return self.reads == "sequence"

    @property
    def gives_risk(self) -> bool:
        """Whether its output is the log-odds of a wrong answer."""
        return self.log_odds and self.target is None

    def make(self, seed: int = 0) -> Any:
        probe = self.build()
        seeds = {key: seed for key in probe.get_params() if key.rpartition("__")[2] == "random_state"}
        return probe.set_params(**seeds)

    def inputs(self, features: Any) -> Any:
        """The features of some answers, in the shape that the probe takes."""
        if self.reads_sequences:
            return features
        stacked = np.asarray(features)
        keeps_axes = self.reads == "array" or (self.reads == "layers" and stacked.ndim == 3)
        return stacked if keeps_axes else stacked.reshape(len(stacked), -1)

    def token_scores(self, probe: Any, answers: Sequence[Any]) -> list[Float[np.ndarray, " token"]]:
        """The probe's output at every token: for the answer so far if it reads sequences, or for the token alone."""
        if not self.reads_sequences:
            parts = [token for answer in answers for token in answer]
        elif hasattr(probe, "token_log_odds"):
            return probe.token_log_odds(answers)
        else:
            parts = [answer[: end + 1] for answer in answers for end in range(len(answer))]
        scores = probe.decision_function(self.inputs(parts)) if parts else np.zeros(0)
        return np.split(scores, np.cumsum([len(answer) for answer in answers])[:-1])

    def state_of(self, probe: Any) -> dict[str, Any]:
        if not self.state:
            raise MechuqError(f"The probe {self.name} cannot be saved: register it with state=[its fitted attributes].")
        if missing := [name for name in self.state if not hasattr(probe, name)]:
            raise MechuqError(f"The probe {self.name} declares {missing[0]} as its state, but has no such attribute.")
        return {name: getattr(probe, name) for name in self.state}

    def restore(self, state: Mapping[str, Any]) -> Any:
        if missing := [name for name in self.state if name not in state]:
            raise MechuqError(f"The probe {self.name} declares {missing[0]} as its state, but was saved without it.")
        probe = self.make()
        for name in self.state:
            setattr(probe, name, state[name])
        return probe


def _build(place: str) -> Any:
    return resolve_name(f"mechuq.probes.{place}")()


def _built_in(name: str, place: str, state: str, log_odds: bool = True, **declared: Any) -> ProbeKind:
    """Its class is imported when it is first built, since some need torch."""
    attributes = ("example_shape_", *state.split())
    return ProbeKind(name, partial(_build, place), log_odds=log_odds, state=attributes, is_built_in=True, **declared)


_LINEAR = "mean_ scale_ coef_ intercept_"
_NETWORK = "mean_ scale_ weights_ held_out_losses_"
_TOKENS = "narrow ridge_ token_ sentence_ answer_ threshold_ empty_log_odds_"
# Saved detectors hold these names, of probes and of attributes, and no class's path.
_BUILT_IN = [
    _built_in("mlp", "mlp:DUDProbe", f"hidden {_NETWORK}"),
    _built_in("icr", "mlp:ICRProbe", f"hidden {_NETWORK}"),
    _built_in("saplma", "mlp:SaplmaProbe", f"hidden {_NETWORK}"),
    _built_in("linear", "linear:LinearProbe", f"layer_ C_ {_LINEAR}", reads="layers"),
    _built_in("sep", "linear:SEPProbe", "layer_ threshold_ coef_ intercept_", reads="layers", target="target"),
    _built_in("signed_column", "linear:SignedColumn", "column_ sign_ mean_ scale_", log_odds=False, reads="array"),
    _built_in(
        "transition", "transition:TransitionModel", f"channels blocks kernels empty_risk_ {_NETWORK}", reads="sequence"
    ),
    _built_in("fused", "linear:FusedProbe", f"starts {_LINEAR}", prepared=("starts",)),
    _built_in(
        "combined", "linear:CombinedProbe", f"variances_ {_LINEAR}", prepared=("starts", "variances", "has_offset")
    ),
    _built_in("tokens", "tokens:TokenProbe", _TOKENS, reads="sequence"),
    _built_in("riskiest_token", "mlp:RiskiestToken", f"hidden {_NETWORK}", reads="sequence"),
    _built_in("pca_linear", "linear:PCAProbe", f"layer_ C_ {_LINEAR}"),
]
KINDS = {kind.name: kind for kind in _BUILT_IN}
PROBES = tuple(KINDS)


def register_probe(
    name: str,
    build: Callable[[], Any] | None = None,
    *,
    reads: str = "vector",
    log_odds: bool = False,
    target: str | None = None,
    state: Sequence[str] = (),
) -> Any:
    """Register a scikit-learn estimator as a probe. Without `build`, this is a decorator for its class.

    It needs `fit(X, y)`, which gets `groups` too if it takes them, and a `decision_function` that rises with the risk.

    Every `random_state` gets the run's seed. A probe of sequences is called on every prefix of an answer for the
    tokens' risks, unless it has `token_log_odds(X)`. The names in `PROBES` are reserved. A detector's `save` refuses a
    `state` that does not give the same scores on 32 training answers.

    Args:
        name: Its name in `probe=...`.
        build: Its class, or any function that makes it from no arguments.
        reads: What X is. "vector": [N, features], flattened if need be. "layers": also [N, layers, width].
            "array": [N, ...], as stored. "sequence": N arrays of [tokens, variables], of unequal length.
        log_odds: Whether its output is log-odds. Any other is calibrated by its rank.
        target: A note of the method, to be learnt in place of the labels.
        state: The attributes that a detector saves: numbers, texts and NumPy arrays, or lists and dicts of them.
    """
    require_choice("value of reads", reads, LAYOUTS)
    if not isinstance(name, str):
        raise MechuqError('A probe needs a name, as in register_probe("mine").')
    if name in PROBES:
        raise MechuqError(f"{name!r} is the name of a built-in probe: choose another.")
    attributes = (state,) if isinstance(state, str) else tuple(state)

    def register(build: Callable[[], Any]) -> Callable[[], Any]:
        if not callable(build):
            raise MechuqError(f"The probe {name} must be a class, or a function that makes an estimator.")
        probe = build()
        if lacking := [method for method in ("get_params", "fit", "decision_function") if not hasattr(probe, method)]:
            raise MechuqError(f"The probe {name} has no {lacking[0]}: it must be a scikit-learn estimator with one.")
        KINDS[name] = ProbeKind(name, build, reads, log_odds, target, attributes)
        return build

    return register if build is None else register(build)


def probe_kind(name: str) -> ProbeKind:
    try:
        require_choice("probe", name, list(KINDS))
    except MechuqError as error:
        raise MechuqError(f"{error} If it is your own, call register_probe first.") from error
    return KINDS[name]


def make_probe(name: str, seed: int = 0) -> Any:
    """An unfitted probe with its default settings."""
    return probe_kind(name).make(seed)


def reads_sequences(name: str) -> bool:
    """False for a probe that is not registered, since a run can be read without its probes."""
    return name in KINDS and KINDS[name].reads_sequences
