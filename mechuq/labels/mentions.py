"""Where does an answer mention a whole reference: word for word, by its initials, or as a date?"""

from collections.abc import Iterator
from itertools import pairwise

from mechuq.labels.dates import Date
from mechuq.labels.question import Question
from mechuq.labels.words import Span, Words

_LONG = 5  # letters, from which a word is seldom part of another by chance
_CLINGING_BEFORE = {"", "the", "of", "is", "was", "and", "by"}
_CLINGING_AFTER = {"", "the", "of", "in", "was", "and", "for", "by"}


def exact_mentions(answer: Words, reference: Words) -> Iterator[Span]:
    """The reference's words in order, however they are inflected or spaced: "thigh bone" is "thighbone"."""
    meanings = [word.meaning for word in reference]
    letters = "".join(word.text for word in reference)
    for start, word in enumerate(answer):
        end = start + len(meanings)
        if word.meaning == meanings[0] and [each.meaning for each in answer[start:end]] == meanings:
            yield Span(start, end)
        elif (letters.startswith(word.text) or reference[0].text in word.text) and reference[0].value is None:
            yield from _respaced(answer, start, letters)


def _respaced(answer: Words, start: int, letters: str) -> Iterator[Span]:
    """Text copied from a page loses spaces, so a small word may cling to either end: "in themedulla oblongataof"."""
    joined = ""
    for end, word in enumerate(answer[start : start + len(letters)], start + 1):
        if end > start + 1 and (word.opens_sentence or "," in word.gap):
            return
        joined += word.text
        before, found, after = joined.partition(letters)
        if found:
            is_long = len(letters) >= _LONG and before in _CLINGING_BEFORE and after in _CLINGING_AFTER
            if is_long or (joined == letters and not any(each.is_function_word for each in answer[start:end])):
                yield Span(start, end)
            return


def adjective_mentions(answer: Words, reference: Words, question: Question) -> Iterator[Span]:
    """A name's adjective before the kind of thing that is asked for: "the African continent" for Africa."""
    if len(reference) == 1 and reference[0].is_capital and len(root := reference[0].text.rstrip("aes")) >= 3:
        adjectives = {root + ending for ending in ("an", "ean", "ian")}
        for start, (word, noun) in enumerate(pairwise(answer)):
            if word.text in adjectives and noun.is_joined and not noun.is_function_word and question.has(noun):
                yield Span(start, start + 1)


def acronym_mentions(answer: Words, reference: Words) -> Iterator[Span]:
    """USA for United States of America, and the other way round."""
    if len(reference) == 1 and len(reference[0].text) >= 3 and reference[0].written.isupper():
        for start, word in enumerate(answer):
            if word.is_capital and word.text[0] == reference[0].text[0]:
                ends = range(start + 3, min(start + 8, len(answer)) + 1)
                yield from (Span(start, end) for end in ends if _initials(answer[start:end]) == reference[0].text)
    elif len(initials := _initials(reference)) >= 2:
        for start, word in enumerate(answer):
            if word.text == initials and word.written.isupper():
                yield Span(start, start + 1)


def _initials(words: Words) -> str:
    content = [word for word in words if not word.is_function_word]
    is_name = all(word.is_capital and word.value is None for word in content)
    return "".join(word.text[0] for word in content) if is_name and all(word.is_joined for word in words[1:]) else ""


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
