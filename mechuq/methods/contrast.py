"""A reader model's two passes over an answer: with its source, and without it.

1. Read the source once, and every response after it. A source that does not fit is read in parts.
2. Give each sentence of a response the part after which it is most likely.
3. Read the responses again after a bare prompt, and compare the two passes token by token.

The prompts are the same for every task and system, so that a probe can be carried between them.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq import engine
from mechuq.data.segmenting import Offsets, owners, sentence_spans, token_offsets
from mechuq.engine import Output, Record, Row
from mechuq.engine.cache import NO_PAST, KVCache
from mechuq.engine.model import Model
from mechuq.engine.reading import shares_prefixes
from mechuq.engine.rows import Pattern
from mechuq.errors import MechuqError
from mechuq.methods.source import Source
from mechuq.model.chats import MARK, message
from mechuq.model.device import send
from mechuq.model.prompts import Prompter

LIKELIHOODS = ("log_prob", "entropy", "top_log_prob", "bare_log_prob", "bare_entropy", "bare_top_log_prob", "kl")
Ids = Int[Tensor, " token"]

BARE_QUESTION = "Write a response."
MOST_PART_TOKENS = 4096  # attention's time grows with the square, and small models read longer texts badly
_LEAST_PART_TOKENS = 64
_OVERLAP = 1 / 16
_TODAY = date(2026, 1, 1)  # some templates write the date


@dataclass(frozen=True, eq=False)
class Contrast:
    """One response. States and attention are those of each token itself, once the model has read it.

    Attributes:
        likelihoods: The columns of `LIKELIHOODS`.
        states: `resid_post` in the layers that were asked for, with the source.
        bare_states: The same without it.
        similarity: In those layers, the largest cosine with any token of the source.
        lookback: Each head's share of attention on the source.
        peak: Each head's largest weight there.
        pointer: Attention on each token of the source, summed over heads that count by their peaks.
        source_offsets: Where those tokens lie in the source's text.
        parts: In how many the source was read.
    """

    likelihoods: Float[np.ndarray, "token 7"]
    states: Float[np.ndarray, "token layer d_model"]
    bare_states: Float[np.ndarray, "token layer d_model"]
    similarity: Float[np.ndarray, "token layer"]
    lookback: Float[np.ndarray, "token every_head"]
    peak: Float[np.ndarray, "token every_head"]
    pointer: Float[np.ndarray, "token source_token"]
    source_offsets: Offsets
    parts: int

    def attention_by_sentence(self, source: Source) -> Float[np.ndarray, "token source_sentence"]:
        """How each token's attention on the source is shared among its sentences."""
        firsts = np.searchsorted(owners(self.source_offsets, source.sentences), np.arange(len(source.sentences) + 1))
        running = np.pad(self.pointer.cumsum(1, dtype=np.float32), [(0, 0), (1, 0)])
        return np.diff(running[:, firsts]) / (running[:, -1:] + 1e-9)


class Part(NamedTuple):
    """A prompt that holds the source's tokens from the `first` on, at `positions`."""

    prompt: Ids
    positions: range
    first: int


class _View(NamedTuple):
    """A response after a part of the source, which starts at `first`. The states in `before` predict its tokens."""

    before: Float[Tensor, "token d_model"]
    states: Float[Tensor, "token layer d_model"]
    similarity: Float[Tensor, "token layer"]
    lookback: Float[Tensor, "token every_head"]
    peak: Float[Tensor, "token every_head"]
    pointer: Float[Tensor, "token part_token"]
    first: Int[Tensor, " token"]


@torch.no_grad()
def contrast(model: Model, source: Source, responses: Sequence[Ids], layers: Sequence[int]) -> list[Contrast]:
    """For responses to one source, none of them empty. Each gets what it would get alone."""
    source_ids = model.text.encode(model.text.escape(source.text))[0]
    offsets = token_offsets(model.text.pieces(source_ids), source.text)
    # A long response leaves less room for the source, so only those that split it alike share passes.
    parts = {length: in_parts(model, source, source_ids, length) for length in set(map(len, responses))}
    alike = defaultdict(list)
    found: dict[int, Contrast] = {}
    for index, ids in enumerate(responses):
        alike[tuple((part.first, part.positions) for part in parts[len(ids)])].append(index)
    for indices in alike.values():
        some = [responses[index] for index in indices]
        found.update(zip(indices, _contrasts(model, parts[len(some[0])], offsets, some, layers), strict=True))
    return [found[index] for index in range(len(responses))]


