"""The keys and values of a prefix, kept for as long as its owner: one call, or one run."""

import torch
from jaxtyping import Int
from torch import Tensor

from mechuq.model.model import NO_PAST, Model
from mechuq.model.past import Past


class PrefixCache:
    """Remembers the last prefix that it was asked for, and computes only what the next one adds."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._ids, self._past = torch.zeros(0, dtype=torch.long), NO_PAST

    @torch.no_grad()
    def past(self, ids: Int[Tensor, " pos"]) -> Past:
        # A user's hook may count positions from the start, so it must see whole prompts.
        if not self.model.shortcuts.cache or self.model.has_user_hooks:
            return NO_PAST
        known = common_length(self._ids, ids)
        if known < len(ids):
            self._ids, self._past = ids, self.model.advance(ids, past=self._past.first(known), last=1)[1]
        return self._past.first(len(ids))


def common_length(first: Int[Tensor, " a"], second: Int[Tensor, " b"]) -> int:
    """How many leading tokens two sequences share."""
    count = min(len(first), len(second))
    return int((first[:count].cpu() == second[:count].cpu()).cumprod(0).sum())
