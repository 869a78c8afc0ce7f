"""The keys and values of a prefix, kept for as long as its owner: one call, or one run."""

import torch
from jaxtyping import Int
from torch import Tensor

from mechuq.engine.cache import NO_PAST, Past, common_length
from mechuq.model.model import Model


class PrefixCache:
    """Remembers the last prefix that it was asked for, and computes only what the next one adds."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._ids, self._past, self._edits = torch.zeros(0, dtype=torch.long), NO_PAST, model.edits

    @torch.no_grad()
    def past(self, ids: Int[Tensor, " pos"]) -> Past:
        if not shares_prefixes(self.model):
            return NO_PAST
        ids = ids.cpu()
        known = common_length(self._ids, ids) if self._edits == self.model.edits else 0
        if known < len(ids):
            self._past = self.model.advance(ids, past=self._past.first(known), last=1)[1]
            self._ids, self._edits = ids, self.model.edits
        return self._past.first(len(ids))


def shares_prefixes(model: Model) -> bool:
    """A user's hook may count positions from the start, so it must see whole prompts."""
    return model.shortcuts.cache and not model.has_user_hooks
