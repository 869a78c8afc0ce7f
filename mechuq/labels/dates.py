"""Dates in their usual spellings, and whether one states another."""

from collections.abc import Iterator
from typing import NamedTuple

from mechuq.labels.words import Question, Span, Word, Words

_NAMES = "january february march april may june july august september october november december"
MONTHS = {name[:length]: number for number, name in enumerate(_NAMES.split(), 1) for length in (3, 9)} | {"sept": 9}


class Date(NamedTuple):
    """A month with a day, a year or both, and the words that it takes up."""

    year: int | None
    month: int
    day: int | None
    start: int
    end: int

    def agrees_with(self, other: "Date") -> bool:
        """Whether they share a day or a year, and differ in no part that both give."""
        given = [(a, b) for a, b in zip(self[:3], other[:3], strict=True) if a is not None and b is not None]
        return len(given) > 1 and all(a == b for a, b in given)


def dates_in(words: Words) -> list[Date]:
    """04/07/1776 gives two dates, since either number may be the month."""
    dates: list[Date] = []
    for index, word in enumerate(words):
        if word.text in MONTHS:
            dates += _around_a_name(words, index)
        elif word.text in ("月", "월") and index:
            dates += _in_characters(words, index)
        elif word.value is not None:
            dates += _in_digits(words, index)
    return dates


def _whole(words: Words, index: int, lowest: int, highest: int) -> int | None:
    value = words[index].value if 0 <= index < len(words) else None
    return int(value) if value is not None and lowest <= value <= highest and value % 1 == 0 else None


def _is(words: Words, index: int, *texts: str) -> bool:
    return 0 <= index < len(words) and words[index].text in texts


def _follows(word: Word) -> bool:
    return word.gap.strip() in ("", ",", ".", "-", "/")


def _around_a_name(words: Words, index: int) -> Iterator[Date]:
    """4 July 1776, the fourth of July, July the 4th, July of 1776."""
    start, end = index, index + 1
    before = index - 2 if _is(words, index - 1, "of") else index - 1
    after = end + 1 if _is(words, end, "the") else end
    if (day := _whole(words, after, 1, 31)) and _follows(words[after]):
        end = after + 1
    elif (day := _whole(words, before, 1, 31)) and _follows(words[index]):
        start = before
    after = end + 1 if _is(words, end, "of", "in") else end
    if year := _whole(words, after, 32, 2999):
        end = after + 1
    if day or year:
        yield Date(year, MONTHS[words[index].text], day, start, end)


def _in_characters(words: Words, index: int) -> Iterator[Date]:
    """1776年7月4日."""
    year = _whole(words, index - 3, 32, 2999) if _is(words, index - 2, "年", "년") else None
    day = _whole(words, index + 1, 1, 31) if _is(words, index + 2, "日", "号", "일") else None
    if (month := _whole(words, index - 1, 1, 12)) and (day or year):
        yield Date(year, month, day, index - (3 if year else 1), index + (3 if day else 1))


def _in_digits(words: Words, index: int) -> Iterator[Date]:
    """1776-07-04, 4.7.1776, 07/04/1776."""
    parts = words[index : index + 3]
    if len(parts) < 3 or parts[1].gap not in ("-", "/", ".") or parts[1].gap != parts[2].gap:
        return
    if not all(part.written.isdecimal() for part in parts):
        return
    first, second, third = (int(part.written) for part in parts)
    readings = [(first, second, third)] if parts[0].is_year else [(third, second, first), (third, first, second)]
    for year, month, day in readings:
        if year >= 1000 and 1 <= month <= 12 and 1 <= day <= 31:
            yield Date(year, month, day, index, index + 3)


def date_mentions(answer: Words, given: list[Date], expected: list[Date], question: Question) -> Iterator[Span]:
    """A date that agrees with the reference. Its year alone will do, unless the question asks for more."""
    for date in given:
        is_too_vague = date.day is None and expected[0].day and question.says("(?:what|which|exact) (?:date|day)")
        if not is_too_vague and any(map(date.agrees_with, expected)):
            yield Span(date.start, date.end)
    year = expected[0].year
    if question.says("(?:what|which|exact) (?:date|day|month)") or any(date.year == year for date in given):
        return
    for index, word in enumerate(answer):
        if year and word.value == year and not question.has(word):
            yield Span(index, index + 1)
