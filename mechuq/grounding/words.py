"""Features of a response's words that need no model: whether the source has them, and whether it denies them."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from mechuq.data.segmenting import sentence_offsets, words_of
from mechuq.grounding.source import Source
from mechuq.text.offsets import Offsets, owners

WORDS = (
    "content", "number", "new", "new_content", "new_name", "new_number", "new_pair", "new_triple", "off_sentence",
    "negated", "denied", "denied_but_said", "affirmed_but_negated",
)  # fmt: skip

_CLOCK = re.compile(r"\b([01]?\d|2[0-4]):[0-5]?\d\b")
_NEGATION = re.compile(r"\b(?:no|not|never|without|nor|neither|lack\w*|cannot|unavailable|unknown)\b|n['’]t\b", re.I)
_TURN = re.compile(r"[.;!?\n]|\b(?:but|however|although|while|though)\b", re.I)
_FIELD = re.compile(r"([^:\n]+): (?:(no|none|unknown)|yes)$", re.M)


class Vocabulary(NamedTuple):
    """The stems of a source. `denied` and `affirmed` are those of fields that say no or yes, such as "WiFi: no"."""

    runs: set[tuple[str, ...]]
    by_sentence: list[set[str]]
    denied: set[str]
    affirmed: set[str]
    denials: Bool[np.ndarray, " character"]


@lru_cache(maxsize=4)
def vocabulary_of(source: Source) -> Vocabulary:
    stems = [word.stem for word in words_of(f"{source.text}\n{source.question}")]
    hours = {(str(int(hour) % 12 or 12),) for hour in _CLOCK.findall(source.text)}
    runs = {run for size in (1, 2, 3) for run in _runs(stems, size)}
    denied, affirmed, denials = set[str](), set[str](), np.zeros(len(source.text) + 1, dtype=bool)
    for field in _FIELD.finditer(source.text):
        (denied if field[2] else affirmed).update(word.stem for word in words_of(field[1].rpartition(",")[2]))
        denials[field.start() : field.end()] = bool(field[2])
    by_sentence = [{word.stem for word in words_of(source.text[start:end])} for start, end in source.sentences]
    return Vocabulary(runs | hours, by_sentence, denied - affirmed, affirmed - denied, denials)


def most_overlapping(source: Source, sentence: str) -> int | None:
    """The sentence of the source that has the most of this one's content words."""
    stems = {word.stem for word in words_of(sentence) if word.is_content}
    shared = [len(stems & other) for other in vocabulary_of(source).by_sentence]
    return int(np.argmax(shared)) if shared else None


def word_features(source: Source, response: str, offsets: Offsets) -> Float[np.ndarray, "token feature"]:
    """The columns of `WORDS`, for the word that each token is part of. Punctuation gets zeros."""
    by_character = np.zeros((len(response) + 1, len(WORDS)), dtype=np.float32)
    words, sentences, known = words_of(response), sentence_offsets(response), vocabulary_of(source)
    stems, negated = [word.stem for word in words], _negated(response)
    nearest = [most_overlapping(source, response[start:end]) for start, end in sentences]
    in_sentence = owners(np.array([(word.start, word.end) for word in words]).reshape(-1, 2), sentences)
    for index, (stem, start, end, is_content) in enumerate(words):
        new, new_pair, new_triple = (
            tuple(stems[max(0, index - before) : index + 1]) not in known.runs for before in range(3)
        )
        opens = index == 0 or in_sentence[index] != in_sentence[index - 1]
        is_number, is_name = stem[0].isdigit() and not opens, response[start].isupper() and not opens
        near = nearest[in_sentence[index]]
        is_off = is_content and not new and near is not None and stem not in known.by_sentence[near]
        is_denied, is_affirmed = (is_content and stem in stems for stems in (known.denied, known.affirmed))
        by_character[start:end] = [
            is_content, is_number, new, new and is_content, new and is_name, new and is_number, new_pair, new_triple,
            is_off, negated[start], is_denied, is_denied and not negated[start], is_affirmed and negated[start],
        ]  # fmt: skip
    return by_character[offsets[:, 1] - 1]


def _runs(stems: list[str], size: int) -> Iterator[tuple[str, ...]]:
    return zip(*(stems[skipped:] for skipped in range(size)), strict=False)


def _negated(text: str) -> Bool[np.ndarray, " character"]:
    """Where a clause has a negation, before or after."""
    negated, start = np.zeros(len(text), dtype=bool), 0
    for end in [*(turn.end() for turn in _TURN.finditer(text)), len(text)]:
        negated[start:end], start = bool(_NEGATION.search(text, start, end)), end
    return negated
