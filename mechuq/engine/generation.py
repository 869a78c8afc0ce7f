"""Generating an answer for each of a batch of prompts. The passes that generate it are also its clean pass.

At each step:
1. Choose a token for each open row, and note its log-probability and the entropy.
2. Every few steps, fetch those from the device and see which rows have ended. They leave the batch.
3. Read the chosen tokens, one for each row.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq.engine.cache import Past, common_length, with_room
from mechuq.engine.passes import forward
from mechuq.engine.reading import Prefill, Reading, last_tokens, likelihoods, prefill, read
from mechuq.engine.rows import Output, Record, Row
from mechuq.engine.samplers import Greedy, Sampler, TemperatureSampler
from mechuq.errors import MechuqError
from mechuq.model.decoding import Answer, Decoding, Draft
from mechuq.model.device import stack_on_cpu
from mechuq.model.network import Network
from mechuq.model.prompts import Prompt

# A GPU runs on while the CPU queues the next steps, so a few steps past a row's end cost less than a wait for each.
STEPS_PER_WAIT = 4


@dataclass
class Completion:
    """One row's answer so far.

    Attributes:
        limit: The most tokens that it may take.
        unread: For a model that cannot cache, the tokens that every pass must read again.
        outputs: Of the pass over each token.
    """

    start: Prefill
    draft: Draft
    limit: int
    past: Past
    unread: Int[Tensor, " pos"] | None
    entropies: list[float] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)

    @property
    def state(self) -> Float[Tensor, "1 d_model"]:
        return self.outputs[-1].final if self.outputs else self.start.state[0]

    def reading(self, count: int) -> Reading:
        """Of the first tokens."""
        found = torch.tensor([self.draft.log_probs[:count], self.entropies[:count]])
        return Reading.of(self.start, found, self.outputs[:count])


class Generation:
    """Answers that are being generated. `record` says what to keep of the passes over their tokens."""

    def __init__(
        self, model: Network, starts: Sequence[Prefill], decoding: Decoding, sampler: Sampler, record: Record
    ) -> None:
        self.model, self.sampler, self.record = model, sampler, record
        limits = [min(decoding.max_new_tokens, model.window - len(start.ids)) for start in starts]
        self.cache, pasts = with_room([start.past for start in starts], sum(limits))
        self.rows = [
            Completion(
                start,
                Draft(model.text, model.stop_ids, decoding),
                limit,
                past,
                None if model.shortcuts.cache else start.ids.to(model.device),
            )
            for start, limit, past in zip(starts, limits, pasts, strict=True)
        ]
        self._on_device: list[tuple[list[int], Float[Tensor, "3 open"]]] = []

    def finish(self) -> list[Completion]:
        may_lag = self.sampler.may_lag and self.model.device.type != "cpu"
        for _ in self.steps(STEPS_PER_WAIT if may_lag else 1):
            pass
        return self.rows

    def answers(self) -> list[tuple[Answer, Reading]]:
        """Each finished answer, with its clean pass."""
        answers = [row.draft.answer() for row in self.rows]
        if self.model.has_user_hooks:  # which may act otherwise on a token at a time than on an answer that is given
            readings = read(self.model, [row.start for row in self.rows], [answer.ids for answer in answers])
        else:
            readings = [row.reading(len(answer.ids)) for answer, row in zip(answers, self.rows, strict=True)]
        return list(zip(answers, readings, strict=True))

    @torch.no_grad()
    def steps(self, steps_per_wait: int = 1) -> Iterator[None]:
        """Yields after each pass."""
        open_rows, step = [index for index, row in enumerate(self.rows) if row.limit > 0], 0
        while open_rows:
            tokens = self._choose(open_rows)
            step += 1
            if step % steps_per_wait == 0:
                self._fetch()
            chosen = [(self.rows[index], token) for index, token in zip(open_rows, tokens.split(1), strict=True)]
            # The token that ends an answer is read too, if it is part of it.
            if unread := [(row, token) for row, token in chosen if not row.draft.ended or len(row.draft.ids) >= step]:
                self._read(unread)
                yield
            open_rows = [i for i in open_rows if not self.rows[i].draft.ended and step < self.rows[i].limit]
        self._fetch()

    def _choose(self, open_rows: list[int]) -> Int[Tensor, " open"]:
        logits = self.model.readout(torch.cat([self.rows[index].state for index in open_rows])[None])[0]
        tokens = self.sampler(open_rows, logits)
        self._on_device.append((open_rows, torch.cat([tokens[None].float(), likelihoods(logits, tokens)])))
        return tokens

    def _fetch(self) -> None:
        """The one place that waits for the device."""
        if not self._on_device:
            return
        rows = [self.rows[index] for open_rows, _ in self._on_device for index in open_rows]
        choices = torch.cat([values for _, values in self._on_device], dim=1).T.tolist()
        self._on_device.clear()
        for row, (token, log_prob, entropy) in zip(rows, choices, strict=True):
            if row.draft.ended:
                continue
            if math.isnan(log_prob):
                raise MechuqError(f"The model's logits are not finite in {self.model.dtype}: try a wider dtype.")
            row.draft.add(int(token), log_prob)
            row.entropies.append(entropy)

    def _read(self, chosen: Sequence[tuple[Completion, Int[Tensor, " 1"]]]) -> None:
        rows = [self._next_row(row, token) for row, token in chosen]
        for (row, _), output in zip(chosen, forward(self.model, rows, self.record), strict=True):
            row.outputs.append(last_tokens(output, 1))

    def _next_row(self, row: Completion, token: Int[Tensor, " 1"]) -> Row:
        if row.unread is not None:
            row.unread = torch.cat([row.unread, token.to(row.unread.device)])
            return Row(row.unread, prompt_length=len(row.start.ids))
        past, row.past = row.past, self.cache.extend(row.past, 1)
        return Row(token, past, row.past, prompt_length=len(row.start.ids))


def greedy_generation(model: Network, starts: Sequence[Prefill], decoding: Decoding) -> Generation:
    """As Hugging Face's greedy `generate`, keeping what the prompts' own passes kept."""
    sampler = Greedy.of_checkpoint(model, [start.ids for start in starts])
    return Generation(model, starts, decoding, sampler, Record(range(model.n_layers), list(starts[0].by_site)))


def greedy(model: Network, starts: Sequence[Prefill], decoding: Decoding) -> list[tuple[Answer, Reading]]:
    """The likeliest answer to each prompt, with its clean pass."""
    generation = greedy_generation(model, starts, decoding)
    generation.finish()
    return generation.answers()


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
    model: Network,
    starts: Sequence[Prefill],
    decoding: Decoding,
    seeds: Sequence[int],
    count: int = 10,
    temperature: float = 1.0,
) -> list[list[Sample]]:
    """`count` samples for each prompt, from the whole vocabulary. They share its keys and values."""
    sampler = TemperatureSampler(model, decoding, seeds, count, temperature)
    repeated = [start for start in starts for _ in range(count)]
    rows = Generation(model, repeated, decoding, sampler, Record([_middle_layer(model)])).finish()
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


def _last_token(row: Completion, answer: Answer) -> int:
    """The place of a sample's last token that did not also end it."""
    before_the_end = len(row.draft.log_probs) - row.draft.ended
    return min(len(answer.ids) or before_the_end, before_the_end) - 1


@torch.no_grad()
def read_samples(model: Network, start: Prefill, given: Sequence[tuple[Prompt, Answer]]) -> list[Sample]:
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


def _middle_layer(model: Network) -> int:
    return (model.n_layers - 1) // 2
