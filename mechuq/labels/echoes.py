"""A reference that the question itself holds: is its mention the answer, or only a repetition?"""

from decimal import Decimal

from mechuq.labels.denial import REACH, is_denied
from mechuq.labels.mentions import exact_mentions
from mechuq.labels.question import Question
from mechuq.labels.series import series_around
from mechuq.labels.vocabulary import ARTICLES
from mechuq.labels.words import Span, Words

_CONCLUSIONS = {"so", "therefore", "thus", "answer"}


def other_options(reference: Words, question: Question) -> list[Words]:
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


def picks(answer: Words, reference: Words, others: list[Words], question: Question) -> bool:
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


def is_echo(answer: Words, span: Span, question: Question) -> bool:
    """Whether a mention has the neighbours that it has in the question, or is the subject of some other answer."""
    start, end = span
    if not question.holds(answer[start:end]):
        return False
    before = start - 1 - (start > 1 and answer[start - 1].text in ARTICLES)
    is_repeated = any(word.meaning == answer[start].meaning for word in answer[max(start - REACH, 0) : start])
    if is_repeated and start and answer[before].text in ("is", "was", "by", "in", "on"):
        return False  # it is said again, now as the answer
    if before >= 0 and answer[before].text not in ARTICLES and _is_copied(answer[before : start + 1], question):
        return True
    if end < len(answer) and _is_copied(answer[end - 1 : end + 1], question):
        return True
    rest = [word for word in answer[end : end + REACH] if not question.has(word) and not word.opens_sentence]
    is_subject = start <= 1 and end < len(answer) and answer[end].is_joined
    return is_subject and any(word.is_capital or word.value is not None for word in rest)


def _is_copied(words: Words, question: Question) -> bool:
    return all(map(question.has_pair, words, words[1:])) and not words[-1].opens_sentence
