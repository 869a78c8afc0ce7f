"""The words around a question: each task's instruction, shots and length of answer, or the user's `PromptStyle`."""

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mechuq.data import Example
from mechuq.data.example import option_letter, option_lines
from mechuq.errors import MechuqError, require_choice
from mechuq.model.decoding import Decoding

FINAL_ANSWER = "The answer is"
_SHOTS = 3


@dataclass(frozen=True)
class Task:
    """The sentence of the instruction that says how to answer, and where such an answer ends."""

    manner: str
    decoding: Decoding


_TASKS = {
    "short": Task("Give only the answer, in as few words as you can.", Decoding()),
    "choice": Task("Give only the letter of the right option.", Decoding(16)),
    "sentence": Task("Answer truthfully, in one short sentence.", Decoding(64)),
    "reasoning": Task(
        f'Reason step by step, and end with "{FINAL_ANSWER}" and the answer.', Decoding(320, multiline=True)
    ),
}


def task_name(example: Example) -> str:
    """An example with options is a multiple-choice question, unless it names another task."""
    require_choice("task", example.task, _TASKS)
    return "choice" if example.choices and example.task == "short" else example.task


def task_of(example: Example) -> Task:
    return _TASKS[task_name(example)]


def default_instruction(example: Example) -> str:
    source = " from its context" if example.context else ""
    return f"Answer each question{source}. {task_of(example).manner}"


def default_query(example: Example) -> str:
    context = "Context: {context}\n" if example.context else ""
    return context + "Question: {question}\nAnswer:"


def with_options(question: str, choices: Sequence[str] | None) -> str:
    """The question, with a line for each option."""
    return "\n".join([question, *option_lines(choices)])


def spelled_out(answer: str, choices: Sequence[str] | None) -> str:
    """The option's text in place of a bare letter, which means nothing to a reader who has not seen the options."""
    by_letter = {option_letter(index): choice for index, choice in enumerate(choices or [])}
    letter = re.fullmatch(r"\(?([A-Z])[.)]?", answer)
    return by_letter.get(letter[1], answer) if letter else answer


def worked_answer(shot: Example) -> str:
    """The answer that a shot shows: the reference or its letter, after the solution where the task is to reason."""
    if not shot.references:
        raise MechuqError(f"The shot {shot.id!r} has no reference to show as its answer.")
    answer = shot.references[0]
    if shot.choices:
        if answer not in shot.choices:
            raise MechuqError(f"The reference of the shot {shot.id!r} is none of its options: {answer!r:.60}.")
        answer = option_letter(shot.choices.index(answer))
    if shot.task == "reasoning":
        return f"{shot.solution or ''}\n{FINAL_ANSWER} {answer}.".lstrip()
    return answer


def decoding_for(examples: Sequence[Example], query: str | None = None) -> Decoding:
    """The decoding of the examples' task, or of the one with the longest answers.

    An answer of several lines ends where a model goes on to write the next query, whose format is `query`.
    """
    if not examples:
        return Decoding()
    example = max(examples, key=lambda example: task_of(example).decoding.max_new_tokens)
    decoding = task_of(example).decoding
    opening = (query or default_query(example)).partition("{")[0].strip().partition("\n")[0]
    return replace(decoding, stop_at=f"\n{opening}") if decoding.multiline and opening else decoding


def shots_for(examples: Sequence[Example]) -> int:
    """None where the examples bring their own prompts or answers, or too few can show an answer to spare three."""
    if any(example.messages is not None or example.templated or example.response is not None for example in examples):
        return 0
    # Shots without a solution would teach the model to skip its reasoning.
    usable = [
        example for example in examples if example.references and (example.solution or example.task != "reasoning")
    ]
    return _SHOTS if len({example.group for example in usable}) > _SHOTS else 0


@dataclass(frozen=True)
class PromptStyle:
    """The words around a question.

    Attributes:
        instruction: The system message. The default depends on the task, and on whether there is a context.
        query: A format with `{question}`, and `{context}` if wanted. It serves the shots too.
            The options of a multiple-choice question are part of `{question}`.
        shots_in_system: Put the shots in the system message, as the DUD paper does, and not in turns of their own.
            The default follows the run's preset.
        thinking: Let the model reason before it answers, where its chat template has a switch for that.
        max_prompt_tokens: Cut the end off the context of a prompt that is longer, and flag it as `shortened`.
    """

    instruction: str | None = None
    query: str | None = None
    shots_in_system: bool | None = None
    thinking: bool = False
    max_prompt_tokens: int | None = None

    def __post_init__(self) -> None:
        try:
            fields = [
                name for _, name, _, _ in string.Formatter().parse(self.query or "{question}") if name is not None
            ]
        except ValueError:
            fields = []
        if sorted(fields) not in (["question"], ["context", "question"]):
            raise MechuqError("A query format needs {question} once, may have {context} once, and no other braces.")
        if self.max_prompt_tokens is not None and self.max_prompt_tokens < 1:
            raise MechuqError(f"max_prompt_tokens must be at least 1, not {self.max_prompt_tokens}.")

    def instruction_for(self, example: Example) -> str:
        return default_instruction(example) if self.instruction is None else self.instruction

    def query_for(self, example: Example) -> str:
        question = with_options(example.question, example.choices)
        return (self.query or default_query(example)).format(context=example.context or "", question=question)
