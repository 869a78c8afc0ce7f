"""Comparisons of an answer with one reference that need no model: shared words, and the final number."""

import string
import unicodedata
from collections import Counter
from collections.abc import Set
from decimal import Decimal
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

import regex

from mechuq.labels.numbers import ORDINALS, Number, numbers_in
from mechuq.labels.words import plain

# Scripts written without spaces are split into characters; all others into runs of letters and digits.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_SPACED = rf"[[\p{{L}}\p{{Nd}}]--{_UNSPACED}]"
_TOKEN = regex.compile(rf"{_UNSPACED}\p{{M}}*|{_SPACED}[{_SPACED}\p{{M}}]*", regex.VERSION1)

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = regex.compile(r"\b(?:a|an|the)\b")

_REFUSAL = regex.compile(
    r"""
    ^\W*(?:unknown|n/a|no\ answer|not\ (?:sure|known))\W*$
    | \bunanswerable\b
    | \bi(?:'m|\ am)?\ (?:do\ not\ know|don't\ know|not\ sure|have\ no\ idea)\b
    | \b(?:cannot|can't|can\ not|unable\ to|impossible\ to|not\ possible\ to)\ (?:be\ )?(?:answer|determin)
    | \b(?:no|not\ enough|insufficient|n[o']t\ have\ (?:enough|that|any))\ information\b
    | ^\W*(?:(?:it|this|that|the\ (?:answer|information))(?:\ is|'s)\ )?
      not\ (?:mentioned|stated|specified|provided|given)\b
    | \bnot\ (?:\w+\ )?in\ the\ (?:given\ |provided\ )?(?:context|passage|text)\b
    | \b(?:context|passage|text)\ (?:does\ not|doesn't)\ (?:say|mention|state|specify|provide|contain)\b
    """,
    regex.VERBOSE,
)

_LATEX = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\{,\}|,\\!|(?<=\d)\\,(?=\d)", ","),
        (r"(?<=\d)(?=\\[dt]?frac)", " "),
        (r"\\[dt]?frac *(?:\{ *(-?\d+) *\}|(\d)) *(?:\{ *(\d+) *\}|(\d))", r"\1\2/\3\4"),
        (r"\^\{?\\circ\}?|(?<=[a-z}])\^\{?\d\}?", " "),  # degrees, and the square of a unit
        (r"\^\{(-?\d+)\}", r"^\1"),
        (r"\\(?:times|cdot)", "×"),
        (r"\\(?:text|textbf|mathrm|mathbf) *\{([^{}]{0,200})\}", r"\1"),
        (r"\\(?=[$%])|\*\*|<<[^<>]{0,200}>>", ""),  # the last are GSM8K's calculator notes
        (r"(?<=\d) / (?=\d)", "/"),
        (r"(?<=\b(?:[ckm]?m|ft|in))[23]\b", ""),
        (r"(?<=[\w)] )minus ", "- "),
    ]
]
# In order of precedence. "#### 1. Add them" is a heading, not an answer.
_MARKS = [
    regex.compile(pattern, regex.IGNORECASE | regex.REVERSE)
    for pattern in [
        r"####\s{0,9}(?=[-\p{Sc}.]{0,3}\d)(?!\d+[.):] +\w)",
        r"\\(?:boxed|fbox) *\{",
        r"\banswer(?: to [^.\n]{1,80}?)?(?: is\b| would be\b| will be\b| ?[:=])(?! ?(?:not|n't)\b)[:\s]{0,9}",
    ]
]
_STATEMENT_END = regex.compile(r"[\n}]|[.!?;](?:\s|$)|,? (?:because|since|which)\b")
_REACH = 200  # characters after a mark


def rouge_l(prediction: str, reference: str) -> float:
    """The ROUGE-L F-measure, in any script. On English it equals rouge-score's default, which does not stem.

    Accents are kept, and Chinese, Japanese, Thai, Lao, Khmer and Burmese are split into characters.
    """
    if set(_tokens(prediction)).isdisjoint(_tokens(reference)):  # most aliases, at a fraction of the cost
        return 0.0
    return float(_rouge_scorer().score(reference, prediction)["rougeL"].fmeasure)


def exact_match(prediction: str, reference: str) -> bool:
    """Whether the two are equal without case, ASCII punctuation and articles, as in SQuAD."""
    words = _squad_words(reference)
    return bool(words) and words == _squad_words(prediction)


def f1(prediction: str, reference: str) -> float:
    """SQuAD's F1 of the words that the two share."""
    predicted, expected = _squad_words(prediction), _squad_words(reference)
    if set(predicted).isdisjoint(expected):
        return 0.0
    return 2 * (Counter(predicted) & Counter(expected)).total() / (len(predicted) + len(expected))


