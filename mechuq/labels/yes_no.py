"""Does an answer say yes or no?"""

from mechuq.labels.lexical import is_refusal
from mechuq.labels.question import Question
from mechuq.labels.vocabulary import ALTERNATIVES, AUXILIARIES, GUESSES, NEGATIONS
from mechuq.labels.words import Words, words_of

VERDICTS = {"yes": True, "true": True, "no": False, "false": False}
_SAID = VERDICTS | dict.fromkeys(["yeah", "yep", "correct", "indeed"], True) | {"nope": False, "incorrect": False}
_RESTATED = 0.75  # the share of the question's words that a sentence must repeat to answer it


def verdict_of(answer: str, question: Question) -> bool | None:
    """None if the answer says neither or both."""
    words = words_of(answer)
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
