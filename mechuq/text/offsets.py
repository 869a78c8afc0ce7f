"""Which characters of a text its tokens stand for."""

from collections.abc import Sequence
from difflib import SequenceMatcher

import numpy as np
import regex
from jaxtyping import Int

Offsets = Int[np.ndarray, "token 2"]

# Chinese and Japanese have no spaces, and go by characters.
WORD = regex.compile(r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}]]+|\S", regex.VERSION1)
_AT_ONCE = 400  # characters, since matching takes the square of their number


def token_offsets(tokens: Sequence[str], text: str) -> Offsets:
    """The start and end in `text` of each token's piece, where the pieces spell the text but for small changes.

    A tokenizer may add a space, or normalise a character. A token that stands for nothing gets an empty span.
    """
    spelt, edges = "".join(tokens), np.cumsum([0, *map(len, tokens)])
    if (lead := spelt.find(text)) >= 0:
        found = (edges - lead).clip(0, len(text))
    else:
        found = np.interp(edges, *_anchors(spelt, text)).round().astype(int)
    return np.column_stack([found[:-1], found[1:]])


def owners(offsets: Offsets, spans: Sequence[tuple[int, int]]) -> Int[np.ndarray, " token"]:
    """For each token, the span in which its last character lies, or else the one before. The spans are in order."""
    return (np.searchsorted([start for start, _ in spans], offsets[:, 1]) - 1).clip(0)


def _anchors(spelt: str, text: str) -> tuple[list[int], list[int]]:
    """Places that correspond in the two texts, in order."""
    here, there = [0], [0]
    while here[-1] < len(spelt) and there[-1] < len(text):
        a, b = here[-1], there[-1]
        ahead = spelt[a : a + _AT_ONCE], text[b : b + _AT_ONCE]
        blocks = SequenceMatcher(None, *ahead, autojunk=False).get_matching_blocks()
        # What matches near the end may belong further on, so it waits for the next round.
        for block in [block for block in blocks[:-1] if block.a < _AT_ONCE // 2] or blocks[:1]:
            here += [a + block.a, a + block.a + block.size]
            there += [b + block.b, b + block.b + block.size]
    return [*here, len(spelt)], [*there, len(text)]


def marked_spans(text: str, offsets: Offsets, risks: np.ndarray, threshold: float) -> list[tuple[int, int, float]]:
    """The start, end and highest risk of each run of tokens that reach the threshold, widened to whole words."""
    by_character = np.full(len(text), -np.inf)
    for (start, end), risk in zip(offsets[risks >= threshold].tolist(), risks[risks >= threshold], strict=True):
        by_character[start:end] = risk
    spans: list[tuple[int, int, float]] = []
    for word in WORD.finditer(text):
        if (risk := float(by_character[word.start() : word.end()].max())) < threshold:
            continue
        if spans and not text[spans[-1][1] : word.start()].strip(" \t"):
            start, _, earlier = spans.pop()
            spans.append((start, word.end(), max(risk, earlier)))
        else:
            spans.append((word.start(), word.end(), risk))
    return [span for span in spans if any(map(str.isalnum, text[span[0] : span[1]]))]
