"""Comparisons of an answer with one reference that need no model."""

import string
import unicodedata
from collections import Counter
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

import regex

from mechuq.labels.final_answer import final_values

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


def rouge_l(prediction: str, reference: str) -> float:
    """The ROUGE-L F-measure, in any script. On English it equals rouge-score's default, which does not stem."""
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
    """Whether the two arrive at the same final number. A reference with no number must match exactly."""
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
