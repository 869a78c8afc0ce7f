"""Reading a text as words and numbers, in any script."""

from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

import regex

from mechuq.labels.number_words import roman_value
from mechuq.labels.numbers import FLAGS, NUMBER, value_of
from mechuq.labels.spelling import fold, plain, stem
from mechuq.labels.vocabulary import ABBREVIATIONS, AFTER_A_NUMBER, FUNCTION_WORDS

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


def words_of(text: str) -> Words:
    text = regex.sub(r"(?<=\b\d\d?):00\b(?!:)", "", plain(text))  # 7:00 is 7
    words: list[Word] = []
    end = 0
    for found in _WORD.finditer(text):
        if not found["skipped"]:
            words.append(_word(found, text[end : found.start()], words[-1] if words else None))
        end = found.end()
    return tuple(words)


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
