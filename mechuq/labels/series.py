"""The items that commas, "and", "or", slashes or lines put in a row with a mention."""

from collections.abc import Iterator
from typing import NamedTuple

import regex

from mechuq.labels.vocabulary import ALTERNATIVES, APPROXIMATIONS, ARTICLES, GUESSES, NEGATIONS
from mechuq.labels.words import Span, Word, Words

MOST_ITEMS = 8  # to each side
_FILLERS = ARTICLES | GUESSES | APPROXIMATIONS | {"in", "at", "with", "it", "be", "also", "even", "者", "是"}


class Series(NamedTuple):
    """The other items, the links between them ("or", "and" or ","), and the span of them all."""

    others: list[Span]
    links: set[str]
    span: Span


def series_around(words: Words, span: Span) -> Series:
    found = [*_items(words, span, step=-1), *_items(words, span, step=1)]
    spans = [span, *(item for item, _ in found)]
    whole = Span(min(item.start for item in spans), max(item.end for item in spans))
    return Series(spans[1:], {link for _, link in found}, whole)


def _items(words: Words, span: Span, step: int) -> Iterator[tuple[Span, str]]:
    """Walk away from a mention, an item at a time. An item is a few words of the mention's own kind."""
    like = words[span.start]
    index = _past_item(words, span.end if step > 0 else span.start - 1, step, like)
    for _ in range(MOST_ITEMS):
        index, link = _past_link(words, index, step)
        if step < 0 and like.value is not None and index > 0 and _is_unit(words, index):
            index -= 1
        if not link or not _is_like(words[index], like):
            return
        beyond = _past_item(words, index + step, step, like)
        yield (Span(index, beyond) if step > 0 else Span(beyond + 1, index + 1)), link
        index = beyond


def _past_link(words: Words, index: int, step: int) -> tuple[int, str]:
    """Where the next item starts, and what links it. The link is empty if there is none."""
    link = ""
    for position in range(index, index + 6 * step, step):
        if not 0 <= position < len(words):
            break
        word = words[position]
        if link in ("", ","):
            link = _mark(words[max(position, position - step)].gap) or link
        if word.text in ALTERNATIVES or word.text == "and":
            link = "and" if word.text == "and" else "or"
        elif word.text not in _FILLERS and not _is_bullet(words, position):
            return position, link
    return 0, ""


def _past_item(words: Words, index: int, step: int, like: Word) -> int:
    for _ in range(4 if like.is_capital or like.unspaced else 1):
        if not 0 <= index < len(words) or not words[max(index, index - step)].is_joined:
            break
        is_unit = like.value is not None and step > 0 and _is_unit(words, index)
        if words[index].text in ALTERNATIVES or not (is_unit or _is_like(words[index], like)):
            break
        index += step
    return index


def _mark(gap: str) -> str:
    if "/" in gap or "?" in gap:
        return "or"
    return "," if regex.search(r"[,;、،\n|]", gap) and not regex.search(r"[.:!(。]", gap) else ""


def _is_unit(words: Words, index: int) -> bool:
    word = words[index]
    return words[index - 1].value is not None and word.value is None and word.is_joined and not word.is_function_word


def _is_bullet(words: Words, index: int) -> bool:
    """The 2 of "2. Lyon"."""
    is_mark = len(words[index].written) == 1 and (index == 0 or "\n" in words[index].gap)
    return is_mark and index + 1 < len(words) and words[index + 1].gap.startswith((". ", ") "))


def _is_like(word: Word, other: Word) -> bool:
    if word.is_function_word or word.text in NEGATIONS or word.text in ("including", "especially"):
        return False
    if other.value is not None:
        return word.value is not None and word.is_year == other.is_year
    if word.value is not None:
        return word.is_roman
    return word.is_capital == other.is_capital or word.opens_sentence or other.opens_sentence
