"""Reading a batch of prompts, and answers that are given.

Prompts are sorted, so that those with a common prefix are neighbours. Each reads only what it adds to the one before.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq.engine.cache import NO_PAST, Past, common_length, with_room
from mechuq.engine.passes import forward
from mechuq.engine.prefix import shares_prefixes
from mechuq.engine.readout import read_likelihoods
from mechuq.engine.rows import BySite, Output, Record, Row, by_hook_name
from mechuq.model.model import Model
from mechuq.model.prompts import Prompt


@dataclass(frozen=True, eq=False)
class Prefill:
    """A prompt that the model has read, from which any number of answers can start.

    Attributes:
        states: Every layer's `resid_post` at its last token.
        by_site: The activations that were asked for. They leave out the first `skipped` tokens.
    """

    ids: Int[Tensor, " pos"]
    states: Float[Tensor, "1 layer d_model"]
    past: Past
    by_site: BySite = field(default_factory=dict)
    skipped: int = 0

    @property
    def state(self) -> Float[Tensor, "1 1 d_model"]:
        """The final one."""
        return self.states[:, -1:]

    @cached_property
    def activations(self) -> dict[str, Tensor]:
        """`by_site`, by hook name."""
        return by_hook_name(self.by_site)


@dataclass(frozen=True, eq=False)
class Reading:
    """The model's view of an answer. State t predicts token t, and the last one follows the answer."""

    log_probs: Float[Tensor, " token"]
    entropy: Float[Tensor, " token"]
    states: Float[Tensor, "token+1 layer d_model"]
    by_site: BySite = field(default_factory=dict)

    @classmethod
    def of(cls, start: Prefill, likelihoods: Float[Tensor, "2 token"], outputs: Sequence[Output]) -> "Reading":
        """From the passes over an answer's tokens, in order."""
        states = torch.cat([start.states, *(output.states for output in outputs)])
        by_site = {
            site: torch.cat([prompt[:, -1:], *(output.by_site[site] for output in outputs)], dim=1)
            for site, prompt in start.by_site.items()
        }
        return cls(likelihoods[0], likelihoods[1], states, by_site)

    @cached_property
    def activations(self) -> dict[str, Float[Tensor, "1 token+1 ..."]]:
        """`by_site`, by hook name."""
        return by_hook_name(self.by_site)


@torch.no_grad()
def prefill(
    model: Model, prompts: Sequence[Prompt], known: Past = NO_PAST, sites: Sequence[str] = (), room: int = 0
) -> list[Prefill]:
    """Read prompts, keeping the activations at `sites` from where each one's query starts.

    Args:
        model: The `mechuq.Model`.
        prompts: Of any lengths.
        known: The keys and values of tokens with which all of them begin.
        sites: Such as "mlp_out".
        room: Free slots to leave in the cache, for the tokens that will follow.
    """
    model.require_fit(max(len(prompt.ids) for prompt in prompts))
    order = sorted(range(len(prompts)), key=lambda index: prompts[index].ids.tolist())
    ids, shares = [prompts[index].ids for index in order], shares_prefixes(model)
    skipped = [prompts[index].query_start if shares else 0 for index in order]

    starts = []
    for index, own in enumerate(ids):
        start = max(known.length, common_length(ids[index - 1], own) if index and shares else 0)
        has_activations = not sites or (index and skipped[index - 1] <= skipped[index])
        starts.append(min(start, len(own) - 1 if has_activations else skipped[index]))

    cache, [past] = with_room([known], sum(map(len, ids)) - sum(starts) + room)
    rows = []
    for own, start in zip(ids, starts, strict=True):
        after = cache.extend(past.first(start), len(own) - start) if model.shortcuts.cache else None
        rows.append(Row(own[start:], past.first(start), after))
        past = after or NO_PAST

    found: list[Prefill] = []
    outputs = forward(model, rows, Record(range(model.n_layers), sites))
    for own, first, row, output in zip(ids, skipped, rows, outputs, strict=True):
        by_site = _from_position(first, row, output, found[-1] if found else None)
        found.append(Prefill(own, output.states, row.after or NO_PAST, by_site, first))
    return [start for _, start in sorted(zip(order, found, strict=True), key=lambda pair: pair[0])]


def _from_position(first: int, row: Row, output: Output, neighbour: Prefill | None) -> BySite:
    """A row's activations from `first` on. Those before its own tokens are its neighbour's."""
    start = row.past.length
    if start <= first or neighbour is None:
        return {site: own[:, first - start :] for site, own in output.by_site.items()}
    shared = slice(first - neighbour.skipped, start - neighbour.skipped)
    return {site: torch.cat([neighbour.by_site[site][:, shared], own], dim=1) for site, own in output.by_site.items()}


def last_tokens(output: Output, count: int) -> Output:
    """Without the activations of a prompt that was read again."""
    if all(own.shape[1] == count for own in output.by_site.values()):
        return output
    return Output(output.final, output.states, {site: own[:, -count:] for site, own in output.by_site.items()})


@torch.no_grad()
def read(model: Model, starts: Sequence[Prefill], answers: Sequence[Int[Tensor, " token"]]) -> list[Reading]:
    """The teacher-forced pass over an answer to each prompt."""
    pairs = zip(starts, answers, strict=True)
    if not shares_prefixes(model):
        return [_read_whole(model, start, answer) for start, answer in pairs]
    rows = [Row(answer, start.past, last=len(answer)) for start, answer in pairs if len(answer)]
    outputs = iter(forward(model, rows, Record(range(model.n_layers), list(starts[0].by_site))))
    own = [[next(outputs)] if len(answer) else [] for answer in answers]
    before = [
        part
        for start, found in zip(starts, own, strict=True)
        for output in found
        for part in (start.state[0], output.final[:-1])
    ]
    scores = read_likelihoods(model, torch.cat(before), torch.cat(list(answers))).cpu() if rows else torch.zeros(2, 0)
    by_answer = scores.split([len(answer) for answer in answers], dim=1)
    return [Reading.of(*parts) for parts in zip(starts, by_answer, own, strict=True)]


def _read_whole(model: Model, start: Prefill, answer: Int[Tensor, " token"]) -> Reading:
    """In one pass with its prompt, for a model that cannot cache, or has hooks that may count positions."""
    row = Row(torch.cat([start.ids, answer]), last=len(answer) + 1)
    [output] = forward(model, [row], Record(range(model.n_layers), list(start.by_site)))
    scores = read_likelihoods(model, output.final[:-1], answer).cpu() if len(answer) else torch.zeros(2, 0)
    by_site = {site: own.clone() for site, own in last_tokens(output, row.last).by_site.items()}
    return Reading(scores[0], scores[1], output.states, by_site)
