"""A method with its settings, as a run or a detector holds it, and applying it to a case. It needs no torch to load."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mechuq.errors import MechuqError, require_choice
from mechuq.methods.registry import COMMON_SETTINGS, Function, Method, Signals, all_methods, require_name
from mechuq.probes import probe_kind

if TYPE_CHECKING:
    from mechuq.engine.case import Case

_STORED = ("kind", "settings", "prepared", "probe", "probability")
_ACCEPTED_TYPES: dict[type, tuple[type, ...]] = {float: (int, float), tuple: (list, tuple), list: (list, tuple)}


@dataclass(frozen=True)
class MethodConfig:
    """A method with its settings, under the name that it has in a run.

    Attributes:
        kind: The name that it is registered under, as `dud` in `loud=dud`.
        prepared: What its `prepare` returned, once a run has called that.
        probability: Whether its score claims to be the chance of a wrong answer.
        limit: How many examples of the sample to apply it to. It is not stored.
    """

    name: str
    kind: str
    settings: dict[str, Any]
    probe: str
    prepared: Any = None
    probability: bool = False
    limit: int | None = None

    @classmethod
    def from_json(cls, name: str, entry: Mapping[str, Any]) -> "MethodConfig":
        return cls(name, **{key: entry[key] for key in _STORED if key in entry})

    def to_json(self) -> dict[str, Any]:
        """Its entry in a manifest."""
        return {key: getattr(self, key) for key in _STORED}

    @cached_property
    def method(self) -> Method:
        """The registered method. Looking it up loads torch."""
        if self.kind not in (known := all_methods()):
            raise MechuqError(f"Unknown method {self.kind!r}: if it is your own, define it before scoring.")
        return known[self.kind]

    @property
    def is_fused(self) -> bool:
        """A user's method in an older run may have that name too, but not with that probe."""
        return self.kind == self.probe == "fused"

    @property
    def is_derived(self) -> bool:
        """Whether a run stores no results for it, and derives them from other methods' when it is read."""
        return self.is_fused and self.prepared is None

    @property
    def parts(self) -> list["MethodConfig"]:
        """The methods whose arrays it learns from, if it has no features of its own."""
        entries = self.prepared["parts"] if self.is_fused and self.prepared else []
        return [self.from_json(entry["name"], entry) for entry in entries]

    @property
    def sites(self) -> list[str]:
        return [site for config in (self, *self.parts) for site in config.method.sites]

    @property
    def streams(self) -> bool:
        return all(config.method.streams for config in (self, *self.parts))

    @property
    def helper_models(self) -> list[str]:
        return [(self.method.defaults | self.settings)[key] for key in self.method.helpers]

    def apply(self, case: "Case") -> dict[str, Any]:
        """The `score`, `arrays`, `notes` and `seconds` that a run stores for one answer."""

        def work() -> Any:
            _ = case.answer  # every method judges an answer, so every one is charged for it
            return self.method.function(case.seen_by(case.method or self.name, self.prepared), **self.settings)

        key = ("method", self.name)
        signals = case.share(key, work)
        if signals is None:
            raise MechuqError(f"The method {self.name} returned nothing: it must return a number or a vector.")
        if not isinstance(signals, Signals):
            signals = Signals(features=signals) if _as_array(signals).ndim else Signals(score=signals)
        named = {**signals.arrays, **({} if signals.features is None else {"features": signals.features})}
        arrays = {name: _as_array(value) for name, value in named.items()}
        score = None if signals.score is None else float(signals.score)
        for name, value in {**arrays, "score": score or 0.0}.items():
            require_finite(name, value)
        notes = json.dumps(dict(signals.notes), default=lambda value: value.tolist())
        return {"score": score, "arrays": arrays, "notes": notes, "seconds": case.ledger.cost(key)}


def _as_array(value: Any) -> np.ndarray:
    plain = value.detach().float().cpu().numpy() if hasattr(value, "detach") else value
    is_half = isinstance(value, np.ndarray) and value.dtype == np.float16
    return np.array(plain, dtype=np.float16 if is_half else np.float32, order="C")


def require_finite(name: str, values: Any) -> None:
    if not np.isfinite(values).all():
        raise MechuqError(f"A value is not finite ({name}).")


def configure(
    methods: str | Iterable[str | Function], settings: Mapping[str, Mapping[str, Any]], preset: str = "default"
) -> list[MethodConfig]:
    """Resolve names such as `dud`, `loud=dud` and `all`, or registered functions, with settings given by name."""
    known = all_methods()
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
            if kind and name in known and name != kind:
                raise MechuqError(f"{name!r} is already a method: give this use of {kind} another name.")
            kinds[name] = kind or name
    for name in settings:
        require_choice("method in the settings", name, kinds)
    return [_config(name, kind, known[kind], settings.get(name, {}), preset) for name, kind in kinds.items()]


def _config(name: str, kind: str, found: Method, given: Mapping[str, Any], preset: str) -> MethodConfig:
    defaults = found.defaults
    for key, value in given.items():
        require_choice(f"setting of {name}", key, [*defaults, *COMMON_SETTINGS])
        default = {**defaults, "limit": 1}.get(key)
        if default is not None and not isinstance(value, _ACCEPTED_TYPES.get(type(default), type(default))):
            raise MechuqError(
                f"The setting {name}.{key} takes a value like {json.dumps(default, default=str)}, not {value!r}."
            )
    chosen = {"probe": found.probe or "linear", **defaults, **(found.paper if preset == "paper" else {}), **given}
    probe, limit = chosen.pop("probe"), chosen.pop("limit", None)
    probe_kind(probe)  # refuses an unknown one
    if limit is not None and limit < 1:
        raise MechuqError(f"The limit of {name} must be at least 1, not {limit}.")
    try:
        stored = json.loads(json.dumps(chosen))
    except TypeError as error:
        raise MechuqError(f"The settings of {name} are stored, so they must be numbers, texts or lists.") from error
    return MethodConfig(name, kind, stored, probe, probability=found.probability, limit=limit)
