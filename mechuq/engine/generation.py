"""Generating an answer for each of a batch of prompts. The passes that generate it are also its clean pass.

At each step:
1. Choose a token for each open row, and note its log-probability and the entropy.
2. Every few steps, fetch those from the device and see which rows have ended. They leave the batch.
3. Read the chosen tokens, one for each row.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechuq.engine.blocks import blocks_of
from mechuq.engine.cache import NO_PAST, Past, common_length, with_room
from mechuq.engine.passes import forward, one_pass, takes_fast_path
from mechuq.engine.reading import Prefill, Reading, last_tokens, likelihoods, prefill, read
from mechuq.engine.rows import Output, Record, Row
from mechuq.engine.samplers import Greedy, Sampler, TemperatureSampler, Tokens
from mechuq.engine.tiles import Spans, common_lengths
from mechuq.errors import MechuqError
from mechuq.model.decoding import Answer, Decoding, Draft
from mechuq.model.device import send
from mechuq.model.lens import mixers, without_dropout
from mechuq.model.network import Network
from mechuq.model.prompts import Prompt

# A GPU runs on while the CPU queues the next steps, so a few steps past a row's end cost less than a wait for each.
STEPS_PER_WAIT = 4

Rows = Int[np.ndarray, " open"]


class _Sequences:
    """The slots of all rows in one array, each row's followed by room for its answer."""

    def __init__(self, pasts: Sequence[Past], limits: Sequence[int]) -> None:
        self.cache, pasts = with_room(pasts, sum(limits))
        self.lengths = np.array([past.length for past in pasts])
        self.offsets = np.cumsum([0, *(self.lengths + limits)])
        self.common = common_lengths([past.slots for past in pasts])
        self.slots = np.zeros(self.offsets[-1], dtype=np.int64)
        for past, offset in zip(pasts, self.offsets, strict=False):
            self.slots[offset : offset + past.length] = past.slots

    def extend(self, rows: Rows) -> Past:
        """A slot for one more token of each row."""
        new = self.cache.extend(NO_PAST, len(rows))
        self.slots[self.offsets[rows] + self.lengths[rows]] = new.slots
        self.lengths[rows] += 1
        return new

    def past(self, row: int) -> Past:
        return Past(self.cache, self.slots[self.offsets[row] : self.offsets[row] + self.lengths[row]])

    def spans(self, rows: Rows) -> Spans:
        """With each row's last token as its query. Two rows share what all those between them do."""
        common = np.minimum.reduceat(self.common[: rows[-1] + 1], np.append(0, rows[:-1] + 1))
        return Spans(
            np.arange(len(rows)), np.ones_like(rows), self.lengths[rows], common, self.offsets[rows], self.slots
        )


class _Outputs:
    """Those of all steps. `places` has, by row and step, where a token's lies once they are joined."""

    def __init__(self, limits: Sequence[int]) -> None:
        self.places, self._count = np.zeros((len(limits), max(limits)), dtype=np.int64), 0
        self._steps: list[Output] = []

    def add(self, rows: Rows, step: int, output: Output) -> None:
        self.places[rows, step] = self._count + np.arange(len(rows))
        self._count += len(rows)
        self._steps.append(output)

    def at(self, places: Int[np.ndarray, " token"]) -> Output:
        if len(self._steps) > 1:
            self._steps = [Output.joined(self._steps)]
        [every] = self._steps
        index = send(places, every.final.device)
        by_site = {site: own.index_select(1, index) for site, own in every.by_site.items()}
        return Output(every.final.index_select(0, index), every.states.index_select(0, index), by_site)


@dataclass
class Completion:
    """One row's answer so far. `places` are its tokens' among the `outputs` of all rows."""

    start: Prefill
    draft: Draft
    outputs: _Outputs
    places: Int[np.ndarray, " step"]
    entropies: list[float] = field(default_factory=list)

    def reading(self, count: int) -> Reading:
        """Of the first tokens."""
        found = torch.tensor([self.draft.log_probs[:count], self.entropies[:count]])
        return Reading.of(self.start, found, [self.outputs.at(self.places[:count])] if count else [])


