"""The prompts of a sweep, as text or token ids, and their named spans."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mechuq.errors import MechuqError
from mechuq.model.checks import require_in_vocabulary
from mechuq.model.model import Model

Words = str | tuple[str, int] | Sequence[int] | slice | int


class Marked:
    """A prompt with named spans, by which prompts of unequal length are aligned.

    A span is words that occur once in the text, a pair of words and which occurrence (0 is the first, -1 the last),
    or the positions of tokens: `Marked("The Eiffel Tower is in", subject="The Eiffel Tower")`.
    """

    def __init__(self, prompt: str | Int[Tensor, " pos"], /, **spans: Words) -> None:
        self.prompt, self.spans = prompt, spans

    def __repr__(self) -> str:
        return f"Marked({self.prompt!r}{''.join(f', {name}={words!r}' for name, words in self.spans.items())})"


@dataclass(frozen=True, eq=False)
class Tokens:
    """A prompt as the model reads it. One that was given as text knows the `offsets` of its tokens in it."""

    ids: Int[Tensor, " pos"]
    spans: dict[str, range] = field(default_factory=dict)
    text: str = ""
    offsets: Sequence[tuple[int, int]] = ()

    def positions(self, words: Words) -> range:
        if not isinstance(words, str) and not (isinstance(words, tuple) and isinstance(words[0], str)):
            every = range(len(self.ids))
            listed = list(every[words]) if isinstance(words, slice) else np.ravel(words).tolist()
            if not listed or listed[0] not in every or listed != list(every[int(listed[0]) :][: len(listed)]):
                raise MechuqError(f"{words!r:.60} is not a run of positions among {len(self.ids)} tokens.")
            return every[int(listed[0]) :][: len(listed)]
        if isinstance(words, str) and words in self.spans:
            return self.spans[words]
        start, end = _place(self.text, words)
        inside = [index for index, (first, last) in enumerate(self.offsets) if first < end and last > start]
        return range(inside[0], inside[-1] + 1)

    def mask(self, words: Words | None) -> Bool[Tensor, " pos"]:
        """True in the span, or everywhere."""
        mask = torch.zeros(len(self.ids), dtype=torch.bool)
        mask[list(range(len(mask)) if words is None else self.positions(words))] = True
        return mask


def are_several(given: Any) -> bool:
    """Whether it is a list or a batch of prompts, and not the token ids of one."""
    if hasattr(given, "ndim"):
        return given.ndim == 2
    return isinstance(given, list | tuple) and bool(given) and not _is_id(given[0])


def _is_id(item: Any) -> bool:
    return isinstance(item, Integral | float) or getattr(item, "ndim", None) == 0


def tokenised(model: Model, given: Any, name: str) -> list[Tokens]:
    return [_tokens(model, one, name) for one in (given if are_several(given) else [given])]


def _tokens(model: Model, given: Any, name: str) -> Tokens:
    prompt, spans = (given.prompt, given.spans) if isinstance(given, Marked) else (given, {})
    if isinstance(prompt, str):
        ids, offsets = model.text.encode(prompt)
        if model.text.adds_bos and ids[:1] != [model.tokenizer.bos_token_id]:
            ids, offsets = [model.tokenizer.bos_token_id, *ids], [(0, 0), *offsets]
        plain = Tokens(torch.tensor(ids, dtype=torch.long), {}, prompt, offsets)
    else:
        plain = Tokens(one_sequence(model, prompt, name))
    return Tokens(plain.ids, {key: plain.positions(words) for key, words in spans.items()}, plain.text, plain.offsets)


def one_sequence(model: Model, ids: object, name: str) -> Int[Tensor, " pos"]:
    """Token ids as a 1-D tensor on the CPU. A batch of one is accepted too."""
    try:
        found = torch.as_tensor(ids).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise MechuqError(f"{name} must be one sequence of token ids, not {ids!r:.60}.") from error
    found = found[0] if found.ndim == 2 and len(found) == 1 else found
    if found.ndim != 1 or (len(found) and found.is_floating_point()):
        raise MechuqError(f"{name} must be one sequence of token ids, not {found.dtype} of shape {tuple(found.shape)}.")
    require_in_vocabulary(model.lens, found.tolist(), name)
    return found.long().clone()


def _place(text: str, words: Any) -> tuple[int, int]:
    words, which = (words, None) if isinstance(words, str) else words
    starts = [start for start in range(len(text)) if words.strip() and text.startswith(words, start)]
    whole = [
        at for at in starts if not (text[at - 1 : at] + " ")[0].isalnum() and not text[at + len(words) :][:1].isalnum()
    ]
    starts = whole or starts  # "Sara" is not looked for in "Sarah"
    if which is None and len(starts) > 1:
        raise MechuqError(f"{words!r} occurs {len(starts)} times in {text!r:.80}: say which, as in ({words!r}, 0).")
    if not -len(starts) <= (which or 0) < len(starts):
        prompt = f"{text!r:.80}" if text else "a prompt given as token ids"
        raise MechuqError(f"{words!r} is not a marked span, and occurs {len(starts)} times in {prompt}.")
    return starts[which or 0], starts[which or 0] + len(words)
