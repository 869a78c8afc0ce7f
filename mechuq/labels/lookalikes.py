"""Does a mention only look like the reference, and mean something else?"""

from decimal import Decimal
from itertools import pairwise

from mechuq.labels.number_words import ORDINALS
from mechuq.labels.question import Question
from mechuq.labels.references import Known
from mechuq.labels.vocabulary import DISTINCTIONS, FUNCTION_WORDS
from mechuq.labels.words import Span, Word, Words


def is_lookalike(answer: Words, span: Span, question: Question, known: Known) -> bool:
    """As in West Virginia for Virginia, "it is" for It, Santa Fe for Fe, and "one of them" for 1."""
    mention = answer[span.start : span.end]
    before = answer[span.start - 1] if span.start and mention[0].is_joined else None
    after = answer[span.end] if span.end < len(answer) and answer[span.end].is_joined else None
    names = [word for word in (before, after) if word and _is_another_name(word, question, known)]

    if names and names[0] is before and names[0].text in DISTINCTIONS and mention[0].is_capital:
        return not question.asks_where
    if names and names[-1] is after and names[-1].is_roman:  # the II of Queen Elizabeth II, if an alias says I
        return any(isinstance(meaning, Decimal) for meaning in known)
    if len(mention) == 1 and mention[0].value is not None:
        return _is_another_number(mention[0], before, after, question)
    if all(word.text in FUNCTION_WORDS or word.text == "us" for word in mention) and len(mention) < len(answer):
        return bool(names) or not _stands_out(mention[-1], after)
    return bool(names) and len(mention) == 1 and len(mention[0].text) <= 2 and not mention[0].unspaced


def _is_another_name(word: Word, question: Question, known: Known) -> bool:
    is_name = word.is_capital and not word.is_function_word and not word.text.endswith("ly")
    return is_name and word.meaning not in known and not question.has(word)


def _stands_out(word: Word, after: Word | None) -> bool:
    """Whether a small word is written as a name."""
    if word.opens_sentence or word.written == "I":
        return after is None or (len(word.written) > 1 and word.written.isupper())
    return word.is_capital


def _is_another_number(number: Word, before: Word | None, after: Word | None, question: Question) -> bool:
    if number.text == "one":
        is_pronoun = (after and after.text == "of") or (
            before and before.text in ("no", "the", "this", "that", "which")
        )
        return bool(is_pronoun)
    is_letter = number.is_roman and len(number.text) == 1
    return bool(question.counted) and (is_letter or number.text in ORDINALS)


def counts_otherwise(answer: Words, question: Question, known: Known) -> bool:
    """Whether "How many legs?" gets "6 legs and 8 eyes", where the reference is 8."""
    counts = [
        number
        for number, noun in pairwise(answer)
        if number.value is not None and noun.stem == question.counted and noun.gap == " " and not question.has(number)
    ]
    return len(counts) == 1 and counts[0].value not in known and not any(word.text == "total" for word in answer)
