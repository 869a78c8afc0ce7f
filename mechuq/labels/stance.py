"""Does an answer assert what it mentions? It may deny it, or offer it as one guess of several."""

from collections.abc import Iterator, Set
from decimal import Decimal
from itertools import takewhile
from typing import NamedTuple

import regex

from mechuq.labels.words import (
    APPROXIMATIONS,
    ARTICLES,
    AUXILIARIES,
    NEGATIONS,
    UNITS,
    Question,
    Span,
    Word,
    Words,
    word_set,
)

REACH = 12  # words to each side of a mention
MOST_ITEMS = 8  # of a series, to each side
ALTERNATIVES = word_set("or oder ou или 或 أو")
GUESSES = word_set("maybe perhaps possibly might could alternatively")
CONTRASTS = word_set("unlike except besides instead than")
FAULTS = word_set("wrong incorrect false untrue mistaken")
# A negation reaches through these, as in "I do not think it is Paris", but not past a turn in the sentence.
_BELIEFS = word_set(
    "think believe know say true right correct answer actually really 是 called named located considered written made"
)
_TURNS = word_set("but and until before since after")
_UNSPACED_DENIAL = regex.compile(r"(?:では|じゃ)(?:ない|あり|なく)|[이가]?아[니닙닌]|不是")
_FILLERS = ARTICLES | GUESSES | APPROXIMATIONS | word_set("in at with it be also even 者 是")
_OFFERING = GUESSES | word_set("here possible possibilities options candidates answer answers several think guess")
_PLURAL = r"(?!was|has|does)\w+[^\Wsui]s"
_SEVERAL = "|".join(
    [
        r"(?:what|which|who|where) (?:\w+ ){0,2}(?:are|were)|list|some|names|examples?",
        rf"(?:^|name |what |which |kinds? of )(?:two|three|four|five|[2-9]|{_PLURAL})",
    ]
)
# The last words of the places that most often end an address.
_COUNTRIES = word_set(
    """usa us states uk kingdom britain ireland france germany italy spain portugal netherlands belgium switzerland
    austria greece poland sweden norway denmark finland russia turkey egypt israel india china japan korea australia
    zealand canada mexico brazil argentina peru chile"""
)
_REGIONS = _COUNTRIES | word_set(
    """africa america asia europe england scotland wales california texas florida massachusetts illinois pennsylvania
    ontario"""
)
_DIVISIONS = word_set("county province region district prefecture state")


class Series(NamedTuple):
    """The other items, the links between them ("or", "and" or ","), and the span of them all."""

    others: list[Span]
    links: set[str]
    span: Span


def is_denied(words: Words, span: Span, question: Question) -> bool:
    """As in "not Paris", "rather than Paris", "Paris is not the capital" and "Paris is wrong"."""
    return _is_denied_before(words, span.start, question) or _is_denied_after(words, span.end, question)


def _is_denied_before(words: Words, start: int, question: Question) -> bool:
    for index in reversed(range(max(start - REACH, 0), start)):
        word, following = words[index], words[index + 1]
        if following.opens_sentence or regex.search(r"[,;:(—–]| - ", following.gap) or word.text in _TURNS:
            return False
        if word.text in CONTRASTS:
            return not question.is_negative and (word.text != "than" or words[index - 1].text in ("rather", "other"))
        if word.text in NEGATIONS:
            is_number_sign = word.text == "no" and following.value is not None
            repeats_question = question.is_negative and any(map(question.has, words[index + 1 : start]))
            return not is_number_sign and not repeats_question
        if not (word.is_function_word or word.text in _BELIEFS or question.has(word)):
            return False
    return False


def _is_denied_after(words: Words, end: int, question: Question) -> bool:
    following = words[end : end + REACH]
    if following and "?" in following[0].gap:
        return following[0].text == "no"
    clause = list(takewhile(lambda word: word.is_joined and word.text not in _TURNS, following))
    if clause and clause[0].unspaced:
        return not question.is_negative and bool(_UNSPACED_DENIAL.match("".join(word.text for word in clause)))
    said = [word for word in clause if not word.is_function_word and word.text not in ("definitely", "certainly")]
    if not said or clause[0].text not in AUXILIARIES | {"cannot"}:
        return False
    if said[0].text in FAULTS:
        return not question.has(said[0])
    is_about_the_question = all(question.has(word) or word.text in _BELIEFS for word in said[1:3])
    return said[0].text in NEGATIONS and is_about_the_question and not question.is_negative


