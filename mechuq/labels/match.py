"""The default label rule: does an answer state a reference?

1. Read the texts as words and numbers (`words`, `numbers`).
2. Find where the answer mentions a reference, whole or in part (`mentions`).
3. Drop the mentions that mean something else, repeat the question, are denied or are one guess of several (`stance`).
   The answer is right if one is left.

Yes and no, a choice between the question's own options, and the result of a calculation are read in their own ways.

- A year alone will do for a date, unless the question asks "what date". A list is accepted where it asks for several
  things. Eight or more references are aliases, one of which must be stated in full. Of a whole prompt, only the last
  question counts.
- It wrongly rejects another name for the same thing, a wider place, converted numbers, "7 or 8", most adjectives for
  nouns, and second names that look like guesses ("Mumbai, or Bombay.").
- It wrongly accepts another person's surname, candidates that look like an address or a gloss ("Paris, Lyon"), a range
  that ends on the reference, a number that counts something else, and an answer of 14 words or more that holds half the
  words of a lower-case reference.
- Number words are read in English, Chinese and Japanese, and "not" and "or" in a few more languages. Months, yes and
  no, and the kinds of question are read only in English.
"""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from itertools import islice

import regex

from mechuq.labels.lexical import final_values, is_refusal, is_solution, numeric, shows_working
from mechuq.labels.mentions import (
    DISTINCTIONS,
    Date,
    adjective_mentions,
    date_mentions,
    dates_in,
    exact_mentions,
    forms_of,
    partial_mentions,
)
from mechuq.labels.stance import ALTERNATIVES, GUESSES, is_denied, is_hedged, series_around
from mechuq.labels.words import ARTICLES, AUXILIARIES, FUNCTION_WORDS, NEGATIONS, Question, Span, Words, words_of

MOST_MENTIONS = 100  # of one reference; an answer that loops adds nothing after these
MANY_ALIASES = 8  # a list this long names the short forms itself, and its stray words must not count
VERDICTS = {"yes": True, "true": True, "no": False, "false": False}
_SAID = VERDICTS | dict.fromkeys(["yeah", "yep", "correct", "indeed"], True) | {"nope": False, "incorrect": False}
_RESTATED = 0.75  # the share of the question's words that a sentence must repeat to answer it
_CONCLUSIONS = {"so", "therefore", "thus", "answer"}


def match(answer: str, references: Sequence[str], question: str = "") -> bool:
    """Whether the answer asserts one of the references."""
    if any(numeric(answer, reference) for reference in references if is_solution(reference)):
        return True
    symbols = [reference for reference in references if regex.fullmatch(r"\p{S}[\p{S}\p{M}\p{Cf}]*", reference)]
    if answer.rstrip(".") in references or any(symbol in answer.rstrip(".").split() for symbol in symbols):
        return True
    forms = [form for reference in references if not is_solution(reference) for form in forms_of(reference)]
    return any(map(_Reading(answer, Question(question), forms).states, forms))


class _Reading:
    """An answer, read once for all its references."""

    def __init__(self, answer: str, question: Question, references: list[Words]) -> None:
        self.answer, self.question = answer, question
        self.known = {word.meaning for reference in references for word in reference}
        self.takes_parts = len(references) < MANY_ALIASES

    @cached_property
    def words(self) -> Words:
        return words_of(self.answer)

    @cached_property
    def dates(self) -> list[Date]:
        return dates_in(self.words)

    @cached_property
    def is_calculation(self) -> bool:
        """Whether only the last step counts. A check, as in "9, since 9 * 9 = 81", ends on the question's number."""
        given = {word.value for word in self.question.words}
        return shows_working(self.answer) and given.isdisjoint(final_values(self.answer))

    def states(self, reference: Words) -> bool:
        first, question = reference[0], self.question
        if len(reference) == 1 and first.text in VERDICTS and not question.says("^(?:what|which|who)"):
            return _yes_or_no(self.answer, self.words, question) == VERDICTS[first.text]
        if len(reference) == 1 and first.value is not None and self.is_calculation:
            return numeric(self.answer, str(first.value))
        if question.holds(reference) and (others := _other_options(reference, question)):
            return _picks(self.words, reference, others, question)
        return any(map(self._is_asserted, islice(self._mentions(reference), MOST_MENTIONS)))

    def _mentions(self, reference: Words) -> Iterator[Span]:
        dates = dates_in(reference)
        if dates and len(reference) <= dates[0].end - dates[0].start + 1:
            yield from date_mentions(self.words, self.dates, dates, self.question)
            return
        yield from exact_mentions(self.words, reference)
        yield from adjective_mentions(self.words, reference, self.question)
        if len(reference) > 1 and self.takes_parts and not any(word.unspaced for word in reference):
            yield from partial_mentions(self.words, reference, self.question)

    def _is_asserted(self, span: Span) -> bool:
        return not (
            self._means_something_else(span)
            or self._repeats_question(span)
            or is_denied(self.words, span, self.question)
            or is_hedged(self.words, span, self.question, self.known)
        )

    def _means_something_else(self, span: Span) -> bool:
        """As in West Virginia for Virginia, "it is" for the novel It, and "one of them" for 1."""
        words, mention = self.words, self.words[span.start : span.end]
        before = words[span.start - 1] if span.start and mention[0].is_joined else None
        after = words[span.end] if span.end < len(words) and words[span.end].is_joined else None
        if before and before.text in DISTINCTIONS and before.is_capital and mention[0].is_capital:
            is_expected = before.meaning in self.known or self.question.has(before)
            return not (is_expected or self.question.says("where|continent|located"))
        if all(word.text in FUNCTION_WORDS or word.text == "us" for word in mention) and len(mention) < len(words):
            last = mention[-1]
            if last.opens_sentence or last.written == "I":  # its capital does not make it a name
                return after is not None and not (len(last.written) > 1 and last.written.isupper())
            return not last.is_capital
        return len(mention) == 1 and mention[0].text == "one" and after is not None and after.text == "of"

    def _repeats_question(self, span: Span) -> bool:
        """Whether a first mention has a neighbour that it has in the question. One that is said again is the answer."""
        (start, end), words, question = span, self.words, self.question
        if not question.holds(words[start:end]) or any(word.meaning == words[start].meaning for word in words[:start]):
            return False
        pairs = [words[at - 1 : at + 1] for at in (start, end) if at < len(words) and not words[at].opens_sentence]
        return any(question.has_pair(*pair) and pair[0].text not in ARTICLES for pair in pairs)


