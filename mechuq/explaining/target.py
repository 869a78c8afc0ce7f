"""Which token of an answer to explain, and which token of a rival answer to set against it."""

import re
from collections.abc import Sequence
from itertools import groupby
from numbers import Integral
from os.path import commonprefix

import numpy as np

from mechuq.data.segmenting import WORD, Word, token_offsets, words_of
from mechuq.engine.case import Case
from mechuq.errors import MechuqError

_ARTICLES = ("the", "a", "an")


def choose_token(case: Case, tokens: list[str], token: int | str | None, rival: str | None) -> tuple[int, int | None]:
    """The place of the token to explain among the answer's `tokens`, and the id of the rival's token there."""
    if not isinstance(token, Integral | str | None) or not isinstance(rival, str | None):
        raise MechuqError(
            f"`token` is one index or text, and `rival` one text, unlike {token!r:.40} and {rival!r:.40}."
        )
    text = "".join(tokens)
    if token is None:
        at = deciding_token(tokens, case.clean.log_probs.tolist(), case.example.question)
        if rival is None:
            return at, None
        name = _new_name(text, case.example.question)
        start = name[0].start if name else _word_start(text, len("".join(tokens[: at + 1])) - 1)
        whole = _as_whole_answer(text, rival) if _begins_alike(text, rival, start) else (start, rival.strip())
        if (fork := _fork(case, tokens, *whole)) is None:
            raise MechuqError(f"The rival {rival!r:.60} does not differ from the answer at any token that both have.")
        return fork

    named = named_tokens(tokens, token)
    if rival is None:
        return named.start, None
    start = len(text) - len("".join(tokens[named.start :]).lstrip())
    allowed = range(_with_its_space(tokens, named.start), named.stop) if isinstance(token, str) else named
    for reading in (_as_whole_answer(text, rival), (_word_start(text, start), rival.strip()), (start, rival.strip())):
        if (fork := _fork(case, tokens, *reading)) and fork[0] in allowed:
            return fork
    own = "".join(tokens[named.start : named.stop])
    raise MechuqError(f"The rival {rival!r:.60} does not differ from the answer first at {own!r:.60}, which was named.")


def deciding_token(tokens: Sequence[str], log_probs: Sequence[float], question: str) -> int:
    """The least likely token of the first name or number that the question lacks, or else of any such word.

    The other tokens of a name mostly spell it out, and the words around it mostly repeat the question.
    """
    text = "".join(tokens)
    repeated = [word for name in _new_names(text, "") for word in name]  # as when the question offers the options
    chosen = _new_name(text, question) or _new_words(text, question) or repeated or words_of(text)
    starts, ends = token_offsets(tokens, text).T
    inside = sum(((starts < word.end) & (ends > word.start) for word in chosen), np.zeros(len(tokens))) > 0
    return int(np.where(inside | ~inside.any(), log_probs, np.inf).argmin())


def named_tokens(tokens: Sequence[str], token: int | str) -> range:
    """One token by its place, which may count from the end, or those that spell some words of the answer."""
    if not isinstance(token, str):
        if not -len(tokens) <= token < len(tokens):
            raise MechuqError(f"The answer has {len(tokens)} tokens, so no token {token}.")
        return range(len(tokens))[token:][:1]
    text, words = "".join(tokens), re.escape(token.strip())
    if not words or not (found := re.search(rf"(?<!\w){words}(?!\w)", text) or re.search(words, text)):
        raise MechuqError(f"{token!r:.60} is not in the answer {text!r:.80}.")
    first = _token_at(tokens, found.start())
    while first and not tokens[first - 1]:  # the earlier bytes of its first character
        first -= 1
    return range(first, _token_at(tokens, found.end() - 1) + 1)


def _new_words(text: str, question: str) -> list[Word]:
    asked = {word.stem for word in words_of(question)}
    return [word for word in words_of(text) if word.stem not in asked and (word.is_content or word.stem[0].isdigit())]


def _new_name(text: str, question: str) -> list[Word]:
    return next(iter(_new_names(text, question)), [])


def _new_names(text: str, question: str) -> list[list[Word]]:
    words, new = words_of(text), set(_new_words(text, question))
    runs = groupby(words, lambda word: word in new and not text[word.start].islower())
    names = [list(run) for is_name, run in runs if is_name]
    # A capital that only opens the answer is a name if nothing else is.
    inner = [name for name in names if name != words[:1] or text[name[0].start].isdigit()]
    return inner or names


def _begins_alike(text: str, rival: str, start: int) -> bool:
    """An article alone does not count, as in "The Hague", unless it is all that comes before character `start`."""
    own, other = WORD.findall(text), WORD.findall(rival)
    if not other or own[:1] != other[:1]:
        return False
    return own[0].lower() not in _ARTICLES or len({*own} & {*other} - {"."}) > 1 or text[:start].strip() in ("", own[0])


def _as_whole_answer(text: str, rival: str) -> tuple[int, str]:
    """The character at which the first word that differs starts, and the rival from there on."""
    rival = text.removesuffix(text.lstrip()) + rival.strip()
    start = _word_start(text, len(commonprefix([text, rival])))  # noqa: RUF071 (these are texts, not paths)
    return start, rival[start:]


def _fork(case: Case, tokens: Sequence[str], start: int, words: str) -> tuple[int, int] | None:
    """With `words` in place of the answer from character `start` on: the first token that differs, and its new id."""
    first, text = _with_its_space(tokens, _token_at(tokens, start)), case.model.text
    rest = "".join(tokens)[len("".join(tokens[:first])) : start] + words
    # After a character that joins no token, since alone a text may gain a leading space.
    pairs = zip(case.answer.ids[first:].tolist(), text.encode_after("\0", text.escape(rest))[1], strict=False)
    return next(((at, other) for at, (own, other) in enumerate(pairs, first) if own != other), None) if words else None


def _word_start(text: str, character: int) -> int:
    starts = [word.start() for word in WORD.finditer(text)] or [0]
    return max((start for start in starts if start <= character), default=starts[0])


def _token_at(tokens: Sequence[str], character: int) -> int:
    return int(np.cumsum([len(token) for token in tokens]).searchsorted(character, "right"))


def _with_its_space(tokens: Sequence[str], at: int) -> int:
    """A lone space belongs to the next word, and an empty piece to the next character."""
    while at and tokens[at - 1] in ("", " "):
        at -= 1
    return at
