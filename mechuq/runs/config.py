"""What decides a run's answers, and so cannot change within a folder.

Each value is the first of these that there is: the caller's, the folder's, that of the run whose answers are being
scored, and the default of the preset or the task.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import date
from typing import Any, TypeVar

from mechuq.data import Example, choose_shots
from mechuq.errors import MechuqError, require_choice
from mechuq.hooks import Edit
from mechuq.model.decoding import Decoding
from mechuq.model.prompts import Prompter
from mechuq.model.tasks import PromptStyle, decoding_for, shots_for
from mechuq.model.tokens import Text
from mechuq.options import RunOptions, among
from mechuq.runs.folder import example_to_json
from mechuq.runs.interventions import edit_from_json, edit_to_json
from mechuq.runs.upgrade import as_first_read

T = TypeVar("T", PromptStyle, Decoding)
PRESETS = ("default", "paper")
_CHOICES = ("seed", "unanswerable", "first_shots")
_BESIDE_SETTINGS = ("preset", "shots_leave_with", "default_rule")
MOST_SHARE = 0.05
GROUP, QUESTION = "group", "question"


@dataclass(frozen=True)
class RunConfig:
    """A run's prompt, decoding, edits and choice of examples.

    Attributes:
        shots_leave_with: What is left out of the run along with a shot: its "group", or only its "question".
        default_rule: The label rule of the examples whose own is `match`. None in a run from before that rule.
        created: The date that prompts show, where a chat template writes one.
    """

    style: PromptStyle
    decoding: Decoding
    shots: Sequence[Example] = ()
    seed: int = 0
    unanswerable: bool = False
    first_shots: bool = False
    preset: str = "default"
    shots_leave_with: str = GROUP
    default_rule: str | None = "match"
    edits: Sequence[Edit] = ()
    created: date = field(default_factory=date.today)

    @classmethod
    def from_json(cls, manifest: Mapping[str, Any]) -> "RunConfig":
        """From a manifest that has been through `upgrade`."""
        settings = manifest["settings"]
        return cls(
            style=PromptStyle(**{key: settings[key] for key in _field_names(PromptStyle)}),
            decoding=Decoding(**{key: settings[key] for key in _field_names(Decoding)}),
            shots=[Example(**shot) for shot in manifest["shots"]],
            edits=[edit_from_json(edit) for edit in manifest["edits"]],
            created=date.fromisoformat(manifest["created"]),
            **{key: settings[key] for key in _CHOICES},
            **{key: manifest[key] for key in _BESIDE_SETTINGS},
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "created": self.created.isoformat(),
            "settings": self.settings,
            "shots": [example_to_json(shot) for shot in self.shots],
            "edits": [edit_to_json(edit) for edit in self.edits],
            **{key: getattr(self, key) for key in _BESIDE_SETTINGS},
        }

    @property
    def settings(self) -> dict[str, Any]:
        """What a folder's answers depend on, apart from the model."""
        choices = {key: getattr(self, key) for key in _CHOICES} | {"shots": [shot.id for shot in self.shots]}
        return choices | asdict(self.style) | asdict(self.decoding)

    def prompter(self, text: Text) -> Prompter:
        return Prompter(text, self.style, self.shots, self.created)

    def pool(self, examples: Sequence[Example]) -> list[Example]:
        """The examples that the run can take."""
        taken = taken_by(examples, self.shots, self.shots_leave_with)
        return [one for one in examples if one.id not in taken and (one.answerable or self.unanswerable)]


def first_config(preset: str | None, source: RunConfig | None) -> RunConfig:
    """What a new folder starts from. `source` is the config of the run whose answers are to be scored."""
    if source is None:
        rule = "rouge_l" if preset == "paper" else "match"
        return RunConfig(PromptStyle(shots_in_system=False), Decoding(), default_rule=rule)
    style = replace(source.style, thinking=False)  # the answers come without their reasoning
    return RunConfig(
        style,
        Decoding(),
        source.shots,
        shots_leave_with=source.shots_leave_with,
        default_rule=source.default_rule or "rouge_l",
    )


