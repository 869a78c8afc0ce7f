"""One run of a study. Its options are those of `mechuq run`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mechuq.data import Example, read_examples
from mechuq.errors import MechuqError, require_choice
from mechuq.labels import check_rule
from mechuq.methods.registry import require_name
from mechuq.options import ALL, LOADING, READING, among, run_arguments

OPTIONS: dict[str, Any] = {name: option.kind for name, option in ALL.items()}
OWN: dict[str, type] = {"model": str, "data": str, "answers_of": str, "labels": list, "transfer": bool}
_CALLED = {str: "a text", bool: "true or false", int: "a whole number", list: "a list of texts", dict: "a table"}
REPORT = "report"


@dataclass(frozen=True)
class Entry:
    """A run that is yet to be made.

    Attributes:
        name: That of its folder.
        model: A hub name or a folder.
        data: A file, or a dataset's name.
        answers_of: In place of data, the name of an earlier run, whose answers this model scores as a proxy.
        labels: Further rules, such as "nli", whose labels are stored once the run is complete.
        transfer: Whether the report carries probes between this run and the others of its model.
        options: Those of `mechuq run`, with underscores. `--set` is `settings`, as in `mechuq.run`.
    """

    name: str
    model: str
    data: str | None = None
    answers_of: str | None = None
    labels: list[str] = field(default_factory=list)
    transfer: bool = True
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_name(self.name, "a run", taken=[self.name] if self.name.lower() == REPORT else [])
        if (self.data is None) == (self.answers_of is None):
            raise MechuqError("Give either data or answers_of.")
        for key, kind in OWN.items():
            if (value := getattr(self, key)) is not None:
                _require_type(key, value, kind)
        for rule in self.labels:
            check_rule(rule)
        for key, value in self.options.items():
            require_choice("option", key, OPTIONS)
            _require_type(key, value, OPTIONS[key])
        for key, kind in (("settings", dict), ("columns", str)):
            for name, value in self.options.get(key, {}).items():
                _require_type(f"{key}.{name}", value, kind)

    @property
    def loading(self) -> dict[str, Any]:
        """The arguments of `mechuq.load`."""
        return {"name": self.model, **among(LOADING, self.options)}

    @property
    def running(self) -> dict[str, Any]:
        """The options of `mechuq.run`."""
        return run_arguments(self.options)

    def examples(self) -> list[Example]:
        return read_examples(self.data, **among(READING, self.options))


def _require_type(key: str, value: Any, kind: type) -> None:
    items = value if isinstance(value, list) else []
    if type(value) is not kind or not all(isinstance(item, str) for item in items):
        raise MechuqError(f"{key} takes {_CALLED[kind]}, not {value!r:.60}.")