class Generation:
    """Answers that are being generated. `record` says what to keep of the passes over their tokens."""

    def __init__(
        self, model: Network, starts: Sequence[Prefill], decoding: Decoding, sampler: Sampler, record: Record
    ) -> None:
        self.model, self.sampler, self.record = model, sampler, record
        limits = [min(decoding.max_new_tokens, model.window - len(start.ids)) for start in starts]
        self._limits, self._sequences = np.array(limits), _Sequences([start.past for start in starts], limits)
        self.outputs = _Outputs(limits)
        self.rows = [
            Completion(start, Draft(model.text, model.stop_ids, decoding), self.outputs, places)
            for start, places in zip(starts, self.outputs.places, strict=True)
        ]
        self._is_one_row = False
        self._ended = np.zeros(len(starts), dtype=bool)
        # For a model that cannot cache, the tokens that every pass must read again.
        self._unread = [] if model.shortcuts.cache else [send(start.ids, model.device) for start in starts]
        self._on_device: list[tuple[Rows, Float[Tensor, "3 open"]]] = []

    def finish(self) -> list[Completion]:
        may_lag = self.sampler.may_lag and self.model.device.type != "cpu"
        with self._settled():
            for _ in self._steps(STEPS_PER_WAIT if may_lag else 1):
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

    def steps(self, steps_per_wait: int = 1) -> Iterator[None]:
        """Yields after each pass. The model's hooks, edits and mode may change in between."""
        steps = self._steps(steps_per_wait)
        while True:
            with self._settled():
                if not next(steps, False):
                    return
            yield

    @contextmanager
    def _settled(self) -> Iterator[None]:
        """For steps between which the model cannot change. Looking at all its modules takes longer than planning one.

        A step is then one `Row`, with no Python for each sequence, unless edits or a hybrid's states go by each one.
        """
        model = self.model
        goes_by_sequence = model.edits or mixers(model.lens) or not model.shortcuts.cache
        self._is_one_row = not goes_by_sequence and takes_fast_path(model, [], self.record)
        with torch.no_grad(), without_dropout(model.modules):
            yield

    def _steps(self, steps_per_wait: int) -> Iterator[bool]:
        rows, step = np.arange(len(self.rows)), 0
        final = torch.cat([row.start.state[0] for row in self.rows])
        while (is_open := ~self._ended[rows] & (step < self._limits[rows])).any():
            rows, final = _kept(is_open, rows, final)
            tokens = self._choose(rows, final)
            step += 1
            if step % steps_per_wait == 0:
                self._fetch()
            is_read = ~self._ended[rows]
            # The token that ends an answer is read too, if it is part of it.
            is_read[~is_read] = [len(self.rows[index].draft.ids) >= step for index in rows[~is_read]]
            rows, tokens = _kept(is_read, rows, tokens)
            if len(rows):
                output = self._read(rows, tokens)
                self.outputs.add(rows, step - 1, output)
                final = output.final
                yield True
        self._fetch()

    def _choose(self, rows: Rows, final: Float[Tensor, "open d_model"]) -> Tokens:
        readout = blocks_of(self.model).readout if self._is_one_row else self.model.readout
        logits = readout(final[None])[0].float()
        tokens = self.sampler(rows.tolist(), logits)
        self._on_device.append((rows, torch.cat([tokens[None].float(), likelihoods(logits, tokens)])))
        return tokens

    def _fetch(self) -> None:
        """The one place that waits for the device."""
        if not self._on_device:
            return
        indices = np.concatenate([rows for rows, _ in self._on_device]).tolist()
        choices = torch.cat([values for _, values in self._on_device], dim=1).tolist()
        self._on_device.clear()
        for index, token, log_prob, entropy in zip(indices, *choices, strict=True):
            if (row := self.rows[index]).draft.ended:
                continue
            if math.isnan(log_prob):
                raise MechuqError(f"The model's logits are not finite in {self.model.dtype}: try a wider dtype.")
            row.draft.add(int(token), log_prob)
            row.entropies.append(entropy)
            if row.draft.ended:
                self._ended[index] = True

    def _read(self, rows: Rows, tokens: Tokens) -> Output:
        if self._is_one_row:
            after = self._sequences.extend(rows)
            step = Row(tokens, after=after, last=len(rows), step=self._sequences.spans(rows))
            return one_pass(self.model, [step], self.record, self._sequences.cache, is_fast=True)[0]
        if not self._unread:
            self._sequences.extend(rows)
        each = [self._row(index, token) for index, token in zip(rows.tolist(), tokens.split(1), strict=True)]
        return Output.joined([last_tokens(output, 1) for output in forward(self.model, each, self.record)])

    def _row(self, index: int, token: Int[Tensor, " 1"]) -> Row:
        prompt_length = len(self.rows[index].start.ids)
        if self._unread:
            self._unread[index] = torch.cat([self._unread[index], token.to(self.model.device)])
            return Row(self._unread[index], prompt_length=prompt_length)
        after = self._sequences.past(index)
        return Row(token, after.first(after.length - 1), after, prompt_length=prompt_length)


def _kept(keep: Bool[np.ndarray, " open"], rows: Rows, values: Tensor) -> tuple[Rows, Tensor]:
    if keep.all():
        return rows, values
    return rows[keep], values.index_select(0, send(np.flatnonzero(keep), values.device))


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
    generation = Generation(model, repeated, decoding, sampler, Record([_middle_layer(model)]))
    rows = generation.finish()
    answers, states = [row.draft.answer() for row in rows], torch.zeros(len(rows), model.d_model)
    steps = np.array([_last_token(row, answer) for row, answer in zip(rows, answers, strict=True)])
    if len(some := np.flatnonzero(steps >= 0)):
        states[some] = generation.outputs.at(generation.outputs.places[some, steps[some]]).states[:, 0].cpu().float()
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
