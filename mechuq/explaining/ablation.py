"""Ablations of a prompt's words, and of heads and layers, measured at an answer's tokens."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice, pairwise
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from mechuq.data.segmenting import WORD, sentence_spans
from mechuq.engine import Row
from mechuq.engine.model import Model
from mechuq.engine.rows import Pattern
from mechuq.explaining.direct import Shares, decompose
from mechuq.hooks import MODULES, Edit
from mechuq.patching.branches import final_states, trunks, unit_shapes

MOST_WORDS, MOST_SENTENCES, OPENED = 60, 40, 2
# A range is tokens to delete. Setting their embeddings to the mean would derail a model whatever they said.
Ablation = Edit | range


class Ablator:
    """A prompt and its answer, read once. An activation is ablated to its mean over the prompt's tokens.

    The first token is left out of the mean, since its states are huge. A token's score is its log-probability.
    With a `rival`, which is a token's place and another id, that token's score is its lead over the other.
    The last `answered` tokens of `prompt` are the start of a long answer, which is not measured.

    Attributes:
        answering: The positions that predict the answer's tokens.
    """

    def __init__(
        self,
        model: Model,
        prompt: Int[Tensor, " pos"],
        answer: Int[Tensor, " token"],
        rival: tuple[int, int] | None = None,
        answered: int = 0,
    ) -> None:
        self.model, self.answer, self.rival = model, answer, rival
        self.answering = range(len(prompt) - 1, len(prompt) + len(answer) - 1)
        self._prompt_length = len(prompt) - answered
        row = Row(torch.cat([prompt, answer[:-1]]), last=len(answer), prompt_length=self._prompt_length)
        for site in MODULES:
            model.require_site(site)
        self._heads = unit_shapes(model, "z")
        sites = ["z", *MODULES] if self._heads else MODULES
        [self.trunk] = trunks(model, [row], sites)
        averaged = slice(min(1, len(prompt) - 1), len(prompt))
        self.means = {site: self.trunk.output.by_site[site][:, averaged].float().mean(1) for site in sites}

    def head(self, layer: int, head: int) -> Edit:
        heads, d_head = self._heads[layer]
        chosen = (torch.arange(heads) == head).float()[:, None]  # a mask, so that all heads' edits are applied as one
        return Edit("z", layer, "set", self.means["z"][layer, :heads, :d_head], self.answering, strength=chosen)

    def module(self, site: str, layer: int, positions: Sequence[int] | slice | None = None) -> Edit:
        where = self.answering if positions is None else positions
        return Edit.ablate(site, layer, self.means[site][layer], positions=where)

    @cached_property
    def clean(self) -> Float[Tensor, " token"]:
        return self._scores(self.trunk.output.final[None])[0]

    def effects(self, ablations: Iterable[Sequence[Ablation]]) -> Float[Tensor, "ablation token"]:
        """Each token's score under each list of ablations, minus its clean score. A list holds one kind."""
        finals = final_states(self.model, ((self.trunk, self._branch(some)) for some in ablations))
        found, size = [torch.zeros(0, len(self.answer))], max(1, self.model.readout_chunk // len(self.answer))
        while some := list(islice(finals, size)):
            found.append(self._scores(torch.stack(some)))
        return torch.cat(found) - self.clean

    def by_head(self) -> Float[Tensor, "layer head token"]:
        """NaN in a layer that has no heads."""
        heads, layers = self.model.lens.cfg.n_heads, list(self._heads)
        found = torch.full((self.model.n_layers, heads, len(self.answer)), torch.nan)
        effects = self.effects([self.head(layer, head)] for layer in layers for head in range(heads))
        found[layers] = effects.view(len(layers), *found.shape[1:])
        return found

    def by_module(self, positions: range) -> Float[Tensor, "2 layer token"]:
        """Of each layer's attention, and then of its MLP."""
        layers = range(self.model.n_layers)
        if not positions:
            return torch.zeros(len(MODULES), len(layers), len(self.answer))
        found = self.effects([self.module(site, layer, positions)] for layer in layers for site in MODULES)
        return found.unflatten(0, (-1, len(MODULES))).transpose(0, 1)

    def directly(self) -> tuple[Shares, Float[Tensor, "layer head token pos"]]:
        """The direct effects on each token, and where each head looks from the position that predicts it."""
        row, model = self.trunk.row, self.model
        start, rivals = min(self.trunk.past.length, self.answering.start), dict([self.rival] if self.rival else [])

        def leads(logits: Float[Tensor, "token vocab"]) -> Float[Tensor, " token"]:
            others = [own[rivals[at]] if at in rivals else own.mean() for at, own in enumerate(logits)]
            return logits[range(len(logits)), self.answer.tolist()] - torch.stack(others)

        def whole(patterns: Iterable[Pattern]) -> list[Tensor]:
            return [torch.cat([pad(some, (0, row.count - some.shape[-1])) for some in patterns], dim=1)]

        again = replace(row, ids=row.ids[start:], past=self.trunk.past.first(start), summary=whole)
        shares, _, _, [output] = decompose(model, [again], [leads], neurons=False)
        attention = torch.full((model.n_layers, model.lens.cfg.n_heads, row.last, row.count), torch.nan)
        if output.summaries:
            [attention[model.layers_with("pattern")]] = output.stacked_summaries()
        return shares, attention

    def _branch(self, ablations: Sequence[Ablation]) -> Row:
        if not (deleted := {at for one in ablations if isinstance(one, range) for at in one}):
            return self.trunk.branch([one for one in ablations if isinstance(one, Edit)])
        row, past = self.trunk.row, self.trunk.past
        kept = [at for at in range(row.count) if at not in deleted]
        # Without the prompt's last word, the token before it predicts the answer, and is read again.
        start = min(past.length, *deleted, len(kept) - row.last)
        return Row(
            row.ids[kept[start:]], past.first(start), last=row.last, prompt_length=self._prompt_length - len(deleted)
        )

    @torch.no_grad()
    def _scores(self, states: Float[Tensor, "row token d_model"]) -> Float[Tensor, "row token"]:
        scores = self.model.log_probs(states, self.answer).cpu()
        if self.rival is not None:
            at, other = self.rival
            scores[:, at] -= self.model.log_probs(states[:, at, None], torch.tensor([other]))[:, 0].cpu()
        return scores


class Stretch(NamedTuple):
    """Tokens that were deleted together, and the effect of that on each answer token."""

    positions: range
    effects: Float[Tensor, " token"]
    is_word: bool


def stretches(ablator: Ablator, pieces: Sequence[str], regions: Sequence[range], token: int) -> list[Stretch]:
    """The effect of deleting each word of the `regions`, in order.

    A long region goes by sentences, and by words only in the `OPENED` that matter most to the `token`.
    """
    found = []
    for region in regions:
        if len(words := _words(pieces, region)) <= MOST_WORDS:
            found += _measured(ablator, words, True)
            continue
        spans = sentence_spans(pieces[region.start : region.stop])
        starts = [region[span.start] for span in spans[:: math.ceil(len(spans) / MOST_SENTENCES)]]
        sentences = _measured(ablator, [range(*ends) for ends in pairwise([*starts, region.stop])], False)
        for rank, sentence in enumerate(sorted(sentences, key=lambda one: -abs(one.effects[token].item()))):
            opens = rank < OPENED and len(words := _words(pieces, sentence.positions)) <= MOST_WORDS
            found += _measured(ablator, words, True) if opens else [sentence]
    return sorted(found, key=lambda stretch: stretch.positions.start)


def _measured(ablator: Ablator, spans: Sequence[range], are_words: bool) -> list[Stretch]:
    spans = [span for span in spans if len(span) < ablator.answering.start + 1]  # some token must be left to read
    effects = ablator.effects([span] for span in spans)
    return [Stretch(span, own, are_words) for span, own in zip(spans, effects, strict=True)]


def _words(pieces: Sequence[str], region: range) -> list[range]:
    starts = [at for at in region if at == region.start or _is_between_words(pieces[at - 1], pieces[at])]
    return [range(*ends) for ends in pairwise([*starts, region.stop])]


def _is_between_words(before: str, after: str) -> bool:
    """Punctuation stands alone. A lone space belongs to the next word, and an empty piece to the next character."""
    return before not in ("", " ") and not WORD.fullmatch(before[-1] + after[:1])
