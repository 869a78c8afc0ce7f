"""What decides a run's answers, and so cannot change within a folder.

Each value is the first of these that there is: the caller's, the folder's, that of the run whose answers are being
scored, and the default of the preset or the task.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, TypeVar

from mechuq.data import Example
from mechuq.errors import MechuqError, require_choice
from mechuq.model.decoding import Decoding
from mechuq.model.tasks import PromptStyle, decoding_for
from mechuq.options import RunOptions, among
from mechuq.runs.shots import GROUP, affordable_shots, taken_by, what_leaves
from mechuq.runs.upgrade import as_first_read

T = TypeVar("T", PromptStyle, Decoding)
PRESETS = ("default", "paper")


@dataclass(frozen=True)
class Setup:
    """A run's prompt, decoding and choice of examples.

    Attributes:
        leaves: What leaves the run with a shot: its "group", or only its "question".
        default_rule: The label rule of the examples whose own is `match`. None in a run from before that rule.
    """

    style: PromptStyle
    decoding: Decoding
    shots: Sequence[Example] = ()
    seed: int = 0
    unanswerable: bool = False
    first_shots: bool = False
    preset: str = "default"
    leaves: str = GROUP
    default_rule: str | None = "match"

    @classmethod
    def of(cls, manifest: Mapping[str, Any]) -> "Setup":
        settings = manifest["settings"]
        return cls(
            from_settings(PromptStyle, settings),
            from_settings(Decoding, settings),
            [Example(**shot) for shot in manifest["shots"]],
            settings["seed"],
            settings["unanswerable"],
            settings["first_shots"],
            manifest["preset"],
            manifest["shots_leave_with"],
            manifest["default_rule"],
        )

    @property
    def settings(self) -> dict[str, Any]:
        shots = {"shots": [shot.id for shot in self.shots], "first_shots": self.first_shots}
        choices = {"seed": self.seed, "unanswerable": self.unanswerable, **shots}
        return choices | asdict(self.style) | asdict(self.decoding)

    def pool(self, examples: Sequence[Example]) -> list[Example]:
        """The examples that the run can take."""
        taken = taken_by(examples, self.shots, self.leaves)
        return [one for one in examples if one.id not in taken and (one.answerable or self.unanswerable)]


def first_setup(preset: str | None, source: Setup | None) -> Setup:
    """What a new folder starts from. `source` is the setup of the run whose answers are to be scored."""
    if source is None:
        rule = "rouge_l" if preset == "paper" else "match"
        return Setup(PromptStyle(shots_in_system=False), Decoding(), default_rule=rule)
    style = replace(source.style, thinking=False)  # the answers come without their reasoning
    return Setup(style, Decoding(), source.shots, leaves=source.leaves, default_rule=source.default_rule or "rouge_l")


def settle(
    setup: Setup, examples: Sequence[Example], given: RunOptions, is_stored: bool, source: Setup | None
) -> Setup:
    """The folder's setup, or a first one, with what the caller has given."""
    if preset := given.get("preset"):
        require_choice("preset", preset, PRESETS)
        is_paper = preset == "paper"
        style = setup.style if source else replace(setup.style, shots_in_system=is_paper)
        setup = replace(setup, preset=preset, first_shots=is_paper, style=style)
    setup = replace(setup, **among(["seed", "first_shots", "unanswerable"], given))
    if source and source.unanswerable:
        setup = replace(setup, unanswerable=True)
    setup = _with_shots(setup, examples, given.get("shots"), are_chosen=is_stored or source is not None)
    if not (pool := [example for example in setup.pool(examples) if not example.error]):
        raise MechuqError(f"None of the {len(examples)} examples is left to answer after {len(setup.shots)} shots.")

    style = _style(setup, None if source and given.get("style") == PromptStyle() else given.get("style"), pool[0])
    decoding = _changed(setup.decoding if is_stored else decoding_for(pool, style.query), given.get("decoding"))
    if style.thinking and not decoding.answer_after:
        raise MechuqError('With thinking, say what ends the reasoning, as in --answer-after "</think>".')
    return replace(setup, style=style, decoding=decoding)


def as_in_run(examples: Sequence[Example], default_rule: str | None) -> list[Example]:
    """The examples under a run's own label rule. A run from before tasks goes on as it began, without them."""
    if default_rule is not None:
        return [replace(one, label_rule=default_rule) if _takes_default_rule(one) else one for one in examples]
    return as_first_read(examples)


def _takes_default_rule(example: Example) -> bool:
    """`match` reads the letter of an option, which ROUGE-L cannot."""
    return example.label_rule == "match" and not example.choices


def from_settings(kind: type[T], settings: Mapping[str, Any]) -> T:
    """The style or the decoding in a manifest's settings. An older one may lack some fields."""
    return kind(**{field.name: settings[field.name] for field in fields(kind) if field.name in settings})


def _with_shots(
    setup: Setup, examples: Sequence[Example], given: int | Sequence[Example] | None, are_chosen: bool
) -> Setup:
    """Shots are chosen once: data that is added later must not change them."""
    if given is None or isinstance(given, int):
        if are_chosen and given in (None, len(setup.shots)):
            return setup
        given = affordable_shots(examples, given, setup.seed, setup.first_shots)
    elif are_chosen and [shot.id for shot in given] == [shot.id for shot in setup.shots]:
        return replace(setup, shots=given)
    return replace(setup, shots=given, leaves=what_leaves(examples, given))


def _style(setup: Setup, given: PromptStyle | Mapping[str, Any] | None, example: Example) -> PromptStyle:
    style = _changed(setup.style, given)
    if style.shots_in_system is None:
        style = replace(style, shots_in_system=bool(setup.style.shots_in_system))
    if setup.unanswerable and style.instruction is None:
        style = replace(style, instruction=f'{style.instruction_for(example)} If there is none, say "unanswerable".')
    return style


def _changed(start: T, given: T | Mapping[str, Any] | None) -> T:
    """An object is taken whole, and a dict changes only the fields that it has."""
    if not isinstance(given, Mapping):
        return given or start
    for name in given:
        require_choice(f"field of {type(start).__name__}", name, [field.name for field in fields(start)])
    return replace(start, **among(given, given))
