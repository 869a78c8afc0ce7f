"""Reading a text, in any script, as words and numbers whose spelling does not matter."""

import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import regex

from mechuq.labels.numbers import FLAGS, NUMBER, roman_value, value_of


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


ARTICLES = word_set("a an the")
AUXILIARIES = word_set(
    "am is are was were be been being do does did has have had can could will would shall should may might must"
)
APPROXIMATIONS = word_set("about around approximately roughly nearly almost circa typically usually generally")
FUNCTION_WORDS = ARTICLES | AUXILIARIES | APPROXIMATIONS
FUNCTION_WORDS |= word_set(
    """what which who whom whose when where why how of in on at to for from by with as into onto over under near
    between during through within until since after before and or but if so than then that this these those there it
    its he him his she her they them their we our you your i my me also very some any each such both either
    de la le el di da du del der van von"""
)
NEGATIONS = word_set("not no never neither nor cannot nicht kein keine pas non nao niet nie не нет 不 ليس ليست")
UNITS = word_set(
    """percent degree celsius fahrenheit kelvin dollar euro pound yen cent meter kilometer centimeter millimeter mile
    yard foot inch gram kilogram mg ton ounce liter ml gallon mph kph minute hour day week month year decade century
    bc ad a.m. p.m."""
)
# fmt: off
ABBREVIATIONS = {
    "%": "percent", "°": "degree", "$": "dollar", "€": "euro", "£": "pound", "&": "and", "n't": "not",
    "km": "kilometer", "cm": "centimeter", "mm": "millimeter", "kg": "kilogram", "lb": "pound", "lbs": "pound",
    "ft": "foot", "feet": "foot", "mi": "mile", "oz": "ounce", "yr": "year", "yrs": "year", "hr": "hour", "hrs": "hour",
    "mins": "minute", "st": "saint", "mt": "mount", "dr": "doctor", "jr": "junior", "sr": "senior", "ave": "avenue",
    "ltd": "limited", "corp": "corporation", "bce": "bc", "grey": "gray", "aluminium": "aluminum",
    "men": "man", "women": "woman", "children": "child", "teeth": "tooth", "mice": "mouse", "geese": "goose",
}
AFTER_A_NUMBER = {
    "m": "meter", "g": "gram", "l": "liter", "h": "hour", "c": "celsius", "f": "fahrenheit", "k": "kelvin",
    "am": "a.m.", "pm": "p.m.",
}
# fmt: on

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
# Scripts that join words, or words and their particles, are read a character at a time.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Hangul}]"
_LETTER = rf"[[\p{{L}}\p{{M}}]--{_UNSPACED}]"
_WORD = regex.compile(
    rf"""
    (?P<skipped>'(?:s|re|ve|ll|d|m)\b | \[\^?\d\d?\^?\](?<=[\w.,\]][ ]?\[[^\[]+) | https?://\S+)   # also citations
    | (?P<code>\d\d?:\d\d(?::\d\d)? | \d{{3}}0'?s\b | \d{{100,}}      # 3:30, 1960s
        | \b(?!(?:in|on|at|of|to|by|is)\d)[A-Za-z]{{1,2}}\d[A-Za-z\d]*+  # H2O, B12
        | \b(?:\p{{L}}\.){{1,9}}\p{{L}}\b                               # U.S.A
        | \b[A-Za-z]{{1,2}}(?:\+\+?|\#|(?<=\b[A-Z]+)-)(?![\w+-]))          # C++, A-
    | (?P<number>{NUMBER})
    | (?P<character>{_UNSPACED}\p{{M}}*)
    | n't\b | [%°$€£&] | (?i:per[ ]cent\b)
    | {_LETTER}(?:(?!n't\b|(?<=\p{{Ll}}{{2}})\p{{Lu}}){_LETTER})*+       # a lost space is put back: byThomas
    """,
    FLAGS,
)
_SENTENCE_END = regex.compile(r"[!?\n。]|\.\S*\s")
_ASKING_LINE = regex.compile(r"[?？]|^(?:Q|Question):", regex.MULTILINE | regex.REVERSE)
_LONGEST = 400  # characters; a longer line holds a passage too


