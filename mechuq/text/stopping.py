"""Where an answer begins and ends."""

from dataclasses import dataclass, field

import torch
from jaxtyping import Int
from torch import Tensor

from mechuq.errors import MechuqError
from mechuq.text.tokens import Text


@dataclass(frozen=True)
class Decoding:
    """An answer ends at a stop token, after `max_new_tokens`, or at a line end unless `multiline`.

    For a model that reasons first, `answer_after` is the text that ends its reasoning, such as "</think>".
    The answer's text is what follows that, and its tokens include the reasoning.

    An answer also ends before the text `stop_at`, such as the "\\nQuestion:" with which a base model would go on.
    """

    max_new_tokens: int = 32
    multiline: bool = False
    answer_after: str | None = None
    stop_at: str | None = None

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise MechuqError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}.")


@dataclass(frozen=True)
class Answer:
    """An answer's text, and the ids that are scored. The stop token is not among them; a blank answer has none."""

    text: str
    ids: Int[Tensor, " token"]
    truncated: bool = False


@dataclass
class Draft:
    """An answer that is being written, with the log-probabilities of all its choices, the stop included."""

    text: Text
    stop_ids: frozenset[int]
    decoding: Decoding
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    ended: bool = False

    def add(self, token: int, log_prob: float) -> None:
        """A token like ".\\n" is part of the answer, and also ends it."""
        self.log_probs.append(log_prob)
        if token in self.stop_ids:
            self.ended = True
            return
        before, line_end, _ = self.text.decode([token]).partition("\n")
        self.ended = bool(line_end) and not self.decoding.multiline and self._has_begun(before)
        if before.strip() or not self.ended:
            self.ids.append(token)

    def answer(self) -> Answer:
        """Reasoning that is cut off leaves an empty answer. A reply that ends without any is the answer, whole."""
        text, one_line = self.text.decode(self.ids), not self.decoding.multiline
        if marker := self.decoding.answer_after:
            _, found, after = text.partition(marker)
            text, one_line = (after.lstrip(), one_line) if found else (text * self.ended, False)
        text = (text.partition("\n")[0] if one_line else text).strip()
        return Answer(text, torch.tensor(self.ids if text else [], dtype=torch.long), not self.ended)

    def _has_begun(self, more: str) -> bool:
        marker = self.decoding.answer_after
        return not marker or bool((self.text.decode(self.ids) + more).partition(marker)[2].strip())
