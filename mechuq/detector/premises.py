"""The part of a source that a claim is judged against: the sentences that hold its words, within a budget."""

import re
from functools import lru_cache

import numpy as np
from scipy.sparse import csc_matrix
from sklearn.feature_extraction.text import CountVectorizer

from mechuq.data.segmenting import Span, Word, words_of
from mechuq.labels.numbers import numbers_in
from mechuq.methods.source import Source

_PIECE = re.compile(r"\S.{0,399}(?!\S)|\S{1,400}")  # a transcript may have no full stops
WHOLE, _LEAST, _MOST, _TIMES_THE_CLAIM = 400, 220, 650, 4  # characters
_FOUND_AGAIN, _NEIGHBOUR = 0.3, 0.1
_CLOCK = re.compile(r"(?<![\d:+])([01]?\d|2[0-4]):([0-5]?\d)(?::\d\d)?(?![\d:]|\s*[ap]\.?m\b)", re.I)
_COMPOUND = re.compile(r"\b([a-z]{1,4})(?:-([a-z]+)| (out|up|off))\b", re.I)  # a longer start is a stem by itself
_HALF_DAY = re.compile(r"\d\s*[ap]\.?m\b", re.I)


def evidence_for(source: Source, claim: str) -> list[Span]:
    """In the source's order. The best match is joined by those with words that are still missing, and by neighbours."""
    places, counter, has_word = _index(source)
    if len(source.text) <= WHOLE:
        return places
    lengths = np.array([end - start for start, end in places])
    budget = np.clip(_TIMES_THE_CLAIM * len(claim), WHOLE, _MOST)
    holds = has_word[:, counter.transform([claim]).indices].toarray()
    weights, near = np.log((len(places) + 1) / holds.sum(0)), np.zeros(len(places))
    chosen, is_open = np.zeros(len(places), dtype=bool), np.ones(len(places), dtype=bool)
    while is_open.any():
        merit = (holds @ weights + near) / (lengths + 100) ** 0.3  # a long sentence has more words by chance
        chosen[best := np.where(is_open, merit, -1).argmax()] = True
        near += _NEIGHBOUR / chosen.sum() / (1 + abs(np.arange(len(places)) - best + 0.1))
        weights[holds[best] > 0] *= _FOUND_AGAIN
        is_open &= ~chosen & (lengths <= budget - lengths[chosen].sum())
        if lengths[chosen].sum() >= _LEAST:
            is_open &= holds[:, ~holds[chosen].any(0)].any(1)
    is_row = np.array([source.text[start] == "|" for start, _ in places])
    heads = np.flatnonzero(is_row & ~np.append(False, is_row[:-1]))  # a table's row means little without its first
    chosen[heads[np.searchsorted(heads, np.flatnonzero(chosen & is_row), "right") - 1]] = True
    return [places[index] for index in np.flatnonzero(chosen)]


def as_premise(source: Source, places: list[Span], claim: str) -> list[str]:
    """Each as a sentence, with the time of day in the claim's own form."""
    texts = [source.text[start:end] for start, end in places]
    if _HALF_DAY.search(claim) and _has_24_hours(source):
        texts = [text if _HALF_DAY.search(text) else _CLOCK.sub(_in_twelve_hours, text) for text in texts]
    return [text + "." * text[-1].isalnum() for text in texts]


@lru_cache(maxsize=4)
def _has_24_hours(source: Source) -> bool:
    """Otherwise 3:30 may be in the afternoon."""
    return any(hour[0] == "0" or int(hour) > 12 for hour, _ in _CLOCK.findall(source.text))


def _in_twelve_hours(clock: re.Match[str]) -> str:
    hour, minute = int(clock[1]), int(clock[2])
    return f"{hour % 12 or 12}:{minute:02} {'PM' if 12 <= hour < 24 else 'AM'}"


@lru_cache(maxsize=4)
def _index(source: Source) -> tuple[list[Span], CountVectorizer, csc_matrix]:
    pieces = [piece for start, end in source.sentences for piece in _PIECE.finditer(source.text, start, end)]
    first: dict[tuple[str, str], Span] = {}  # passages repeat each other, but a sentence alone may be of a new subject
    for before, piece in zip(["", *(piece[0] for piece in pieces)], pieces, strict=False):
        first.setdefault((before, piece[0]), piece.span())
    places = [*first.values()]
    counter = CountVectorizer(analyzer=_terms, binary=True)
    has_word = counter.fit_transform([source.text[start:end] for start, end in places]).tocsc()
    return places, counter, has_word


def share_a_word(claim: str, evidence: str) -> bool:
    return any({*_terms(claim)} & {*_terms(evidence)})


def compounds(text: str) -> list[Word]:
    """Two words as one, since "Wi-Fi" and "take out" are also written so."""
    joined = ((words_of("".join(pair.groups("")))[0], pair) for pair in _COMPOUND.finditer(text))
    return [Word(word.stem, *pair.span(), word.is_content) for word, pair in joined]


def _terms(text: str) -> list[str]:
    """Stems, and the other forms of numbers and hours. Every text has the empty term."""
    stems = [word.stem for word in [*words_of(text), *compounds(text)] if word.is_content or word.stem.isdigit()]
    numbers = [str(number.value) for number in numbers_in(text) if number.text[0].isalpha() and number.value > 12]
    return ["", *stems, *numbers, *(str(int(hour) % 12 or 12) for hour, _ in _CLOCK.findall(text))]
