"""The default rule: does an answer state a reference?

1. Read the texts as words and numbers (`words`).
2. Find where the answer mentions a reference, whole (`mentions`) or in part (`parts`).
3. Drop the mentions that mean something else (`lookalikes`), repeat the question (`echoes`), are denied (`denial`) or
   are one candidate of several (`hedging`). The answer is right if one is left.

Yes and no (`yes_no`) and the results of calculations (`final_answer`) are read in their own ways.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice

import regex

from mechuq.labels.dates import Date, dates_in
from mechuq.labels.denial import is_denied
from mechuq.labels.echoes import is_echo, other_options, picks
from mechuq.labels.final_answer import final_values, is_solution, shows_working
from mechuq.labels.hedging import is_hedged
from mechuq.labels.lexical import numeric
from mechuq.labels.lookalikes import counts_otherwise, is_lookalike
from mechuq.labels.mentions import acronym_mentions, adjective_mentions, date_mentions, exact_mentions
from mechuq.labels.parts import partial_mentions
from mechuq.labels.question import Question
from mechuq.labels.references import forms_of, known_in
from mechuq.labels.words import Span, Words, words_of
from mechuq.labels.yes_no import VERDICTS, verdict_of

MOST_MENTIONS = 100  # of one reference; an answer that loops adds nothing after these
MANY_ALIASES = 8  # a list this long names the short forms itself, and its stray words must not count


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
        self.answer, self.words, self.question = answer, words_of(answer), question
        self.known = known_in(references)
        self.takes_parts = len(references) < MANY_ALIASES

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
            return verdict_of(self.answer, question) == VERDICTS[first.text]
        if len(reference) == 1 and first.value is not None:
            if self.is_calculation:
                return numeric(self.answer, str(first.value))
            if counts_otherwise(self.words, question, self.known):
                return False
        if question.holds(reference) and (others := other_options(reference, question)):
            return picks(self.words, reference, others, question)
        return any(map(self._is_asserted, islice(self._mentions(reference), MOST_MENTIONS)))

    def _mentions(self, reference: Words) -> Iterator[Span]:
        dates = dates_in(reference)
        if dates and len(reference) <= dates[0].end - dates[0].start + 1:
            yield from date_mentions(self.words, self.dates, dates, self.question)
            return
        yield from exact_mentions(self.words, reference)
        yield from adjective_mentions(self.words, reference, self.question)
        if not self.question.says("stands? for|abbreviation|acronym|initials|full (?:name|form)"):
            acronyms = acronym_mentions(self.words, reference)
            yield from (span for span in acronyms if not self.question.holds(self.words[span.start : span.end]))
        if len(reference) > 1 and self.takes_parts and not any(word.unspaced for word in reference):
            yield from partial_mentions(self.words, reference, self.question)

    def _is_asserted(self, span: Span) -> bool:
        return not (
            is_lookalike(self.words, span, self.question, self.known)
            or is_echo(self.words, span, self.question)
            or is_denied(self.words, span, self.question)
            or is_hedged(self.words, span, self.question, self.known)
        )
