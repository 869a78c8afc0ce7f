"""Is a mention only one candidate of several?"""

from itertools import takewhile

from mechuq.labels.denial import REACH
from mechuq.labels.question import Question
from mechuq.labels.references import Known
from mechuq.labels.series import MOST_ITEMS, Series, series_around
from mechuq.labels.vocabulary import GUESSES, UNITS
from mechuq.labels.words import Span, Word, Words

_OFFERING = GUESSES | {"here", "possible", "possibilities", "options", "candidates", "answer", "answers", "several"}
_FEW = 2  # a sentence with no more words of its own is nothing but its list


def is_hedged(words: Words, span: Span, question: Question, known: Known) -> bool:
    """As in "Paris or Lyon", "Paris, Lyon, Nice", "maybe Paris, maybe Lyon" and "5 to 10"."""
    if _is_one_guess_of_several(words, span) or _is_end_of_range(words, span) or _is_heap(words, span):
        return True
    series, mention = series_around(words, span), words[span.start : span.end + 1]  # with its unit
    rivals = [item for item in series.others if _is_rival(words[slice(*item)], mention, question, known)]
    if not rivals or question.says("means?|meaning|definition"):
        return False
    around = _rest_of_sentence(words, series.span)
    own_words = sum(not (word.is_function_word or word.text in _OFFERING or question.has(word)) for word in around)
    first = words[span.start]
    is_name_or_number = first.is_capital or first.value is not None
    if "or" in series.links:
        return is_name_or_number or own_words == 0  # in prose, "a backbone or spinal column" gives a synonym
    if question.asks_for_several or _is_address(words, series, question):
        return False
    if around and "and" in series.links:
        # "Written by Ann, Bo and Cy" credits them all, and "it is yellow, soft and sweet" goes on to describe.
        is_description = span.start == series.span.start and not is_name_or_number
        if is_description or question.says("who|where"):
            return False
    if len(rivals) == 1:
        is_pair = first.value is not None or ("and" in series.links and question.says("(?:what|which) (?:is|was)"))
        return is_pair and not around
    return own_words <= (_FEW if is_name_or_number else 1) or len(rivals) >= MOST_ITEMS


def _is_rival(item: Words, mention: Words, question: Question, known: Known) -> bool:
    """Another right answer is no rival, and nor is the same amount in another unit."""
    units = [{word.stem for word in amount if word.stem in UNITS} for amount in (item, mention)]
    if item[0].value is not None and all(units) and units[0] != units[1]:
        return False
    return not all(word.meaning in known or question.has(word) for word in item)


def _rest_of_sentence(words: Words, span: Span) -> list[Word]:
    before = range(span.start - 1, max(span.start - REACH, 0) - 1, -1)
    after = takewhile(lambda word: not word.opens_sentence, words[span.end : span.end + REACH])
    return [*(words[index] for index in takewhile(lambda index: not words[index + 1].opens_sentence, before)), *after]


def _is_address(words: Words, series: Series, question: Question) -> bool:
    """As in "Austin, Texas, USA"."""
    start = series.span.start
    is_place = question.asks_where or words[start - 1].text in ("in", "on", "at")
    is_one_line = not any("\n" in word.gap for word in words[start + 1 : series.span.end])
    return is_place and is_one_line and words[start].is_capital and series.links == {","} and len(series.others) <= 2


def _is_heap(words: Words, span: Span) -> bool:
    """Names with nothing between them, more than one name could hold: "Paris London Rome Berlin Madrid"."""
    is_many = len(words) >= 5 * (span.end - span.start)
    return is_many and all(
        word.written.istitle() and not word.is_function_word and word.is_joined for word in words[1:]
    )


def _is_one_guess_of_several(words: Words, span: Span) -> bool:
    nearby = range(max(span.start - REACH, 0), min(span.end + REACH, len(words)))
    guesses = [index for index in nearby if words[index].text in GUESSES]
    return any(span.start - 4 <= index < span.start for index in guesses) and len(guesses) > 1


def _is_end_of_range(words: Words, span: Span) -> bool:
    """Years are left out, since "1939 to 1945" does say when the war ended."""
    numbers = [index for index in range(*span) if words[index].value is not None]
    if len(numbers) != 1 or words[numbers[0]].is_year or numbers[0] != span.start:
        return False
    at = span.start
    return any(_is_range(words, at - step, at) or _is_range(words, at, at + step) for step in (1, 2))


def _is_range(words: Words, first: int, last: int) -> bool:
    if first < 0 or last >= len(words):
        return False
    low, high = words[first].value, words[last].value
    if low is None or high is None or low >= high or not words[last].written[0].isdigit():
        return False
    if last == first + 1:
        return words[last].gap in ("-", "–")
    link = words[first + 1].text
    return link == "to" or (link == "and" and words[first - 1].text == "between")
