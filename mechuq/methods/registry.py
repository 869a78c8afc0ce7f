"""What a method is, and the table in which ours and users' are registered."""

import inspect
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from mechuq.errors import MechuqError, require_choice
from mechuq.methods.fusion import FUSED, is_fusion
from mechuq.probes import probe_kind

Function = Callable[..., Any]
# Those of `Run.table`, beside which each method gets one.
TABLE_COLUMNS = (
    "id",
    "group",
    "question",
    "answer",
    "correct",
    "references",
    "confidence",
    "empty",
    "truncated",
    "error",
    "kind",  # in the report's table of examples
)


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
    function: Function
    probe: str
    paper: Mapping[str, Any]
    prepare: Function | None
    probability: bool
    sites: Sequence[str]
    helpers: Sequence[str]
    streams: bool
    names_a_probe: bool

    @property
    def is_built_in(self) -> bool:
        return _is_built_in(self.function)

    @property
    def defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self.function).parameters.values()
        return {p.name: p.default for p in parameters if p.default is not p.empty}


@dataclass(frozen=True)
class Request:
    """A method with its settings, under the name that it has in a run."""

    name: str
    kind: str
    method: Method
    settings: dict[str, Any]
    probe: str
    limit: int | None

    @property
    def fuses(self) -> bool:
        return is_fusion(self.kind, self.method.probe)

    @property
    def helper_models(self) -> list[str]:
        return [self.settings[key] for key in self.method.helpers]


_METHODS: dict[str, Method] = {}
_ALIKE: dict[type, tuple[type, ...]] = {float: (int, float), tuple: (list, tuple), list: (list, tuple)}
_BUILT_IN = "mechuq.methods"
# Programs could give these names to methods of their own before ours took them, and still can.
_FREE_NAMES = (
    FUSED, "head_ablation", "token_probe", "combined", "rauq", "cocoa", "lap_eigvals", "lookback_lens", "harp",
    "least_likely_token",
)  # fmt: skip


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
            data, or to refuse bad settings early. What it returns is stored as JSON, and is `case.prepared`.
        probability: Whether its score already claims to be the chance of a wrong answer, and so is not calibrated.
        sites: Activations, such as "mlp_out", for `case.prefill` and `case.clean` to keep of every layer.
            In the last layer, `case.prefill` may have only the last position.
        helpers: Which of its settings name a cross-encoder. `case.session.helper(name)` gives it, already loaded.
        streams: Whether it is cheap enough for `Detector.stream` to call on the answer so far, after every token.
    """
    kind = probe_kind(probe or "linear")
    if {"pattern", "attn_scores"} & {*sites}:
        raise MechuqError("Attention patterns cannot be kept by position: read them with `case.model.lens`.")
    if streams and sites:
        raise MechuqError("A stream keeps no activations but `case.clean.states`: give streams or sites, not both.")

    def register(function: Function) -> Function:
        key = name if isinstance(name, str) else function.__name__
        require_name(key)
        if not _is_built_in(function) and key in built_in_names() and key not in _FREE_NAMES:
            raise MechuqError(f"{key!r} is the name of a built-in method: choose another.")
        _METHODS[key] = Method(
            function, kind.name, paper or {}, prepare, probability, sites, helpers, streams, bool(probe)
        )
        return function

    return register(name) if callable(name) else register


def _all_methods() -> dict[str, Method]:
    import_module(f"{_BUILT_IN}.built_in")  # not at import, since it needs torch and reading a run does not
    return _METHODS


def _is_built_in(function: Function) -> bool:
    return str(function.__module__).startswith(_BUILT_IN)


def built_in_names() -> list[str]:
    return [name for name, found in _all_methods().items() if found.is_built_in]


def require_name(name: str, what: str = "a method or label", taken: Sequence[str] = (*TABLE_COLUMNS, "all")) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name):
        raise MechuqError(f"{name!r} cannot name {what}: use up to 64 letters, digits, _ or -, with a letter first.")
    if name in taken:
        raise MechuqError(f"{name!r} cannot name {what}, since mechuq itself uses that name.")


def requests(
    methods: str | Iterable[str | Function], settings: Mapping[str, Mapping[str, Any]], preset: str
) -> list[Request]:
    """Resolve names such as `dud`, `loud=dud` and `all`, or registered functions, with settings given by name."""
    known = _all_methods()
    kinds: dict[str, str] = {}
    for entry in methods.split(",") if isinstance(methods, str) else methods:
        if not isinstance(entry, str):
            entry = next((name for name, found in known.items() if found.function is entry), repr(entry))
        name, _, kind = (part.strip() for part in entry.partition("="))
        if name == "all" and not kind:
            kinds |= {name: name for name in known}
        elif name or kind:
            require_choice("method", kind or name, known)
            require_name(name)
            if kind and name in known and name not in (kind, *_FREE_NAMES):
                raise MechuqError(f"{name!r} is already a method: give this use of {kind} another name.")
            kinds[name] = kind or name
    for name in settings:
        require_choice("method in the settings", name, kinds)
    return [_request(name, kind, known[kind], dict(settings.get(name, {})), preset) for name, kind in kinds.items()]


def _request(name: str, kind: str, found: Method, given: dict[str, Any], preset: str) -> Request:
    defaults = found.defaults
    for key, value in given.items():
        require_choice(f"setting of {name}", key, [*defaults, "limit", "probe"])
        default = {**defaults, "limit": 1}.get(key)
        if default is not None and not isinstance(value, _ALIKE.get(type(default), type(default))):
            raise MechuqError(
                f"The setting {name}.{key} takes a value like {json.dumps(default, default=str)}, not {value!r}."
            )
    chosen = {"probe": found.probe, **defaults, **(found.paper if preset == "paper" else {}), **given}
    probe, limit = chosen.pop("probe"), chosen.pop("limit", None)
    probe_kind(probe)  # refuses an unknown one
    if limit is not None and limit < 1:
        raise MechuqError(f"The limit of {name} must be at least 1, not {limit}.")
    try:
        stored = json.loads(json.dumps(chosen))
    except TypeError as error:
        raise MechuqError(f"The settings of {name} are stored, so they must be numbers, texts or lists.") from error
    return Request(name, kind, found, stored, probe, limit)