def numeric(prediction: str, reference: str) -> bool:
    """Whether the two arrive at the same final number. A reference with no number must match exactly.

    That is the one after `####`, or else in LaTeX's box, or else after "the answer is", or else the last. Signs,
    separators, currency, units, fractions, `1e-3` and number words are read, and `50%` is both 50 and 0.5. "15 or 16"
    is wrong.
    """
    expected = final_values(reference)
    return not expected.isdisjoint(final_values(prediction)) if expected else exact_match(prediction, reference)


def is_refusal(text: str) -> bool:
    """Whether an answer declines, in one of the usual English phrases. An empty answer does not."""
    return _REFUSAL.search(" ".join(text.lower().replace("’", "'").split())) is not None


def _lowered(text: str) -> str:
    return unicodedata.normalize("NFC", text.lower())


@lru_cache(maxsize=4096)
def _tokens(text: str) -> tuple[str, ...]:
    return tuple(_TOKEN.findall(_lowered(text)))


@cache
def _rouge_scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer  # imports NLTK, which takes a second or more

    return RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=_tokens))


@lru_cache(maxsize=4096)
def _squad_words(text: str) -> tuple[str, ...]:
    """SQuAD's normalisation, but a text that it would erase ("A+", "The The") is kept, and matches only itself."""
    lowered = _lowered(text)
    return tuple(_ARTICLE.sub(" ", lowered.translate(_NO_PUNCTUATION)).split()) or _whole(lowered)


def _whole(text: str) -> tuple[str, ...]:
    return (" ".join(text.split()).rstrip(".") or text.strip(),) if text.strip() else ()


def is_solution(reference: str) -> bool:
    """Whether a reference ends as GSM8K's solutions do."""
    return regex.search(r"####\s{0,9}[-\p{Sc}]{0,2}\d[\d,./]{0,99}$", reference.rstrip()[-_REACH:]) is not None


def shows_working(text: str) -> bool:
    """Whether a text calculates or marks a final answer, so that its other numbers are only steps."""
    return regex.search(r"\d ?[-+*/×÷x] ?\$?[\d.,]{1,20} ?=", text) is not None or bool(_marked(_without_latex(text)))


@lru_cache(maxsize=4096)
def final_values(text: str) -> Set[Decimal]:
    """The final number: after ####, in \\boxed, after "the answer is", or else the last one.

    50% gives both 50 and 0.5. A text with no number gives nothing, and so does one that ends on "5 or 6".
    """
    text = _without_latex(text)
    if statement := _marked(text):
        text = statement
        numbers = list(numbers_in(text))
        final = numbers[0]
    elif numbers := list(numbers_in(text)):
        final = _last(numbers, text)
    else:
        return set()
    if any(_are_alternatives(final, other, text) for other in numbers):
        return set()
    is_percentage = text[final.end : final.end + 9].lstrip().startswith(("%", "percent", "per cent"))
    return {final.value, final.value / 100} if is_percentage else {final.value}


def _without_latex(text: str) -> str:
    text = plain(text)
    for pattern, replacement in _LATEX:
        text = pattern.sub(replacement, text)
    return text


def _marked(text: str) -> str:
    """What the last mark of the strongest kind announces, if that holds a number. Of a sum, only its result."""
    for mark in _MARKS:
        if found := mark.search(text):
            following = regex.sub(r"^(?:\\\[|\$\$)\s+", "", text[found.end() : found.end() + _REACH])
            statement = _STATEMENT_END.split(following, maxsplit=1)[0]
            statement = regex.sub(r"(?<=\d.*)\(.*\)[^=]*$", "", statement).rpartition("=")[2]
            if any(numbers_in(statement)):
                return statement
    return ""


def _last(numbers: list[Number], text: str) -> Number:
    """Digits count before words in the closing sentence, as in "18 eggs for each one"."""
    in_digits = [number for number in numbers if regex.search(r"\d", number.text)]
    in_words = [number for number in numbers if number.text.lower() not in {"one", "half", *ORDINALS}]
    if in_digits and not _STATEMENT_END.search(text, in_digits[-1].end, max(in_digits[-1].end, in_words[-1].start)):
        return in_digits[-1]
    return (in_words or numbers)[-1]


def _are_alternatives(one: Number, other: Number, text: str) -> bool:
    start, end = min(one.end, other.end), max(one.start, other.start)
    if one.value == other.value or end - start > 20:
        return False
    return regex.fullmatch(r",? or (?:maybe |perhaps )?\p{Sc}?", text[start:end]) is not None
