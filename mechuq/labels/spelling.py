"""One spelling for what is written in several ways: case, accents, ligatures, plurals."""

import unicodedata
from functools import lru_cache

import regex

# Other scripts' marks are letters in their own right, as in Hindi, Thai and Japanese.
_ACCENT = regex.compile(r"(?<=[\p{Latin}\p{Greek}\p{Cyrillic}\p{Arabic}\p{Hebrew}])\p{Mn}+")
_LETTERS = str.maketrans({"ł": "l", "ø": "o", "đ": "d", "ð": "d", "ı": "i", "æ": "ae", "œ": "oe", "þ": "th"})
_MARKS = str.maketrans({"’": "'", "‘": "'", "−": "-", "‐": "-", "⁄": "/", "\u00ad": "", "\u200b": "", "\u066b": "."})
_ENDINGS = [
    (regex.compile(ending), replacement)
    for ending, replacement in [
        (r"(?<=..)ies$", "y"),
        (r"(?<=..[^su])s$", ""),
        (r"(?<=[aeiouy].+)(?<=....)(?:ing|ed)$", ""),
        (r"(?<=.....)is[mt]$", ""),
        (r"(?<=...)our$", "or"),
        (r"(?<=..[tb])re$", "er"),
        (r"(?<=...)iz(?=e?$|ation$)", "is"),
        (r"(?<=....|ch|sh|x)e$", ""),
        (r"(?<=...)(?:ом|ой|ем|ей|[аеиоуыьюя])$", ""),  # Russian cases
        (r"^[وبف]?ال(?=...)", ""),  # the Arabic article
    ]
]


def plain(text: str) -> str:
    """The text in ordinary characters. Powers and fractions are kept apart, so that 10² is not 102."""
    text = regex.sub(r"(?<=\d)[⁻⁰¹²³⁴-⁹]+", r"^\g<0>", text)
    text = regex.sub(r"(?<=\d)[¼-¾⅐-⅞]", r" \g<0>", text)
    return unicodedata.normalize("NFKC", text).translate(_MARKS)


def fold(word: str) -> str:
    """The word without case or accents."""
    if word.isascii():
        return word.lower()
    bare = _ACCENT.sub("", unicodedata.normalize("NFD", word.casefold()))
    return unicodedata.normalize("NFC", bare).translate(_LETTERS)


@lru_cache(maxsize=2**16)
def stem(word: str) -> str:
    """A folded word without its inflection. It is cautious: Austria and Australia, or Niger and Nigeria, stay apart."""
    for ending, replacement in _ENDINGS:
        word = ending.sub(replacement, word)
    return word
