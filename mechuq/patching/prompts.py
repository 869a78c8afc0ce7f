"""The prompts of a sweep, as texts, chats, token ids or a padded batch, and their named spans."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from mechuq.data import lone_example
from mechuq.data.segmenting import token_offsets
from mechuq.engine.model import Model
from mechuq.errors import MechuqError
from mechuq.model.checks import require_in_vocabulary
from mechuq.model.prompts import Prompt, Prompter
from mechuq.model.tokens import encode_raw, lens_bos

Words = str | tuple[str, int] | Sequence[int] | slice | int
Ids = Int[Tensor, " pos"]


class Marked:
    """A prompt with named spans, by which prompts of unequal length are aligned.

    A span is words that occur once in the text, a pair of words and which occurrence (0 is the first, -1 the last),
    or the positions of tokens: `Marked("The Eiffel Tower is in", subject="The Eiffel Tower")`.
    """

    def __init__(self, prompt: Any, /, **spans: Words) -> None:
        self.prompt, self.spans = prompt, spans

    def __repr__(self) -> str:
        return f"Marked({self.prompt!r}{''.join(f', {name}={words!r}' for name, words in self.spans.items())})"


@dataclass(frozen=True)
class Tokens(Prompt):
    """A prompt with its `text`, the characters that each token covers, and the positions of its named `spans`."""

    text: str = ""
    offsets: Sequence[Sequence[int]] = ()
    spans: dict[str, range] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Model, prompt: Prompt) -> "Tokens":
        """With the text that its ids spell, if the model has a tokenizer."""
        pieces = token_texts(model, prompt.ids)
        return cls(**vars(prompt), text="".join(pieces), offsets=token_offsets(pieces, "".join(pieces)).tolist())

    def positions(self, words: Words) -> range:
        """Those of a span, which are neighbours."""
        found = self.select(words)
        if not found or found != list(range(found[0], found[-1] + 1)):
            raise MechuqError(f"{words!r:.60} is not a run of positions among {len(self.ids)} tokens.")
        return range(found[0], found[-1] + 1)

    def select(self, wanted: Any) -> list[int]:
        """The positions of a span's name, of words, of a slice, of a mask, or of numbers that may count back."""
        match wanted:
            case str() if wanted in self.spans:
                return list(self.spans[wanted])
            case str() | tuple((str(), int())):
                start, end = _place(self.text, wanted)
                return [index for index, (first, last) in enumerate(self.offsets) if first < end and last > start]
        listed = wanted.tolist() if isinstance(wanted, Tensor) else wanted
        try:
            return np.arange(len(self.ids))[listed if isinstance(listed, slice) else np.ravel(listed)].tolist()
        except IndexError as error:
            raise MechuqError(f"A prompt has {len(self.ids)} tokens, so no position {wanted!r:.60}.") from error


@dataclass(frozen=True)
class _Unpadded:
    """Ids that an attention mask says are all real, whatever they look like."""

    ids: Ids


def token_texts(model: Model, ids: Ids) -> list[str]:
    """The text of each token, or nothing if the model has no tokenizer."""
    with suppress(MechuqError):
        return model.text.pieces(ids.tolist())
    return []


def tokenised(model: Model, given: Any, name: str, prepend_bos: bool | None = None) -> list[Tokens]:
    """One prompt or many, in any form that `mechuq.patch` takes, each as if it had come alone."""
    marked = [one if isinstance(one, Marked) else Marked(one) for one in _listed(given, name)]
    given = [one.prompt for one in marked]
    if given and all(map(_is_ids, given)):  # bare ids may hold pads that no mask points out
        rows = [one_sequence(model, ids, name) for ids in given]
        batches = [torch.stack(rows)] if len({*map(len, rows)}) == 1 else [row[None] for row in rows]
        given = [row for batch in batches for row in _without_pads(model, batch, name, prepend_bos)]
    prompts = [_tokens(model, one, name, prepend_bos) for one in given]
    if not prompts or not all(len(prompt.ids) for prompt in prompts):
        raise MechuqError(f"{name} has a prompt with no tokens, or no prompt at all.")
    return [
        replace(prompt, spans={span: prompt.positions(words) for span, words in one.spans.items()})
        for one, prompt in zip(marked, prompts, strict=True)
    ]


def one_sequence(model: Model, ids: object, name: str) -> Ids:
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


def one_prompt(model: Model, ids: object, name: str) -> Ids:
    """As `one_sequence`, without pads. A tokenizer's output is accepted too."""
    if not isinstance(ids, Mapping):
        row = one_sequence(model, ids, name)
        return _without_pads(model, row[None], name, None)[0] if len(row) else row
    first, *others = tokenised(model, ids, name)
    if others:
        raise MechuqError(f"{name} must be one sequence of token ids, not {1 + len(others)}.")
    return first.ids


