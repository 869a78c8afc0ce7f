"""Where an answer begins and ends."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Int
from torch import Tensor

from mechuq.errors import MechuqError
from mechuq.model.tokens import Text


@dataclass(frozen=True)
class Decoding:
    """An answer ends at a stop token, after `max_new_tokens`, or at a line end unless `multiline`.

    White space before its first word does not end it.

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
        if self.stop_at == "":
            raise MechuqError("stop_at cannot be empty.")

    def of_a_whole_reply(self) -> "Decoding":
        """For tokens that were generated elsewhere, all of which count."""
        return replace(self, multiline=True, stop_at=None)

    def after_reasoning(self, reply: str) -> str | None:
        """What follows `answer_after`, or None while that has not come. Without one, the whole reply."""
        if not self.answer_after:
            return reply
        _, found, after = reply.partition(self.answer_after)
        return after if found else None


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
    _length: int | None = None  # of the text before `stop_at`, which may begin inside the last token

    def add(self, token: int, log_prob: float) -> None:
        """A token like ".\\n" is part of the answer, and also ends it."""
        self.log_probs.append(log_prob)
        if token in self.stop_ids:
            self.ended = True
            return
        self.ids.append(token)
        if (stop := self.decoding.stop_at) and self._has_reached(stop):
            self._end_before(stop)
        elif not self.decoding.multiline and "\n" in (piece := self.text.piece(token)):
            self.ended = "\n" in self._answer_so_far().lstrip()
            if self.ended and self._ends_line_at_once(piece):
                self.ids.pop()

    def extend(self, tokens: Iterable[int]) -> None:
        """Add tokens that were chosen elsewhere, up to the answer's end."""
        for token in tokens:
            if not self.ended:
                self.add(token, 0.0)

    def answer(self) -> Answer:
        """Reasoning that is cut off leaves an empty answer. A reply that ends without any is the answer, whole."""
        reply = self.text.decode(self.ids)[: self._length]
        text = self.decoding.after_reasoning(reply)
        if text is None:
            text = reply if self.ended else ""
        elif not self.decoding.multiline:
            text = text.lstrip().partition("\n")[0]
        text = text.strip()
        return Answer(text, torch.tensor(self.ids if text else [], dtype=torch.long), not self.ended)

    def _answer_so_far(self) -> str:
        return self.decoding.after_reasoning(self.text.decode(self.ids)) or ""

    def _ends_line_at_once(self, piece: str) -> bool:
        """Whether the last token, whose text is `piece`, adds no word to the answer's line."""
        earlier = self._answer_so_far()[: -len(piece)]
        return bool(earlier.strip()) and not piece.partition("\n")[0].strip()

    def _has_reached(self, stop: str) -> bool:
        # The last tokens are asked first, since decoding all of them at every step would take quadratic time.
        return stop in self.text.decode(self.ids[-len(stop.encode()) - 1 :]) and stop in self._answer_so_far()

    def _end_before(self, stop: str) -> None:
        self.ended, reply, answer = True, self.text.decode(self.ids), self._answer_so_far()
        kept = (reply.removesuffix(answer) + answer.partition(stop)[0]).rstrip()
        self._length = len(kept)
        while self.ids and self.text.decode(self.ids[:-1]).startswith(kept):
            self.ids.pop()