@dataclass(frozen=True, slots=True)
class Word:
    """A word, a number, or a character of an unspaced script.

    Attributes:
        written: As it stands in the text.
        text: Without case and accents, and in full if it was abbreviated.
        stem: Without its inflection as well.
        value: The number that it stands for, if any.
        gap: The spaces and punctuation before it.
        opens_sentence: Whether it is a sentence's first word, whose capital means nothing.
        unspaced: Whether it is a single character of a script without spaces.
    """

    written: str
    text: str
    stem: str
    value: Decimal | None
    gap: str
    opens_sentence: bool
    unspaced: bool

    @property
    def meaning(self) -> str | Decimal:
        """Equal for two spellings of one word or number."""
        return self.stem if self.value is None else self.value

    @property
    def is_capital(self) -> bool:
        return self.written[0].isupper()

    @property
    def is_function_word(self) -> bool:
        """The A of "vitamin A", the month of May and the WHO are none."""
        stands_out = self.written.isupper() or self.written == "May"
        return self.text in FUNCTION_WORDS and self.value is None and (not stands_out or self._is_ordinary_capital)

    @property
    def _is_ordinary_capital(self) -> bool:
        return self.written == "I" or (self.written == "A" and self.opens_sentence)

    @property
    def is_joined(self) -> bool:
        """Whether no punctuation parts it from the word before, save a hyphen or the full stop of an initial."""
        return not self.opens_sentence and self.gap.strip(" *_") in ("", "-", ".", "'")

    @property
    def is_roman(self) -> bool:
        return self.value is not None and roman_value(self.text) is not None

    @property
    def is_year(self) -> bool:
        return self.value is not None and len(self.written) == 4 and 1000 <= self.value < 2200


Words = tuple[Word, ...]


class Span(NamedTuple):
    """Consecutive words of a text."""

    start: int
    end: int


class Question:
    """The words of a prompt's last question."""

    def __init__(self, text: str) -> None:
        self.words = words_of(_last_question(text))
        self.text = " ".join(word.text for word in self.words)
        self.is_negative = any(word.text in NEGATIONS for word in self.words)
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


def words_of(text: str) -> Words:
    text = regex.sub(r"(?<=\b\d\d?):00\b(?!:)", "", plain(text))  # 7:00 is 7
    words: list[Word] = []
    end = 0
    for found in _WORD.finditer(text):
        if not found["skipped"]:
            words.append(_word(found, text[end : found.start()], words[-1] if words else None))
        end = found.end()
    return tuple(words)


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


def _word(found: regex.Match, gap: str, previous: Word | None) -> Word:
    written = found[0]
    text = fold(written).replace(" ", "")
    value = value_of(found) if found["number"] else None
    if found["code"]:
        text = text.replace(".", "").replace("'", "")
    text = ABBREVIATIONS.get(text, text)
    if previous and not gap.strip() and (previous.value is not None or previous.text == "degree"):
        text = AFTER_A_NUMBER.get(text, text)
    if previous and value is None:
        value = _numeral(written, gap, previous)
    elif previous and value is not None and previous.is_year and gap in ("-", "–", "/") and len(written) == 2:
        value = _closing_year(value, previous)
    opens = previous is None or (bool(_SENTENCE_END.search(gap)) and not _is_abbreviated(previous, gap))
    is_inflected = not found["code"] and value is None
    return Word(written, text, stem(text) if is_inflected else text, value, gap, opens, bool(found["character"]))


def _numeral(written: str, gap: str, previous: Word) -> Decimal | None:
    """A Roman numeral counts after a name. Alone, I, V, X and L are letters."""
    if len(written) == 1:
        is_numeral = gap == " " and written in "IVXivx" and not previous.is_function_word
        is_numeral = is_numeral and (previous.is_capital or written.islower())
    else:
        is_numeral = written.isupper() or (gap == " " and written != "Xi")
    return roman_value(written.lower()) if is_numeral else None


def _closing_year(value: Decimal, opening: Word) -> Decimal:
    """The 53 of 1632-53 is 1653. A number up to 12 may be a month, unless it is the next year."""
    year = (opening.value or 0) // 100 * 100 + value
    return year if year == (opening.value or 0) + 1 or (value > 12 and year > (opening.value or 0)) else value


def _is_abbreviated(word: Word, gap: str) -> bool:
    is_initial = len(word.written) == 1 and word.is_capital
    return gap.strip(" ") == "." and (is_initial or word.written in ("Mr", "Mrs", "Dr", "St", "Mt"))


def _last_question(prompt: str) -> str:
    """A prompt may open with shots or a passage, and to repeat those is not to repeat the question."""
    asking = _ASKING_LINE.search(prompt)
    end = asking.end() if asking else len(prompt.rstrip())
    start = prompt.rfind("\n", 0, end) + 1
    if end - start > _LONGEST:
        start = max(prompt.rfind(". ", start, end) + 1, end - _LONGEST)
    return prompt[start : end + _LONGEST]
