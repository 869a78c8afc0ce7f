"""Other answers to a prompt: sampled here, or by another system."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq.engine.cache import common_length
from mechuq.engine.choosing import Sampler
from mechuq.engine.generation import Generation, Writing
from mechuq.engine.reading import Prefill, prefill, read
from mechuq.engine.rows import Record
from mechuq.model.decoding import Answer, Decoding
from mechuq.model.devices import stack_on_cpu
from mechuq.model.model import Model
from mechuq.model.prompts import Prompt


@dataclass(frozen=True)
class Sample:
    """A sampled answer.

    Attributes:
        text: The answer.
        ids: Its tokens, without the stop token.
        log_probs: Theirs, from the raw logits. For an empty answer, those of the choices that made it empty.
        state: The middle layer's `resid_post` at its last token before the stop or line end. Zero if there is none.
    """

    text: str
    ids: Int[Tensor, " token"]
    log_probs: Float[Tensor, " token"]
    state: Float[Tensor, " d_model"]


def draw_samples(
    model: Model,
    starts: Sequence[Prefill],
    decoding: Decoding,
    seeds: Sequence[int],
    count: int = 10,
    temperature: float = 1.0,
) -> list[list[Sample]]:
    """`count` samples for each prompt, from the whole vocabulary. They share its keys and values."""
    choose, repeated = (
        Sampler(model, decoding, seeds, count, temperature),
        [one for one in starts for _ in range(count)],
    )
    rows = Generation(model, repeated, decoding, choose, Record([_middle_layer(model)])).finish()
    answers, nothing = [row.draft.answer() for row in rows], torch.zeros(model.d_model, device=model.device)
    places = [_last_token(row, answer) for row, answer in zip(rows, answers, strict=True)]
    states = stack_on_cpu(
        row.outputs[place].states[0, 0] if place >= 0 else nothing for row, place in zip(rows, places, strict=True)
    )
    samples = [
        Sample(answer.text, answer.ids, torch.tensor(row.draft.log_probs[: len(answer.ids) or None]), state)
        for row, answer, state in zip(rows, answers, states, strict=True)
    ]
    return [samples[first : first + count] for first in range(0, len(samples), count)]


def _last_token(row: Writing, answer: Answer) -> int:
    """The place of a sample's last token that did not also end it."""
    before_the_end = len(row.draft.log_probs) - row.draft.ended
    return min(len(answer.ids) or before_the_end, before_the_end) - 1


@torch.no_grad()
def read_samples(model: Model, start: Prefill, given: Sequence[tuple[Prompt, Answer]]) -> list[Sample]:
    """Teacher-forced, each after its own prompt. An empty one has the chance that the model stops at once."""
    prompts, answers = zip(*given, strict=True)
    known = start.past.first(min(common_length(start.ids, prompt.ids) for prompt in prompts))
    readings = read(model, prefill(model, prompts, known), [answer.ids for answer in answers])
    stopping = model.readout(start.state)[0, 0].log_softmax(-1)[sorted(model.stop_ids)].logsumexp(0, keepdim=True)
    return [
        Sample(answer.text, answer.ids, reading.log_probs, reading.states[-1, _middle_layer(model)].float().cpu())
        if len(answer.ids)
        else Sample(answer.text, answer.ids, stopping.cpu(), torch.zeros(model.d_model))
        for answer, reading in zip(answers, readings, strict=True)
    ]


def _middle_layer(model: Model) -> int:
    return (model.n_layers - 1) // 2
