"""Reading a batch of prompts, and answers that are given, with the probabilities of their tokens.

Prompts are sorted, so that those with a common prefix are neighbours. Each reads only what it adds to the one before.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq.engine.cache import NO_PAST, Past, common_length, with_room
from mechuq.engine.passes import forward, run_sequences
from mechuq.engine.projection import wants_weight_gradients
from mechuq.engine.rows import BySite, Output, Record, Row, by_hook_name
from mechuq.hooks.mixing import entropy
from mechuq.model.device import send
from mechuq.model.lens import Resid
from mechuq.model.network import Network
from mechuq.model.prompts import Prompt

States = Float[Tensor, "token d_model"]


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
    model: Network, prompts: Sequence[Prompt], known: Past = NO_PAST, sites: Sequence[str] = (), room: int = 0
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
        rows.append(Row(own[start:], past.first(start), after, prompt_length=len(own)))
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
def read(model: Network, starts: Sequence[Prefill], answers: Sequence[Int[Tensor, " token"]]) -> list[Reading]:
    """The teacher-forced pass over an answer to each prompt."""
    pairs = zip(starts, answers, strict=True)
    if not shares_prefixes(model):
        return [_read_whole(model, start, answer) for start, answer in pairs]
    rows = [
        Row(answer, start.past, last=len(answer), prompt_length=len(start.ids))
        for start, answer in pairs
        if len(answer)
    ]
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


def _read_whole(model: Network, start: Prefill, answer: Int[Tensor, " token"]) -> Reading:
    """In one pass with its prompt, for a model that cannot cache, or has hooks that may count positions."""
    row = Row(torch.cat([start.ids, answer]), last=len(answer) + 1, prompt_length=len(start.ids))
    [output] = forward(model, [row], Record(range(model.n_layers), list(start.by_site)))
    scores = read_likelihoods(model, output.final[:-1], answer).cpu() if len(answer) else torch.zeros(2, 0)
    by_site = {site: own.clone() for site, own in last_tokens(output, row.last).by_site.items()}
    return Reading(scores[0], scores[1], output.states, by_site)


class PrefixCache:
    """Remembers the last prefix that it was asked for, and computes only what the next one adds."""

    def __init__(self, model: Network) -> None:
        self.model = model
        self._ids, self._past, self._edits = torch.zeros(0, dtype=torch.long), NO_PAST, model.edits

    @torch.no_grad()
    def past(self, ids: Int[Tensor, " pos"]) -> Past:
        if not shares_prefixes(self.model):
            return NO_PAST
        ids = ids.cpu()
        known = common_length(self._ids, ids) if self._edits == self.model.edits else 0
        if known < len(ids):
            self._past = run_sequences(self.model, ids, (), self._past.first(known), 1, None, keep=True)[1]
            self._ids, self._edits = ids, self.model.edits
        return self._past.first(len(ids))


def shares_prefixes(model: Network) -> bool:
    """A user's hook may count positions from the start, so it must see whole prompts."""
    depends_on_length = any(edit.counts_from_end for edit in model.edits)
    return model.shortcuts.cache and not model.has_user_hooks and not depends_on_length


def likelihoods(logits: Float[Tensor, "token vocab"], tokens: Int[Tensor, " token"]) -> Float[Tensor, "2 token"]:
    """Each token's log-probability, and the entropy of its distribution."""
    every = logits.log_softmax(-1)
    return torch.stack([every.gather(-1, send(tokens, every.device)[:, None])[:, 0], entropy(every)])


def read_likelihoods(model: Network, states: States, tokens: Int[Tensor, " token"]) -> Float[Tensor, "2 token"]:
    chunks = zip(states.split(model.readout_chunk), tokens.split(model.readout_chunk), strict=True)
    return torch.cat([likelihoods(model.readout(some[None])[0], ids) for some, ids in chunks], dim=1)


def log_probs(model: Network, resid: Resid, tokens: Int[Tensor, " pos"]) -> Float[Tensor, "batch pos"]:
    flat, wanted = resid.flatten(0, 1), send(tokens.long(), resid.device).repeat(len(resid))
    chunks = zip(flat.split(model.readout_chunk), wanted.split(model.readout_chunk), strict=True)
    return torch.cat([_chunk(model, states, ids) for states, ids in chunks]).view(resid.shape[:2])


def _chunk(model: Network, states: States, tokens: Int[Tensor, " token"]) -> Float[Tensor, " token"]:
    """Each value depends on its own state alone. So its gradient is taken at once, and no logits are kept for it."""
    if wants_weight_gradients() or not (states.requires_grad and torch.is_grad_enabled()):
        return _log_probs(model, states, tokens)
    fixed = states.detach().requires_grad_()
    found = _log_probs(model, fixed, tokens)
    [slope] = torch.autograd.grad(found.sum(), [fixed])
    return found.detach() + ((states - states.detach()) * slope).sum(-1).to(found.device)


def _log_probs(model: Network, states: States, tokens: Int[Tensor, " token"]) -> Float[Tensor, " token"]:
    every = model.readout(states[None])[0].log_softmax(-1)
    return every.gather(-1, tokens[:, None].to(every.device))[:, 0]
