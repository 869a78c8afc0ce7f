"""Where the sentences of a text lie."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pysbd

Span = tuple[int, int]

# The splitter's time grows with the square of a text's length, so a longer line is first cut, after a full stop if any.
_STRETCH = re.compile(r"[^\r\n]{1,2000}(?![^\r\n])|[^\r\n]{1,2000}[.!?。][^\S\r\n]|[^\r\n]{1,2000}")
# Its rule for references such as "[1, 2]" can take exponential time, and that for lists fails on these separators.
_HARMLESS = str.maketrans("[]\x1c\x1d\x1e\x1f", "()    ")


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


def _starts(line: str) -> Iterator[int]:
    """The splitter leaves out what it cannot read, so its sentences are looked up, and the rest stays between them."""
    line, done = line.translate(_HARMLESS), 0
    yield 0
    for sentence in pysbd.Segmenter().segment(line):
        if (start := line.find(sentence, done)) >= 0:
            done = start + len(sentence)
            yield start
