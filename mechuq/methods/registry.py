"""The table of methods by name, and the decorators that add to it. Nothing here needs torch."""

import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from mechuq.errors import MechuqError
from mechuq.probes import probe_kind

Function = Callable[..., Any]
# Reserved column names, of `Run.table` and the report's table of examples; no method may use one.
TABLE_COLUMNS = (
    "id", "group", "question", "answer", "correct", "references", "confidence", "empty", "truncated", "error", "kind",
)  # fmt: skip
# Settings that every method has, which the run applies and the function never sees.
COMMON_SETTINGS = ("limit", "probe")


@dataclass(frozen=True)
class Signals:
    """All that a method may give for one answer. A bare number or vector will do where that is all.

    Attributes:
        score: Higher means more likely wrong.
        features: For a probe to learn from. Where there are any, it is the probe's output that is evaluated.
        arrays: Anything else worth keeping. `tokens` is a value for each answer token, and `token_features` has
            the features of each token along its first axis. Both colour the answer in the report.
        notes: Numbers, flags and short texts, which become columns of `run.results(name)`.
    """

    score: float | None = None
    features: Any = None
    arrays: Mapping[str, Any] = field(default_factory=dict)
    notes: Mapping[str, Any] = field(default_factory=dict)


class NoScore(Exception):
    """Raised by a method that has nothing to say of an answer. That is recorded, and is not tried again."""


@dataclass(frozen=True)
class Method:
    """A registered function with what it declares. `method` describes the fields."""

    function: Function
    probe: str | None = None
    paper: Mapping[str, Any] = field(default_factory=dict)
    prepare: Function | None = None
    probability: bool = False
    sites: Sequence[str] = ()
    helpers: Sequence[str] = ()
    streams: bool = False
    is_built_in: bool = False

    @property
    def defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self.function).parameters.values()
        return {p.name: p.default for p in parameters if p.default is not p.empty}


_BUILT_IN: dict[str, Method] = {}
_METHODS: dict[str, Method] = {}  # the user's


def method(
    name: str | Function | None = None,
    *,
    probe: str | None = None,
    paper: Mapping[str, Any] | None = None,
    prepare: Function | None = None,
    probability: bool = False,
    sites: Sequence[str] = (),
    helpers: Sequence[str] = (),
    streams: bool = False,
) -> Any:
    """Register a function of a `Case` as a method, under its own name or the one given.

    The function returns a number (higher means more likely wrong), a vector of features, or `Signals`.
    Its keyword arguments with defaults are its settings.

    Args:
        name: Its name in `methods=[...]` and in the report.
        probe: What learns from its features: one of `mechuq.probes.PROBES`, or one from `register_probe`.
            The default is "linear".
        paper: The settings that `preset="paper"` selects.
        prepare: Called once for a run folder, with the `Session` and the settings, to choose something from the
            data, or to refuse bad settings early. What it returns, JSON and NumPy arrays, is stored as `case.prepared`.
        probability: Whether its score already claims to be the chance of a wrong answer, and so is not calibrated.
        sites: Activations, such as "mlp_out", for `case.prefill` and `case.clean` to keep of every layer.
            In the last layer, `case.prefill` may have only the last position.
        helpers: Which of its settings name a cross-encoder. `case.session.helper(name)` gives it, already loaded.
        streams: Whether it is cheap enough for `Detector.stream` to call on the answer so far, after every token.
    """
    if probe is not None:
        probe_kind(probe)  # refuses an unknown one
    if {"pattern", "attn_scores"} & {*sites}:
        raise MechuqError("Attention patterns cannot be kept by position: read them with `case.model.lens`.")
    if streams and sites:
        raise MechuqError("A stream keeps no activations but `case.clean.states`: give streams or sites, not both.")

    def register(function: Function) -> Function:
        key = name if isinstance(name, str) else function.__name__
        require_name(key)
        if key in built_in_names():
            raise MechuqError(f"{key!r} is the name of a built-in method: choose another.")
        found = Method(function, probe, paper or {}, prepare, probability, sites, helpers, streams)
        if taken := [setting for setting in COMMON_SETTINGS if setting in found.defaults]:
            raise MechuqError(f"Every method already has the setting {taken[0]}: rename that argument of {key}.")
        _METHODS[key] = found
        return function

    return register(name) if callable(name) else register


def built_in(name: str | None = None, **declared: Any) -> Callable[[Function], Function]:
    """`method`, for the package's own: their names are reserved, and runs do not hash their code."""

    def register(function: Function) -> Function:
        _BUILT_IN[name or function.__name__] = Method(function, **declared, is_built_in=True)
        return function

    return register


@cache
def _built_in_methods() -> dict[str, Method]:
    """Those of every module in this folder. They load on first use, since reading a run needs no torch."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        import_module(f"{__package__}.{module.name}")
    return dict(sorted(_BUILT_IN.items()))


def built_in_names() -> list[str]:
    return list(_built_in_methods())


def all_methods() -> dict[str, Method]:
    return _built_in_methods() | _METHODS


def require_name(name: str, what: str = "a method or label", taken: Sequence[str] = (*TABLE_COLUMNS, "all")) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name):
        raise MechuqError(f"{name!r} cannot name {what}: use up to 64 letters, digits, _ or -, with a letter first.")
    if name in taken:
        raise MechuqError(f"{name!r} cannot name {what}, since mechuq itself uses that name.")
