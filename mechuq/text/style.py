"""The words around a question: the user's, or those of its task."""

import string
from dataclasses import dataclass

from mechuq.data import Example
from mechuq.errors import MechuqError
from mechuq.text.tasks import default_instruction, default_query, with_options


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