def is_hedged(words: Words, span: Span, question: Question, known: Set[str | Decimal]) -> bool:
    """As in "Paris or Lyon" and "Paris, Lyon, Nice". `known` holds the meanings of the references' words."""
    if _is_one_guess_of_several(words, span):
        return True
    series, mention = series_around(words, span), words[span.start : span.end + 1]  # with its unit
    rivals = [item for item in series.others if _is_rival(words[slice(*item)], mention, question, known)]
    if not rivals:
        return False
    around = _rest_of_sentence(words, series.span)
    content = [word for word in around if not (word.is_function_word or word.text in _OFFERING)]
    is_name_or_number = mention[0].is_capital or mention[0].value is not None
    is_prose = not all(map(question.has, content))
    if "or" in series.links:
        # "It is called the crossbar or cross stroke" gives a synonym, and "the femur or the tibia" does not.
        is_synonym = (
            content and len(rivals) == 1 and all(word.text not in ARTICLES for word in words[slice(*series.span)])
        )
        is_guess = is_name_or_number or not (is_prose or is_synonym)
        return _is_doubted(words, series) or (is_guess and not _is_gloss(words, span, series))
    if is_prose or question.says(_SEVERAL) or _is_address(words, span, series, question):
        return False
    if len(rivals) == 1:
        is_pair = mention[0].value is not None or ("and" in series.links and question.says("(?:what|which) (?:is|was)"))
        return is_pair and not around
    # "Written by Ann, Bo and Cy" credits them all, and "it is yellow, soft and sweet" goes on to describe.
    return not (around and "and" in series.links and (question.says("who|where") or not is_name_or_number))


def _is_one_guess_of_several(words: Words, span: Span) -> bool:
    """As in "maybe Paris, maybe Lyon"."""
    nearby = range(max(span.start - REACH, 0), min(span.end + REACH, len(words)))
    guesses = [index for index in nearby if words[index].text in GUESSES]
    return any(span.start - 4 <= index < span.start for index in guesses) and len(guesses) > 1


def _is_rival(item: Words, mention: Words, question: Question, known: Set[str | Decimal]) -> bool:
    """Another right answer is no rival, and nor is the same amount in another unit."""
    units = [{word.stem for word in amount if word.stem in UNITS} for amount in (item, mention)]
    if item[0].value is not None and all(units) and units[0] != units[1]:
        return False
    return not all(word.meaning in known or question.has(word) for word in item)


def _rest_of_sentence(words: Words, span: Span) -> list[Word]:
    before = range(span.start - 1, max(span.start - REACH, 0) - 1, -1)
    after = takewhile(lambda word: not word.opens_sentence, words[span.end : span.end + REACH])
    return [*(words[index] for index in takewhile(lambda index: not words[index + 1].opens_sentence, before)), *after]


def _is_doubted(words: Words, series: Series) -> bool:
    """Whether "maybe", "either" or the like stands in a series or just before it."""
    start, end = series.span
    return any(word.text in GUESSES or word.text == "either" for word in words[max(start - 3, 0) : end])


def _is_gloss(words: Words, span: Span, series: Series) -> bool:
    """Another word for the same thing, set off by punctuation: "the femur, or thighbone", "Mumbai (or Bombay)"."""
    first, second, *more = sorted([span, *series.others])
    if more or words[span.start].value is not None:
        return False
    marks = {word.gap.strip(' *"”') for word in words[first.end : second.start] if word.text in ALTERNATIVES}
    # Two names are one thing only if the second is enclosed, since "Paris, or Lyon." may be two guesses.
    is_enclosed = second.end < len(words) and words[second.end].gap.strip(' *"”') in (",", "—", "–")
    are_names = words[first.start].is_capital and words[second.start].is_capital
    return "(" in marks or (not marks.isdisjoint(",—–") and (is_enclosed or not are_names))


def _is_address(words: Words, span: Span, series: Series, question: Question) -> bool:
    """Places that each lie in the next: "in the Chiltern Hills, Sussex, England", "Austin, Texas, USA"."""
    start, end = series.span
    is_one_line = not any("\n" in word.gap for word in words[start + 1 : end])
    if not (is_one_line and words[start].is_capital and series.links == {","}):
        return False
    narrowest, *wider = (words[item.end - 1].text for item in sorted([span, *series.others]))
    if narrowest in _COUNTRIES and not _COUNTRIES.isdisjoint(wider):
        return False
    before = [word.text for word in words[max(start - 2, 0) : start] if word.text not in ARTICLES][-1:]
    is_place = question.says("where|continent|located") or not {"in", "on", "at", "near", "from"}.isdisjoint(before)
    is_divided = narrowest not in _DIVISIONS and not _DIVISIONS.isdisjoint(wider)
    widens = narrowest not in _REGIONS and (wider[-1] in _REGIONS or is_divided)
    return (is_place and len(series.others) <= 2) or (widens and len(series.others) <= 4)


def series_around(words: Words, span: Span) -> Series:
    """The items that commas, "and", "or", slashes or lines put in a row with a mention."""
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