def _listed(given: Any, name: str) -> list[Any]:
    """The prompts in a list, a table's column, a batch of ids or a tokenizer's output. One prompt is a list of one."""
    if isinstance(given, pd.DataFrame):
        raise MechuqError(f"{name} is a whole table: give the column that holds the prompts.")
    if isinstance(given, set | frozenset):
        raise MechuqError(f"{name} is a set, which has no order by which to pair its prompts: give a list.")
    if isinstance(given, Mapping) and "input_ids" in given:
        ids, mask = given["input_ids"], given.get("attention_mask")
        if mask is None:
            return _listed(ids, name)
        pairs = zip(_listed(ids, name), _listed(mask, name), strict=True)
        return [_Unpadded(torch.as_tensor(row)[torch.as_tensor(real).bool()]) for row, real in pairs]
    if isinstance(given, str | Mapping) or not _has_items(given):
        return [given]
    items = list(given)
    if _is_ids(items, batch=False) or _is_chat(items):
        return [items]
    return [one for item in items for one in (_listed(item, name) if isinstance(item, Mapping) else [item])]


def _first(prompt: Any) -> Any:
    return next(iter(prompt), None) if _has_items(prompt) else None


def _has_items(given: Any) -> bool:
    return isinstance(given, Iterable) and getattr(given, "ndim", None) != 0


def _is_ids(prompt: Any, batch: bool = True) -> bool:
    """Whether it is a sequence of numbers, or a `batch` of those."""
    first = _first(prompt)
    return (
        isinstance(first, Number) or (isinstance(first, Tensor) and not first.ndim) or (batch and _is_ids(first, False))
    )


def _is_chat(prompt: Any) -> bool:
    """A list of messages, or a request that holds one."""
    if isinstance(prompt, Mapping):
        return "messages" in prompt
    return isinstance(first := _first(prompt), Mapping) and "role" in first


def _tokens(model: Model, prompt: Any, name: str, prepend_bos: bool | None) -> Tokens:
    if isinstance(prompt, str):
        ids, offsets = encode_raw(model.lens, model.text, prompt, prepend_bos)
        return Tokens(
            torch.tensor(ids, dtype=torch.long), question=_after_bos(model, ids), text=prompt, offsets=offsets
        )
    if _is_chat(prompt):
        example = lone_example(prompt if isinstance(prompt, Mapping) else list(prompt))
        prompter = Prompter(model.text, prepend_bos=prepend_bos)
        asked = prompter.prompt(example)
        return Tokens.of(model, replace(asked, ids=torch.cat([asked.ids, prompter.answer(example).ids])))
    if not (isinstance(prompt, _Unpadded) or _is_ids(prompt)):
        raise MechuqError(f"A prompt is a text, a chat or token ids, but {name} has {prompt!r:.60}.")
    row = one_sequence(model, prompt.ids if isinstance(prompt, _Unpadded) else prompt, name)
    return Tokens.of(model, Prompt(row, question=_after_bos(model, row.tolist())))


def _after_bos(model: Model, ids: Sequence[int]) -> range:
    return range(int(len(ids) > 1 and ids[0] in _special_ids(model, "bos")), len(ids))


def _special_ids(model: Model, kind: str) -> set[int]:
    """The "bos", "eos" or "pad" token of the lens's tokenizer, and of the user's own, which may differ."""
    tokenizers = [model.lens.tokenizer]
    with suppress(MechuqError):  # it has none
        tokenizers.append(model.tokenizer)
    return {getattr(tokenizer, f"{kind}_token_id", None) for tokenizer in tokenizers} - {None}  # type: ignore[return-value]


def _without_pads(model: Model, batch: Int[Tensor, "row pos"], name: str, prepend_bos: bool | None) -> list[Ids]:
    """The rows of a batch that has no attention mask. Its pad token may be BOS and EOS too, as GPT-2's is."""
    pads, bos, eos = (_special_ids(model, kind) for kind in ("pad", "bos", "eos"))
    is_pad = torch.isin(batch, torch.tensor([*pads], dtype=torch.long))
    is_pad[:, 0] &= ~is_pad.all(1)  # a prompt of BOS alone
    leading, trailing = is_pad.cumprod(1).sum(1), is_pad.flip(1).cumprod(1).sum(1)
    if trailing.any():
        may_be_left_padded = leading.max() > min(1, int(leading.min()))
        if may_be_left_padded or (trailing.min() == 1 and pads & eos):
            raise MechuqError(
                f"A prompt of {name} ends with a token that may be a pad or an EOS: say which, as in "
                "{'input_ids': ids, 'attention_mask': mask}."
            )
        return [row[: len(row) - count] for row, count in zip(batch, trailing.tolist(), strict=True)]
    # The longest row has no pad, so it shows whether the last of another row's leading pads is its BOS.
    has_bos = bool(leading.min()) and batch[0, leading[0] - 1].item() in bos | eos
    if has_bos and leading.min() > 1:  # all rows are padded
        has_bos = lens_bos(model.lens, model.text, prepend_bos) == [batch[0, leading[0] - 1].item()]
    return [row[count - has_bos :] for row, count in zip(batch, leading.tolist(), strict=True)]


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
