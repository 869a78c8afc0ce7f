"""Splitting a text into sentences and words, with their offsets.

Stored token probes were trained on these boundaries and stems, so a change here needs them retrained.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pysbd
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

Span = tuple[int, int]

# The splitter's time grows with the square of a text's length, so a longer line is first cut, after a full stop if any.
_STRETCH = re.compile(r"[^\r\n]{1,2000}(?![^\r\n])|[^\r\n]{1,2000}[.!?。][^\S\r\n]|[^\r\n]{1,2000}")
# Its rule for references such as "[1, 2]" can take exponential time, and that for lists fails on these separators.
_HARMLESS = str.maketrans("[]\x1c\x1d\x1e\x1f", "()    ")
_WORD = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?|[^\W\d_]+(?:['’]t\b)?")
_NUMBER_NAMES = (
    "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve",
)  # fmt: skip
_STEM = 5


class Word(NamedTuple):
    stem: str
    start: int
    end: int
    is_content: bool


def sentence_offsets(text: str) -> list[Span]:
    """The start and end of each sentence. Only white space lies between them, and a line break always ends one."""
    starts = [line.start() + start for line in _STRETCH.finditer(text) for start in _starts(line[0])]
    pieces = ((start, text[start:end]) for start, end in pairwise([*starts, len(text)]))
    return [
        (start + len(piece) - len(piece.lstrip()), start + len(piece.rstrip()))
        for start, piece in pieces
        if piece.strip()
    ]


def sentence_spans(tokens: Sequence[str]) -> list[slice]:
    """The tokens of each sentence. One starts with the token that holds its first character."""
    ends = np.cumsum([len(token) for token in tokens])
    starts = [start for start, _ in sentence_offsets("".join(tokens))[1:]]
    edges = sorted({0, *np.searchsorted(ends, starts, side="right").tolist(), len(tokens)})
    return [slice(first, last) for first, last in pairwise(edges)]


def words_of(text: str) -> list[Word]:
    return [
        Word(_stem(word[0]), *word.span(), word[0].casefold() not in ENGLISH_STOP_WORDS)
        for word in _WORD.finditer(text)
    ]


def _starts(line: str) -> Iterator[int]:
    """The splitter leaves out what it cannot read, so its sentences are looked up, and the rest stays between them."""
    line, done = line.translate(_HARMLESS), 0
    yield 0
    for sentence in pysbd.Segmenter().segment(line):
        if (start := line.find(sentence, done)) >= 0:
            done = start + len(sentence)
            yield start


def _stem(word: str) -> str:
    """The first letters, or a number's value, so that "4.0" and "four" are both "4"."""
    word = word.casefold()
    if word[0].isdecimal():
        whole, _, fraction = word.replace(",", "").partition(".")
        return f"{whole.lstrip('0') or 0}.{fraction}".rstrip("0").rstrip(".")
    return str(_NUMBER_NAMES.index(word)) if word in _NUMBER_NAMES else (word.removesuffix("s") or word)[:_STEM]
