"""Splitting a text into sentences, words and tokens, with their offsets.

Stored token probes were trained on these boundaries and stems, so a change here needs them retrained.
"""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import regex
import sentencex
from jaxtyping import Bool, Int
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

Span = tuple[int, int]

_LINE = re.compile(r"[^\r\n]+")
_ITEM = re.compile(r"\W*(?:(?:Step )?\d{1,2}|[a-zA-Z])\.\W*|\W*")  # which the splitter takes for a sentence
_NO_QUOTE = re.compile(r"""(?<=\d)"(?= [a-z])|'(?=\d0s)""")  # in 5" and '90s, which would open one
_STEMMED = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?|[^\W\d_]+(?:['’]t\b)?")
_NUMBER_NAMES = (
    "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve",
)  # fmt: skip
_STEM = 5
Offsets = Int[np.ndarray, "token 2"]

# Chinese and Japanese have no spaces, and go by characters.
WORD = regex.compile(r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}]]+|\S", regex.VERSION1)
_AT_ONCE = 400  # characters, since matching takes the square of their number


class Word(NamedTuple):
    stem: str
    start: int
    end: int
    is_content: bool


def sentence_offsets(text: str) -> list[Span]:
    """The start and end of each sentence. Only white space lies between them, and a line break always ends one."""
    starts = [line.start() + start for line in _LINE.finditer(text) for start in _starts(line[0])]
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
        for word in _STEMMED.finditer(text)
    ]


def _starts(line: str) -> Iterator[int]:
    yield 0
    starts = [sentence["start_index"] for sentence in sentencex.get_sentence_boundaries("en", _NO_QUOTE.sub("_", line))]
    yield from (start for before, start in pairwise(starts) if not _ITEM.fullmatch(line, before, start))


@lru_cache(maxsize=2**16)
def _stem(word: str) -> str:
    """The first letters, or a number's value, so that "4.0" and "four" are both "4"."""
    word = word.casefold()
    if word[0].isdecimal():
        whole, _, fraction = word.replace(",", "").partition(".")
        return f"{whole.lstrip('0') or 0}.{fraction}".rstrip("0").rstrip(".")
    return str(_NUMBER_NAMES.index(word)) if word in _NUMBER_NAMES else (word.removesuffix("s") or word)[:_STEM]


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


def inside(offsets: Offsets, start: int, end: int) -> Bool[np.ndarray, " token"]:
    """The tokens whose last character lies in this span."""
    return (start < offsets[:, 1]) & (offsets[:, 1] <= end)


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
