"""Does an answer deny what it mentions?"""

from itertools import takewhile

import regex

from mechuq.labels.question import Question
from mechuq.labels.vocabulary import AUXILIARIES, CONTRASTS, FAULTS, NEGATIONS
from mechuq.labels.words import Span, Words

REACH = 12  # words to each side of a mention
# A negation reaches through these, as in "I do not think it is Paris", but not past a turn in the sentence.
_BELIEFS = {"think", "believe", "know", "say", "true", "right", "correct", "answer", "actually", "really", "是"}
_BELIEFS |= {"called", "named", "located", "considered", "written", "made"}
_TURNS = {"but", "and", "until", "before", "since", "after"}
_UNSPACED_DENIAL = regex.compile(r"(?:では|じゃ)(?:ない|あり|なく)|[이가]?아[니닙닌]|不是")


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
