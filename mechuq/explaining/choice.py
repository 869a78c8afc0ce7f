"""Which token of an answer to explain."""

import re
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from mechuq.data.segmenting import Word, words_of
from mechuq.errors import MechuqError
from mechuq.text.offsets import token_offsets


def deciding_token(tokens: Sequence[str], log_probs: Sequence[float], question: str) -> int:
    """The least likely token of the first name or number that the question lacks, or else of any such word.

    The other tokens of a name mostly spell it out, and the words around it mostly repeat the question.
    """
    text, asked = "".join(tokens), {word.stem for word in words_of(question)}

    def is_new(word: Word) -> bool:
        return word.stem not in asked and (word.is_content or word.stem[0].isdigit())

    words = words_of(text)
    runs = groupby(words, lambda word: is_new(word) and not text[word.start].islower())
    names = [list(run) for is_name, run in runs if is_name]
    # A capital that only opens the answer is a name if nothing else is.
    inner = [name for name in names if name != words[:1] or text[name[0].start].isdigit()]
    chosen = next(iter(inner or names), None) or [word for word in words if is_new(word)] or words
    starts, ends = token_offsets(tokens, text).T
    inside = sum(((starts < word.end) & (ends > word.start) for word in chosen), np.zeros(len(tokens))) > 0
    return int(np.where(inside | ~inside.any(), log_probs, np.inf).argmin())


def named_token(tokens: Sequence[str], token: int | str) -> int:
    """By its place, which may count from the end, or by words of the answer that it begins."""
    if not isinstance(token, str):
        if not -len(tokens) <= token < len(tokens):
            raise MechuqError(f"The answer has {len(tokens)} tokens, so no token {token}.")
        return int(token) % len(tokens)
    text, words = "".join(tokens), re.escape(token.strip())
    if not words or not (found := re.search(rf"(?<!\w){words}(?!\w)", text) or re.search(words, text)):
        raise MechuqError(f"{token!r:.60} is not in the answer {text!r:.80}.")
    return int(np.searchsorted(token_offsets(tokens, text)[:, 1], found.start(), side="right"))
