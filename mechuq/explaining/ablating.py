"""Ablations of a prompt's words, and of heads and layers, measured at an answer's tokens."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq.engine import Row
from mechuq.hooks import MODULES, Edit
from mechuq.model import Model
from mechuq.patching.branches import final_states, trunks

_SITES = ("z", *MODULES)
# A range is tokens to delete. Setting their embeddings to the mean would derail a model whatever they said.
Ablation = Edit | range


class Ablator:
    """A prompt and its answer, read once. An activation is ablated to its mean over the prompt's tokens.

    The first token is left out of the mean, since its states are huge.

    Attributes:
        answering: The positions that predict the answer's tokens.
    """

    def __init__(self, model: Model, prompt: Int[Tensor, " pos"], answer: Int[Tensor, " token"]) -> None:
        self.model, self.answer = model, answer
        self.answering = range(len(prompt) - 1, len(prompt) + len(answer) - 1)
        [self.trunk] = trunks(model, [Row(torch.cat([prompt, answer[:-1]]), last=len(answer))], _SITES)
        averaged = slice(min(1, len(prompt) - 1), len(prompt))
        self.means = {site: self.trunk.output.by_site[site][:, averaged].float().mean(1) for site in _SITES}

    def head(self, layer: int, head: int) -> Edit:
        # A mask, so that all heads' edits are applied as one.
        chosen = torch.arange(len(self.means["z"][layer])) == head
        return Edit("z", layer, "set", self.means["z"][layer], self.answering, strength=chosen.float()[:, None])

    def module(self, site: str, layer: int, positions: Sequence[int] | slice | None = None) -> Edit:
        where = self.answering if positions is None else positions
        return Edit.ablate(site, layer, self.means[site][layer], positions=where)

    @cached_property
    def clean(self) -> Float[Tensor, " token"]:
        return self._scores(self.trunk.output.final[None])[0]

    def under(self, ablations: Iterable[Sequence[Ablation]]) -> Float[Tensor, "ablation token"]:
        """Each token's score, in a pass for each list of ablations, which are of one kind."""
        finals = final_states(self.model, ((self.trunk, self._branch(some)) for some in ablations))
        found, size = [torch.zeros(0, len(self.answer))], max(1, self.model.readout_chunk // len(self.answer))
        while some := list(islice(finals, size)):
            found.append(self._scores(torch.stack(some)))
        return torch.cat(found)

    def effects(self, ablations: Iterable[Ablation]) -> Float[Tensor, "edit token"]:
        """How much of each token's score is lost with each part: positive where the part supports the token."""
        return self.clean - self.under([one] for one in ablations)

    def head_effects(self) -> Float[Tensor, "layer head token"]:
        layers, heads = self.means["z"].shape[:2]
        found = self.effects(self.head(layer, head) for layer in range(layers) for head in range(heads))
        return found.unflatten(0, (layers, heads))

    def _branch(self, ablations: Sequence[Ablation]) -> Row:
        if deleted := {at for one in ablations if isinstance(one, range) for at in one}:
            return self.trunk.without(deleted)
        return self.trunk.branch([one for one in ablations if isinstance(one, Edit)])

    @torch.no_grad()
    def _scores(self, states: Float[Tensor, "row token d_model"]) -> Float[Tensor, "row token"]:
        return self.model.log_probs(states, self.answer).cpu()


class RivalAblator(Ablator):
    """At one token, the score is its log-probability minus that of a `rival` token."""

    def __init__(self, model: Model, prompt: Tensor, answer: Tensor, token: int, rival: int) -> None:
        super().__init__(model, prompt, answer)
        self.token, self.rival = token, torch.tensor([rival])

    @torch.no_grad()
    def _scores(self, states: Float[Tensor, "row token d_model"]) -> Float[Tensor, "row token"]:
        scores = super()._scores(states)
        scores[:, self.token] -= self.model.log_probs(states[:, self.token, None], self.rival)[:, 0].cpu()
        return scores
