"""A question's references, read as words."""

from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal

import regex

from mechuq.labels.vocabulary import APPROXIMATIONS, ARTICLES
from mechuq.labels.words import Words, words_of

Known = Counter[str | Decimal]  # for each word, how many references hold it
_OPENINGS = ARTICLES | APPROXIMATIONS | {"in", "on", "at", "by", "from", "during"}


def forms_of(reference: str) -> Iterator[Words]:
    """The reference without what an answer need not repeat: "in the", or the note in "Mercury (planet)"."""
    texts = [regex.sub(r"(?<=\S) \([^()]*\)", "", reference)]
    texts += regex.findall(r"(?<=\S \()\p{Lu}{2,6}(?=\))", reference)  # an acronym
    if reference.islower() and " or " in reference:
        texts += reference.split(" or ")
    if "·" in reference or "・" in reference:  # the surname of a foreign name in Chinese or Japanese
        texts.append(regex.split("[·・]", reference)[-1])
    for words in map(words_of, texts):
        start = next((index for index, word in enumerate(words) if word.text not in _OPENINGS), 0)
        if words:
            yield words if all(word.is_function_word for word in words[start:]) else words[start:]


def known_in(forms: Sequence[Words]) -> Known:
    return Counter(meaning for form in forms for meaning in {word.meaning for word in form})
