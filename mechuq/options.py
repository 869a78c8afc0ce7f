"""The options of a run, each declared once: for `mechuq.run`, for the command line and for study files.

An option that is None was left out. It then takes the value that the run folder holds, or else its default.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypedDict

if TYPE_CHECKING:
    from mechuq.data import Example
    from mechuq.hooks import Edit
    from mechuq.model.decoding import Decoding
    from mechuq.model.tasks import PromptStyle


class Option(NamedTuple):
    """`kind` is the option's type in a study file, and None where neither a file nor a flag gives it as it is."""

    kind: type | None
    help: str


class RunOptions(TypedDict, total=False):
    """The keyword arguments of `mechuq.run`."""

    settings: Annotated[
        Mapping[str, Mapping[str, Any]] | None,
        Option(dict, "The methods' settings, by name. Every method also takes `limit` and `probe`."),
    ]
    limit: Annotated[int | None, Option(int, "Take a seeded sample of this size. A larger one contains a smaller one.")]
    shots: Annotated[
        "int | Sequence[Example] | None",
        Option(int, "Worked examples in the prompt. The default is 3, or none if the data has prompts or answers."),
    ]
    seed: Annotated[int | None, Option(int, "Fixes the sample, the shots and all randomness. The default is 0.")]
    preset: Annotated[str | None, Option(str, "default, or paper for the papers' settings where ours differ.")]
    style: Annotated[
        "PromptStyle | Mapping[str, Any] | None",
        Option(None, "The words around the questions: a `PromptStyle`, or a dict with some of its fields."),
    ]
    decoding: Annotated[
        "Decoding | Mapping[str, Any] | None",
        Option(None, "Where an answer ends: a `Decoding`, or a dict with some of its fields. The default is by task."),
    ]
    edits: Annotated[
        "Sequence[Edit] | None", Option(None, "`Edit`s that act in every pass. The folder and its detectors keep them.")
    ]
    label: Annotated[str | None, Option(str, "The rule that says which answers are right. The default is by task.")]
    unanswerable: Annotated[bool | None, Option(bool, "Keep questions that have no answer, where a refusal is right.")]
    first_shots: Annotated[bool | None, Option(bool, "Take the first examples as shots, as the paper preset does.")]
    progress: Annotated[bool | None, Option(None, "Show a progress bar, which is the default.")]
    shard: Annotated[str | None, Option(None, 'Such as "2/8": do that share. Other processes can do the rest.')]
    batch_size: Annotated[int | None, Option(int, "The most examples in a batch. The default is as many as fit.")]
    recompute: Annotated[
        Sequence[str] | None, Option(list, "Methods whose stored results are to be discarded and computed again.")
    ]
    harmless: Annotated[
        Sequence[str] | None, Option(list, "Your own methods that were edited in a way that changes no result.")
    ]


RUN_OPTIONS: dict[str, Option] = {name: hint.__metadata__[0] for name, hint in RunOptions.__annotations__.items()}

# What follows is flat, as flags and the keys of a study file are. Each group is the arguments of one call.
RUNNING = {
    "methods": Option(list, "Names from `mechuq methods`, or all. NAME=METHOD runs a method under another name."),
    **{name: option for name, option in RUN_OPTIONS.items() if option.kind},
}
READING = {
    "context": Option(bool, "Give or withhold passages. The default is by dataset."),
    "pairs": Option(bool, "Score HaluEval's own right and hallucinated answers, and generate none."),
    "split": Option(str, "Which split of a hub dataset, such as train, or which sheet of a workbook."),
    "columns": Option(dict, "Your name for a column, such as question=Frage."),
    "encoding": Option(str, "The encoding of a text file. The default is UTF-8."),
    "templated": Option(bool, "Take each question as the whole prompt, already in the model's format."),
    "requests": Option(str, "If the data is the output of an OpenAI or vLLM batch, its input file."),
}
STYLE = {
    "instruction": Option(str, "Your own system message."),
    "query": Option(str, "Your own format for a question, with {question} and perhaps {context}."),
    "shots_in_system": Option(bool, "Put the shots in the system message, as the paper preset does."),
    "thinking": Option(bool, "Turn on the chat template's switch for reasoning."),
    "max_prompt_tokens": Option(int, "Shorten the context of a longer prompt, and flag it."),
}
DECODING = {
    "max_new_tokens": Option(int, "The most tokens in an answer."),
    "multiline": Option(bool, "Do not end an answer at a line end."),
    "answer_after": Option(str, "The text that ends the reasoning, such as </think>."),
    "stop_at": Option(str, "A text before which an answer ends."),
}
LOADING = {
    "device": Option(str, "Such as cpu, cuda:1 or auto. The default is CUDA if there is one."),
    "dtype": Option(str, "float32, bfloat16 or float16. The default is by checkpoint on CUDA, and else float32."),
    "revision": Option(str, "The model's branch, tag or commit."),
    "chat": Option(bool, "Use the model's chat template, if it has one."),
    "chat_template": Option(str, "A file with a chat template, for a chat model that ships none."),
}
ALL = RUNNING | READING | STYLE | DECODING | LOADING


def among(group: Iterable[str], values: Mapping[str, Any]) -> dict[str, Any]:
    """The options of one group that were given."""
    return {name: values[name] for name in group if values.get(name) is not None}


def run_arguments(values: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of `mechuq.run`, from flat options."""
    return {**among(RUNNING, values), "style": among(STYLE, values), "decoding": among(DECODING, values)}