def settle(
    config: RunConfig, examples: Sequence[Example], given: RunOptions, is_stored: bool, source: RunConfig | None
) -> RunConfig:
    """The folder's config, or a first one, with what the caller has given."""
    if preset := given.get("preset"):
        require_choice("preset", preset, PRESETS)
        is_paper = preset == "paper"
        style = config.style if source else replace(config.style, shots_in_system=is_paper)
        config = replace(config, preset=preset, first_shots=is_paper, style=style)
    config = replace(config, **among([*_CHOICES, "edits"], given))
    if source and source.unanswerable:
        config = replace(config, unanswerable=True)
    config = _with_shots(config, examples, given.get("shots"), are_chosen=is_stored or source is not None)
    if not (pool := [example for example in config.pool(examples) if not example.error]):
        raise MechuqError(f"None of the {len(examples)} examples is left to answer after {len(config.shots)} shots.")

    style = _style(config, None if source and given.get("style") == PromptStyle() else given.get("style"), pool[0])
    decoding = _changed(config.decoding if is_stored else decoding_for(pool, style.query), given.get("decoding"))
    if style.thinking and not decoding.answer_after:
        raise MechuqError('With thinking, say what ends the reasoning, as in --answer-after "</think>".')
    return replace(config, style=style, decoding=decoding)


def with_default_rule(examples: Sequence[Example], default_rule: str | None) -> list[Example]:
    """The examples under a run's own label rule. A run from before tasks goes on as it began, without them."""
    if default_rule is not None:
        return [replace(one, label_rule=default_rule) if _takes_default_rule(one) else one for one in examples]
    return as_first_read(examples)


def _takes_default_rule(example: Example) -> bool:
    """`match` reads the letter of an option, which ROUGE-L cannot."""
    return example.label_rule == "match" and not example.choices


def _field_names(kind: type[T]) -> list[str]:
    return [declared.name for declared in fields(kind)]


def _with_shots(
    config: RunConfig, examples: Sequence[Example], given: int | Sequence[Example] | None, are_chosen: bool
) -> RunConfig:
    """Shots are chosen once: data that is added later must not change them."""
    if given is None or isinstance(given, int):
        if are_chosen and given in (None, len(config.shots)):
            return config
        given = affordable_shots(examples, given, config.seed, config.first_shots)
    elif are_chosen and [shot.id for shot in given] == [shot.id for shot in config.shots]:
        return replace(config, shots=given)
    return replace(config, shots=given, shots_leave_with=what_leaves(examples, given))


def _style(config: RunConfig, given: PromptStyle | Mapping[str, Any] | None, example: Example) -> PromptStyle:
    style = _changed(config.style, given)
    if style.shots_in_system is None:
        style = replace(style, shots_in_system=bool(config.style.shots_in_system))
    if config.unanswerable and style.instruction is None:
        style = replace(style, instruction=f'{style.instruction_for(example)} If there is none, say "unanswerable".')
    return style


def _changed(start: T, given: T | Mapping[str, Any] | None) -> T:
    """An object is taken whole, and a dict changes only the fields that it has."""
    if not isinstance(given, Mapping):
        return given or start
    for name in given:
        require_choice(f"field of {type(start).__name__}", name, _field_names(type(start)))
    return replace(start, **among(given, given))


def affordable_shots(examples: Sequence[Example], count: int | None, seed: int, first: bool) -> list[Example]:
    """`count` shots, or as many as suit the data, at the cost of no more than a small share of it.

    A shot could give away the answers of its group, so the group leaves the run with it. Where groups are large, shots
    come from the small ones. Where there are no small ones, only a shot's own question leaves.
    """
    readable = [example for example in examples if not example.error]
    wanted = shots_for(readable) if count is None else count
    shots = choose_shots(readable, wanted, seed, first)
    if _is_affordable(readable, shots, GROUP):
        return shots
    sizes, largest = Counter(example.group for example in readable), _allowance(readable, shots) / wanted
    small = [one for one in readable if sizes[one.group] <= largest and one.answerable and one.references]
    if len({example.group for example in small}) >= wanted:
        return choose_shots(small, wanted, seed, first)
    return shots if count is not None or _is_affordable(readable, shots, QUESTION) else []


def what_leaves(examples: Sequence[Example], shots: Sequence[Example]) -> str:
    return GROUP if _is_affordable(examples, shots, GROUP) else QUESTION


def taken_by(examples: Sequence[Example], shots: Sequence[Example], leaves: str) -> set[str]:
    """The ids of the examples that leave the run with the shots."""

    def key(example: Example) -> object:
        return example.group if leaves == GROUP else (example.group, example.question, *(example.choices or []))

    keys = {key(shot) for shot in shots}
    return {example.id for example in examples if key(example) in keys}


def _is_affordable(examples: Sequence[Example], shots: Sequence[Example], leaves: str) -> bool:
    return len(taken_by(examples, shots, leaves)) <= _allowance(examples, shots)


def _allowance(examples: Sequence[Example], shots: Sequence[Example]) -> float:
    """Even in a small file, each shot may take one more example with it."""
    return max(MOST_SHARE * len(examples), 2 * len(shots))