def _other_options(reference: Words, question: Question) -> list[Words]:
    """The Mars of "Which is larger, Jupiter or Mars?", if the reference is Jupiter."""
    for span in exact_mentions(question.words, reference):
        series = series_around(question.words, span)
        if "or" in series.links or ("and" in series.links and question.says("^(?:between|out of|of)|which|who")):
            return [_option(question.words, item, span) for item in series.others]
    return []


def _option(words: Words, item: Span, reference: Span) -> Words:
    """Without capitals to show where an option ends, it is the word nearest the reference."""
    option = words[item.start : item.end]
    if option[0].is_capital or option[0].unspaced:
        return option
    return option[:1] if item.start > reference.start else option[-1:]


def _picks(answer: Words, reference: Words, others: list[Words], question: Question) -> bool:
    """Whether the reference is the first option that the answer, or its conclusion, asserts by itself."""
    own = {word.meaning for word in reference}
    rivals = {word.meaning for option in others for word in option}
    own, rivals = own - rivals or own, rivals - own
    conclusion = max((index for index, word in enumerate(answer[:-1]) if word.text in _CONCLUSIONS), default=0)
    for index in [*range(conclusion, len(answer)), *range(conclusion)]:
        word = answer[index]
        if word.is_function_word or word.meaning not in own | rivals:
            continue
        is_paired = _is_paired(answer, index, rivals if word.meaning in own else own)
        if not (is_paired or is_denied(answer, Span(index, index + 1), question) or answer[index - 1].text == "than"):
            return word.meaning in own
    return False


def _is_paired(answer: Words, index: int, opposed: set[str | Decimal]) -> bool:
    """As the first Jupiter is in "Of Jupiter and Mars, Jupiter is larger", but not the second."""
    series = series_around(answer, Span(index, index + 1))
    before = {word.meaning for word in answer[series.span.start : index]}
    after = {word.meaning for word in answer[index + 1 : series.span.end]}
    is_again = answer[index].meaning in before and "," in series.links
    return bool(series.links - {","}) and not opposed.isdisjoint(before | after) and not is_again


def _yes_or_no(answer: str, words: Words, question: Question) -> bool | None:
    """None if the answer says neither or both."""
    said = [index for index, word in enumerate(words) if word.text in _SAID and _is_verdict(words, index)]
    if said:
        first = said[0]
        nearby = {_SAID[words[index].text] for index in said if index <= first + 3}
        is_negated = first > 0 and words[first].is_joined and words[first - 1].text == "not"
        return None if len(nearby) > 1 else _SAID[words[first].text] != is_negated
    if not words or is_refusal(answer) or "?" in answer:
        return None
    return _by_restating(words, question)


def _is_verdict(words: Words, index: int) -> bool:
    """The "no" of "no idea" and the "true" of "a true story" are none."""
    following = words[index + 1] if index + 1 < len(words) else None
    return words[index].text == "yes" or not following or not following.is_joined or following.is_function_word


def _by_restating(words: Words, question: Question) -> bool | None:
    """As in "It is not" and "Whales are mammals"."""
    end = next((index for index, word in enumerate(words) if index and word.opens_sentence), len(words))
    sentence = words[:end]
    if any(word.text in GUESSES | ALTERNATIVES and not question.has(word) for word in sentence):
        return None
    asked = {word.meaning for word in question.words if not word.is_function_word}
    repeated = asked & {word.meaning for word in sentence}
    is_short = len(sentence) <= 4 and sentence[-1].text in AUXILIARIES | {"not"}
    if any(word.text in NEGATIONS for word in sentence):
        return False if is_short or repeated else None
    adds_nothing = all(word.is_function_word or question.has(word) for word in sentence)
    is_restated = repeated == asked or (adds_nothing and len(repeated) >= _RESTATED * len(asked))
    return True if is_short or (asked and is_restated and sentence[0].text not in AUXILIARIES) else None
