"""How a run applied a method: all that it takes to apply it in the same way to other examples."""

import warnings
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from mechuq.errors import MechuqError
from mechuq.methods.fusion import is_fusion
from mechuq.runs.joining import EXTERNAL
from mechuq.runs.run import Run
from mechuq.runs.schema import other_model

# What serves a method's figures, and its features do not depend on.
_DESCRIPTIVE = ("similarity", "noise_ratio", "note", "sweeps")
_UNTOUCHED: dict[str, Any] = {"interventions": []}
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
        code = run.manifest.get("code", {}).get(name)
        edits, templated = run.manifest.get("edits", []), all(one.templated for one in run.examples() if not one.error)
        return cls(name, asdict(run.methods[name]), model, settings, shots, created, code, edits, templated)

    @property
    def loading(self) -> dict[str, Any]:
        """The arguments of `mechuq.load` with which the run's model was loaded."""
        return {key: self.model[key] for key in ("dtype", "chat", "chat_template") if self.model.get(key) is not None}

    @property
    def fuses(self) -> bool:
        return is_fusion(self.method["kind"], self.method["probe"])

    def require_model(self, description: dict[str, Any]) -> None:
        if difference := other_model(self.model | _UNTOUCHED, description | _UNTOUCHED, any_dtype=True):
            raise MechuqError(f"This detector was fitted for {difference}, and not for {description['name']}.")
        if (then := self.model.get("dtype")) != (now := description.get("dtype")):
            warnings.warn(f"This detector was fitted in {then}, so its risks may be off in {now}.", stacklevel=4)

    def warn_of_interventions(self, now: list[str]) -> None:
        """Trying a detector on a model that is ablated or steered is an experiment, and no mistake."""
        if (then := self.model.get("interventions", [])) != now:
            fitted, used = (", ".join(names) or "nothing" for names in (then, now))
            message = (
                f"This detector was fitted with {fitted} acting on the model, so its risks may be off with {used}."
            )
            warnings.warn(message, stacklevel=4)

    def find_in(self, run: Run) -> tuple[Run, str]:
        """The run, with `fused` put together if need be, and its name for this method with these settings."""
        self.require_model(run.manifest["model"])
        self.warn_of_interventions(run.manifest["model"].get("interventions", []))
        if self.fuses and not self.is_like(run.manifest["methods"].get(self.name)):
            parts = [replace(self, name=part["name"], method=part) for part in self.method["prepared"]["parts"]]
            name = "_fused"  # which no stored method can be named
            run = run.with_fused([part._name_in(run) for part in parts], name)
        else:
            name = self._name_in(run)
        from mechuq.runs.code import is_same_code

        changed = [key for key in _ANSWERING if run.manifest["settings"].get(key) != self.settings.get(key)]
        if self.code and not is_same_code(self.code, run.manifest.get("code", {}).get(name, self.code)):
            changed.append(f"the code of {name}")
        if changed:
            warnings.warn(f"{run.path} differs from training in {changed[0]}, so risks may be off.", stacklevel=3)
        return run, name

    def _name_in(self, run: Run) -> str:
        names = sorted(run.of_kind(self.method["kind"]), key=lambda name: name != self.name)
        if self.method["kind"] == EXTERNAL:  # only their names tell other tools' scores apart
            names = [run.first_of_kind([EXTERNAL], self.name)]
        differences = {name: self._difference(asdict(run.methods[name])) for name in names}
        if all(differences.values()):
            has = f"its {names[0]} with {differences[names[0]]}" if names else f"no {self.method['kind']}"
            raise MechuqError(f"{run.path} has {has}: score the file of questions in its place.")
        return next(name for name in names if not differences[name])

    def is_like(self, method: dict[str, Any] | None) -> bool:
        """Whether a manifest's entry is this recipe's own, as in the folder of an unfinished file."""
        return method is not None and all(method[key] == self.method[key] for key in ("kind", "settings", "prepared"))

    def _difference(self, method: dict[str, Any]) -> str | None:
        ours, theirs = _decisive(self.method), _decisive(method)
        keys = [key for key in ours if key in theirs and ours[key] != theirs[key]]
        return f"{keys[0]}={theirs[keys[0]]!r:.60}, not {ours[keys[0]]!r:.60}" if keys else None


def _decisive(method: dict[str, Any]) -> dict[str, Any]:
    prepared = method["prepared"] if isinstance(method["prepared"], dict) else {"prepared": method["prepared"]}
    samples = _FIRST_SAMPLES.get(method["kind"])
    unstated = {"samples": samples, "temperature": 1.0} if samples else {}
    return {key: value for key, value in (unstated | method["settings"] | prepared).items() if key not in _DESCRIPTIVE}
