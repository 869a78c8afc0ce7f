"""One question, outside any run."""

from collections.abc import Sequence
from typing import NamedTuple

from mechuq.data import Example
from mechuq.engine.generation import greedy
from mechuq.engine.reading import Prefill, Reading, prefill, read
from mechuq.model.decoding import Answer, Decoding
from mechuq.model.model import Model
from mechuq.model.prompts import Prompt, Prompter


class Answered(NamedTuple):
    start: Prefill
    answer: Answer
    clean: Reading


def answer_alone(
    model: Model, prompter: Prompter, example: Example, prompt: Prompt, decoding: Decoding, sites: Sequence[str] = ()
) -> Answered:
    """The example's response, or else the model's own answer, with the clean pass over it."""
    if example.response is not None:
        answer, [start] = prompter.answer(example, decoding), prefill(model, [prompt], sites=sites)
        return Answered(start, answer, read(model, [start], [answer.ids])[0])
    prompter.require_answerable(example, decoding)
    [start] = prefill(model, [prompt], sites=sites, room=min(decoding.max_new_tokens, model.window))
    return Answered(start, *greedy(model, [start], decoding)[0])
