"""What the rules need to know of a question."""

from functools import cached_property
from itertools import pairwise

import regex

from mechuq.labels.vocabulary import NEGATIONS
from mechuq.labels.words import Word, Words, words_of

_PLURAL = r"(?!was|has|does)\w+[^\Wsui]s"
_SEVERAL = "|".join(
    [
        r"(?:what|which|who|where) (?:\w+ ){0,2}(?:are|were)|list|some|names|examples?",
        rf"(?:^|name |what |which |kinds? of )(?:two|three|four|five|[2-9]|{_PLURAL})",
    ]
)
_ASKING_LINE = regex.compile(r"[?？]|^(?:Q|Question):", regex.MULTILINE | regex.REVERSE)
_LONGEST = 400  # characters; a longer line holds a passage too


def _last_question(prompt: str) -> str:
    """A prompt may open with shots or a passage, and to repeat those is not to repeat the question."""
    asking = _ASKING_LINE.search(prompt)
    end = asking.end() if asking else len(prompt.rstrip())
    start = prompt.rfind("\n", 0, end) + 1
    if end - start > _LONGEST:
        start = max(prompt.rfind(". ", start, end) + 1, end - _LONGEST)
    return prompt[start : end + _LONGEST]


class Question:
    """A question's words. Its kind is told by English words alone."""

    def __init__(self, text: str) -> None:
        self.words = words_of(_last_question(text))
        self.text = " ".join(word.text for word in self.words)
        self._meanings = {word.meaning for word in self.words}
        self._pairs = {(first.meaning, second.meaning) for first, second in pairwise(self.words)}

    def has(self, word: Word) -> bool:
        return word.meaning in self._meanings

    def holds(self, words: Words) -> bool:
        return all(word.is_function_word or self.has(word) for word in words)

    def has_pair(self, first: Word, second: Word) -> bool:
        return (first.meaning, second.meaning) in self._pairs

    def says(self, pattern: str) -> bool:
        return regex.search(rf"\b(?:{pattern})\b", self.text) is not None

    @cached_property
    def is_negative(self) -> bool:
        return any(word.text in NEGATIONS for word in self.words)

    @cached_property
    def asks_for_several(self) -> bool:
        return self.says(_SEVERAL)

    @cached_property
    def asks_where(self) -> bool:
        return self.says("where|continent|located")

    @cached_property
    def counted(self) -> str | None:
        """The stem of what "how many" asks about."""
        return next((word.stem for before, word in pairwise(self.words) if before.text == "many"), None)
