"""The shipped detector's features of each token: the NLI model's reading, and how the source has or lacks its word."""

import re
from collections import defaultdict
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mechuq.data.segmenting import inside, sentence_spans, token_offsets, words_of
from mechuq.detector.premises import WHOLE, compounds
from mechuq.detector.support import Answer
from mechuq.labels.numbers import numbers_in
from mechuq.methods.source import WORDS, Source, word_features
from mechuq.methods.token_probe import Block

_LEAST_LOG_PROB, _LONGEST_ENDING, _LEAST_FIELDS = -8, 3, 0.3
_NEW = np.array([WORDS.index(name) for name in ("new", "new_content", "new_name", "new_number")])
_FIELD = re.compile(r"(?:[^:.\n]*, )?([^:.\n,]{1,80}): (.{1,60})")
_REPLY = re.compile(r"\b(?:yes|no)(?=[.,!]|$)", re.I)
_SAYS = {"no": "no", "none": "no", "unknown": "unknown", "yes": "yes"}
_ADMITS = re.compile(r"\b(?:information|unknown|unclear|\w*specif\w+|mention\w*|listed|indicat\w+|stated)\b", re.I)


class _Known(NamedTuple):
    """A source's numbers, its words by their stems, and what the fields that have a stem in their name say."""

    values: set[Decimal]
    spellings: dict[str, set[str]]
    fields: dict[str, set[str]]
    is_data: bool


def blocks(source: Source, answer: Answer, read: dict[str, Block]) -> dict[str, Block]:
    """Those before "attention" are narrow."""
    facts = Source(source.text)
    words, named = _words(facts, answer), _named_fields(facts, answer)
    negated, is_new = (words[:, [WORDS.index(name)]] for name in ("negated", "new_content"))
    admits, share = np.zeros_like(negated), np.zeros_like(negated)
    is_data, is_whole = (np.full_like(negated, value) for value in (_known(facts).is_data, len(source.text) <= WHOLE))
    for sentence in sentence_spans(answer.tokens):
        share[sentence] = 1 / (sentence.stop - sentence.start)
        admits[sentence] = bool(_ADMITS.search("".join(answer.tokens[sentence])))
    # Where a field says no, unknown or yes, these are the tokens that say otherwise.
    otherwise = np.hstack([1 - negated, 1 - admits, negated])
    claim, own = (read[name].astype(np.float32) for name in ("claim", "relations"))
    verdicts = [part for each in (claim, own) for part in (np.exp(each), each.clip(_LEAST_LOG_PROB))]
    # A verdict says more of each token of a short claim, and when the model saw all of the source.
    chances = np.exp(np.hstack([claim, own]))
    verdicts += [share * chances[:, :3], is_new * chances[:, 4:], is_data * chances, is_whole * chances]
    return {
        "source": is_data,
        "words": words,
        "verdicts": np.hstack(verdicts),
        "fields": np.hstack([named * otherwise, read["pointing"][:, :3] * otherwise, read["pointing"][:, 3:], admits]),
        "attention": read["attention"],
        "state": read["state"],
    }


def features(named: dict[str, Block]) -> Block:
    """The first column is for where sentences open."""
    return np.hstack([np.zeros((len(named["words"]), 1)), *named.values()], dtype=np.float16)


def _words(source: Source, answer: Answer) -> Block:
    """Stems alone would take "twenty" for a new word beside "20", and "Australia" for a known one beside "Austria"."""
    text, known = "".join(answer.tokens), _known(source)
    offsets = token_offsets(answer.tokens, text)
    found = word_features(source, text, offsets)
    for stem, start, end, _ in words_of(text):
        root, alike = text[start:end][:-_LONGEST_ENDING].casefold(), known.spellings.get(stem)
        if text[start].isupper() and stem.isalpha() and alike and not any(one.startswith(root) for one in alike):
            found[np.ix_(inside(offsets, start, end), _NEW)] = [1, 1, 1, 0]
    held = [(number.start, number.end) for number in numbers_in(text) if number.value in known.values]
    for start, end in [*held, *((word.start, word.end) for word in compounds(text) if word.stem in known.spellings)]:
        found[np.ix_(inside(offsets, start, end), _NEW)] = 0
    for reply in _REPLY.finditer(text):  # whether the source has this word says nothing
        found[inside(offsets, *reply.span())] = 0
    return found


def _named_fields(source: Source, answer: Answer) -> Block:
    """Whether a token names a field that says no, unknown or yes, and none that says something else."""
    text, fields = "".join(answer.tokens), _known(source).fields
    found, offsets = np.zeros((len(answer.tokens), 3), np.float32), token_offsets(answer.tokens, text)
    for stem, start, end, is_content in [*words_of(text), *compounds(text)]:
        if is_content and stem in fields:
            found[inside(offsets, start, end)] = [fields[stem] == {says} for says in ("no", "unknown", "yes")]
    return found


@lru_cache(maxsize=4)
def _known(source: Source) -> _Known:
    spellings, fields = defaultdict(set), defaultdict(set)
    for word in words_of(source.text):
        spellings[word.stem].add(source.text[word.start : word.end].casefold())
    lines = [_FIELD.fullmatch(line) for line in source.text.splitlines() if line.strip()]
    for field in filter(None, lines):
        for word in [*words_of(field[1]), *compounds(field[1])]:
            fields[word.stem].add(_SAYS.get(field[2].casefold(), "yes"))
    is_data = sum(map(bool, lines)) > _LEAST_FIELDS * len(lines)
    return _Known({number.value for number in numbers_in(source.text)}, dict(spellings), dict(fields), is_data)
