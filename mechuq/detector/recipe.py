"""How a run applied a method: all that a detector needs to apply it in the same way to other examples.

Detectors that earlier releases saved differ only in their recipes, so all that handles them is here: the defaults of
`Recipe`'s later fields, `Recipe.from_json`, `require_code` and `_FIRST_SAMPLES`.
"""

import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from mechuq.errors import MechuqError
from mechuq.methods.config import MethodConfig
from mechuq.model.fingerprint import other_model
from mechuq.runs.folder import named_arrays
from mechuq.runs.joining import EXTERNAL
from mechuq.runs.run import Run
from mechuq.runs.upgrade import upgrade

# What serves a method's figures, and its features do not depend on.
_DESCRIPTIVE = ("similarity", "noise_ratio", "note", "sweeps", "named")
_PROMPTING = ("instruction", "query", "shots_in_system", "shots", "max_prompt_tokens")
_ANSWERING = (*_PROMPTING, "max_new_tokens", "multiline", "answer_after", "stop_at")

# What the sampling methods drew before that became a setting, which older runs and detectors therefore lack.
_SAMPLING = ("ln_entropy", "semantic_entropy", "semantic_entropy_discrete", "eigenscore", "p_true", "sep")
_FIRST_SAMPLES = dict.fromkeys(_SAMPLING, 10) | {"sar": 5}


@dataclass(frozen=True)
class Recipe:
    """The parts of a run's manifest, with one of its methods and that one's `name`."""

    name: str
    method: dict[str, Any]
    model: dict[str, Any]
    settings: dict[str, Any]
    shots: list[dict[str, Any]]
    created: str
    code: dict[str, Any] | None = None  # a digest of the method, if it is the user's own
    edits: list[dict[str, Any]] = field(default_factory=list)
    templated: bool = False  # whether every question was a whole prompt, as token ids are

    @classmethod
    def of(cls, run: Run, name: str) -> "Recipe":
        model, settings, shots, created = (run.manifest[key] for key in ("model", "settings", "shots", "created"))
        code = run.manifest["code"].get(name)
        edits, templated = run.manifest["edits"], all(one.templated for one in run.examples() if not one.error)
        method = run.folder.with_prepared(run.methods[name].to_json())
        return cls(name, method, model, settings, shots, created, code, edits, templated)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Recipe":
        upgraded = upgrade(stored)
        return cls(**stored | {"model": upgraded["model"], "settings": upgraded["settings"]})

    @property
    def loading(self) -> dict[str, Any]:
        """The arguments of `mechuq.load` with which the run's model was loaded."""
        return {key: self.model[key] for key in ("dtype", "chat", "chat_template") if self.model.get(key) is not None}

    @cached_property
    def config(self) -> MethodConfig:
        return MethodConfig.from_json(self.name, self.method)

    def require_model(self, description: dict[str, Any]) -> None:
        if difference := other_model(self.model, description, any_dtype=True):
            raise MechuqError(f"This detector was fitted for {difference}, and not for {description['name']}.")
        if (then := self.model.get("dtype")) != (now := description.get("dtype")):
            warnings.warn(f"This detector was fitted in {then}, so its risks may be off in {now}.", stacklevel=4)

    def require_code(self, now: Any) -> None:
        """Refuse a user's method whose code has changed. An older digest may differ without that, so it only warns."""
        from mechuq.runs.code import is_same_code  # which needs torch

        if not is_same_code(self.code, now):  # type: ignore[arg-type]
            message = f"The code of {self.name} has changed since this detector was fitted"
            if "parts" in (self.code or {}) and "parts" in now:
                raise MechuqError(f"{message}: fit it again.")
            warnings.warn(f"{message}, so its risks may be off.", stacklevel=2)

    def find_in(self, run: Run) -> tuple[Run, str]:
        """The run, with `fused` put together if need be, and its name for this method with these settings."""
        self.require_model(run.manifest["model"])
        if (then := self.model["interventions"]) != (now := run.manifest["model"]["interventions"]):
            warn_of_interventions(", ".join(then) or "nothing", ", ".join(now) or "nothing")
        if self.config.is_fused:
            parts = [replace(self, name=part["name"], method=part) for part in self.method["prepared"]["parts"]]
            name = "_fused"  # which no stored method can be named
            run = run.with_fused([part._name_in(run) for part in parts], name)
        else:
            name = self._name_in(run)
        if self.code and name in run.manifest["code"]:
            self.require_code(run.manifest["code"][name])
        if changed := [key for key in _ANSWERING if run.manifest["settings"].get(key) != self.settings.get(key)]:
            warnings.warn(f"{run.path} differs from training in {changed[0]}, so risks may be off.", stacklevel=3)
        return run, name

    def _name_in(self, run: Run) -> str:
        names = sorted(run.of_kind(self.method["kind"]), key=lambda name: name != self.name)
        if self.method["kind"] == EXTERNAL:  # only their names tell other tools' scores apart
            names = [run.first_of_kind([EXTERNAL], self.name)]
        differences = {name: self._difference(run.methods[name].to_json()) for name in names}
        if all(differences.values()):
            has = f"its {names[0]} with {differences[names[0]]}" if names else f"no {self.method['kind']}"
            raise MechuqError(f"{run.path} has {has}: score the file of questions in its place.")
        return next(name for name in names if not differences[name])

    def _difference(self, method: dict[str, Any]) -> str | None:
        ours, theirs = _decisive(named_arrays(self.method)), _decisive(method)
        keys = [key for key in ours if key in theirs and ours[key] != theirs[key]]
        return f"{keys[0]}={theirs[keys[0]]!r:.60}, not {ours[keys[0]]!r:.60}" if keys else None


def warn_of_interventions(then: str, now: str) -> None:
    """Trying a detector on a model that is ablated or steered is an experiment, and no mistake."""
    message = f"This detector was fitted with {then} acting on the model, so its risks may be off with {now}."
    warnings.warn(message, stacklevel=2)


def _decisive(method: dict[str, Any]) -> dict[str, Any]:
    prepared = method["prepared"] if isinstance(method["prepared"], dict) else {"prepared": method["prepared"]}
    samples = _FIRST_SAMPLES.get(method["kind"])
    unstated = {"samples": samples, "temperature": 1.0} if samples else {}
    return {key: value for key, value in (unstated | method["settings"] | prepared).items() if key not in _DESCRIPTIVE}