def response_ids(model: Model, response: str) -> Ids:
    return torch.tensor(model.text.encode_answer(response), dtype=torch.long)


def _contrasts(
    model: Model, parts: Sequence[Part], offsets: Offsets, responses: Sequence[Ids], layers: Sequence[int]
) -> list[Contrast]:
    best: list[_View] = []
    for part in parts:
        read, outputs = _read_after(model, part.prompt, responses, layers, part.positions)
        views = [_view(output, read, part.first) for output in outputs]
        best = [_likelier(model, *each) for each in zip(responses, best, views, strict=True)] if best else views
    _, bare = _read_after(model, bare_prompt(model), responses, layers)
    found = []
    for ids, view, alone in zip(responses, best, bare, strict=True):
        likelihoods = _likelihoods(model, view.before, alone.final[:-1], ids)
        columns = view.first[:, None] + torch.arange(view.pointer.shape[1], device=view.first.device)
        pointer = view.pointer.new_zeros(len(ids), len(offsets)).scatter_(1, columns, view.pointer)
        tensors = [likelihoods, view.states, alone.states[1:], view.similarity, view.lookback, view.peak, pointer]
        arrays = [tensor.float().cpu().numpy() for tensor in tensors]
        found.append(Contrast(*arrays, offsets, len(parts)))  # type: ignore[call-arg, arg-type]
    return found


def _read_after(
    model: Model, prompt: Ids, responses: Sequence[Ids], layers: Sequence[int], source: range | None = None
) -> tuple[Float[Tensor, "source_token layer d_model"], list[Output]]:
    """The states of the source, and each response's output from the prompt's last token on."""
    shared, rest = prompt[:-1], [torch.cat([prompt[-1:], ids]) for ids in responses]
    summary = None if source is None else partial(on_source, source=slice(source.start, source.stop))
    last = len(shared) - source.start if source else 1
    row = partial(Row, prompt_length=len(prompt))
    if shares_prefixes(model):
        cache = KVCache(len(shared) + sum(map(len, rest)))
        past = cache.extend(NO_PAST, len(shared))
        rows = [row(shared, after=past, last=last)]
        rows += [row(ids, past, cache.extend(past, len(ids)), last=len(ids), summary=summary) for ids in rest]
    else:
        rows = [row(shared, last=last)]
        rows += [row(torch.cat([shared, ids]), last=len(ids), summary=summary) for ids in rest]
    first, *outputs = engine.forward(model, rows, Record(layers))
    return first.states[: len(source or ())], outputs


def on_source(patterns: Iterable[Pattern], source: slice) -> list[Tensor]:
    """Each head's share and peak, and the layer's pointer."""
    chunks = []
    for weights in (pattern[..., source] for pattern in patterns):
        peak = weights.amax(-1) if weights.shape[-1] else weights.sum(-1)
        chunks.append([weights.sum(-1).T, peak.T, (peak.T[:, None] @ weights.transpose(0, 1))[:, 0]])
    return [torch.cat(parts) for parts in zip(*chunks, strict=True)]


def _view(output: Output, source: Float[Tensor, "source_token layer d_model"], first: int) -> _View:
    device, states = output.final.device, output.states[1:]
    shares, peaks, pointers = ([one[1:].to(device) for one in kind] for kind in zip(*output.summaries, strict=True))
    attention = torch.cat(shares, 1), torch.cat(peaks, 1), reduce(torch.add, pointers)
    firsts = torch.full([len(states)], first, device=device)
    return _View(output.final[:-1], states, _similarity(states, source), *attention, firsts)


def _similarity(
    states: Float[Tensor, "token layer d_model"], source: Float[Tensor, "source_token layer d_model"]
) -> Float[Tensor, "token layer"]:
    """On z-scores, since a few huge dimensions would make all states alike."""
    if len(source) < 2:
        return states.new_zeros(states.shape[:2], dtype=torch.float32)
    both = torch.cat([states, source]).float()
    both -= both.mean(0)
    both /= both.square().mean(0).sqrt() + 1e-6
    own, others = torch.nn.functional.normalize(both, dim=-1).split([len(states), len(source)])
    return torch.einsum("tld,sld->tls", own, others).amax(-1)


def _likelier(model: Model, ids: Ids, known: _View, new: _View) -> _View:
    old_log_probs, new_log_probs = (model.log_probs(view.before[None], ids)[0].cpu() for view in (known, new))
    takes_new = torch.zeros(len(ids), dtype=torch.bool)
    for span in sentence_spans(model.text.pieces(ids.tolist())):
        takes_new[span] = new_log_probs[span].sum() > old_log_probs[span].sum()
    tokens = send(takes_new.nonzero()[:, 0], known.before.device)
    return _View(*(old.index_copy(0, tokens, other[tokens]) for old, other in zip(known, new, strict=True)))


def _likelihoods(
    model: Model,
    given: Float[Tensor, "token d_model"],
    bare: Float[Tensor, "token d_model"],
    ids: Int[Tensor, " token"],
) -> Float[Tensor, "token 7"]:
    columns, size = [], max(1, model.readout_chunk // 2)
    for states, tokens in zip(torch.stack([given, bare]).split(size, dim=1), ids.split(size), strict=True):
        log_probs = model.readout(states).log_softmax(-1)
        index = send(tokens, log_probs.device).expand(2, -1)[..., None]
        cross = -torch.einsum("ptv,qtv->pqt", log_probs.exp(), log_probs)  # of each pass with each
        each_pass = torch.stack([log_probs.gather(-1, index)[..., 0], cross.diagonal().T, log_probs.amax(-1)], dim=1)
        columns.append(torch.cat([*each_pass, (cross[0, 1] - cross[0, 0])[None]]).T)
    return torch.cat(columns)


def bare_prompt(model: Model) -> Ids:
    """Without the question too, since in many logs it cannot be told from the passages."""
    before, after = _around(model, "")
    return torch.tensor([*before, *model.text.encode(BARE_QUESTION)[0], *after])


def in_parts(model: Model, source: Source, ids: list[int], response_tokens: int) -> list[Part]:
    """As few prompts as hold all of the source's `ids`, of equal length and overlapping a little."""
    before, after = _around(model, f"\n\n{source.question}" if ids and source.question else source.question)
    room = min(MOST_PART_TOKENS, model.window - len(before) - len(after) - response_tokens)
    if room < min(len(ids), _LEAST_PART_TOKENS):
        raise MechuqError(
            f"The response and its question have {len(after) + response_tokens} tokens, which leaves no room for the "
            f"source among the {model.window} that {model.name} can read: check the response in pieces."
        )
    size, starts = len(ids), [0]
    if len(ids) > room:
        overlap = int(room * _OVERLAP)
        count = math.ceil((len(ids) - overlap) / (room - overlap))
        size = math.ceil((len(ids) - overlap) / count) + overlap
        starts = [(len(ids) - size) * index // (count - 1) for index in range(count)]
    positions = range(len(before), len(before) + size)
    return [Part(torch.tensor([*before, *ids[start : start + size], *after]), positions, start) for start in starts]


def _around(model: Model, question: str) -> tuple[list[int], list[int]]:
    """The tokens before the source, and those between it and the response."""
    template = Prompter(model.text, today=_TODAY).template
    rendered = template.render([message("user", MARK + question)], labelled=True)
    before, _, after = template.with_reply(rendered, "Yes")[0].partition(MARK)
    bos = [model.tokenizer.bos_token_id] if model.text.adds_bos and not model.text.has_chat else []
    return [*bos, *model.text.encode(before)[0]], model.text.encode(after)[0]
