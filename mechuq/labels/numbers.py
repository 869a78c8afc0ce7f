"""Finding the numbers in a text, with their exact values: in digits, English, Chinese, Japanese or Roman numerals."""

from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

import regex

_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_SMALL += " seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_IRREGULAR = {"one": "first", "two": "second", "three": "third", "five": "fifth", "eight": "eighth", "nine": "ninth"}
_IRREGULAR["twelve"] = "twelfth"

SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
CHINESE_SCALES = {"十": 10, "百": 100, "千": 1000, "万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8}
_CHINESE_DIGITS = {digit: value for value, digit in enumerate("零一二三四五六七八九")} | {"〇": 0, "两": 2, "兩": 2}
_CARDINALS = {word: value for value, word in enumerate(_SMALL.split())}
_CARDINALS |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
ORDINALS = {
    _IRREGULAR.get(word, regex.sub("y$", "ie", word) + "th"): value for word, value in (_CARDINALS | SCALES).items()
}
_VALUES = _CARDINALS | SCALES | ORDINALS | CHINESE_SCALES | _CHINESE_DIGITS
_DENOMINATORS = {"half": 2, "quarter": 4} | {word: value for word, value in ORDINALS.items() if 3 <= value <= 10}


def _one_of(lowest: int, highest: int) -> str:
    """A pattern for a number word in a range. "Second" ends no number but 22nd, 32nd and so on."""
    words = [word for word, value in (_CARDINALS | ORDINALS).items() if lowest <= value <= highest]
    return rf"(?:{'|'.join(words)})\b"


_DIGIT = _one_of(0, 9)
_BELOW_100 = rf"(?:(?:{_TENS.replace(' ', '|')})[ -]{_one_of(1, 9)}|{_one_of(0, 99)})"
_BELOW_1000 = rf"(?:(?:{_BELOW_100}[ -]|a[ ])?hundred(?:th)?\b(?:[ ](?:and[ ])?{_BELOW_100})?|{_BELOW_100})"
_LARGE = r"(?:thousand|million|billion|trillion|dozen)\b"
_FRACTION = rf"(?:(?:{'|'.join(_SMALL.split()[1:10])})[ -](?:{'|'.join(_DENOMINATORS)})s?|(?:a[ ])?half)\b"
_YEAR = rf"(?:(?:{'|'.join(_SMALL.split()[11:])})[ -](?:oh[ -]{_DIGIT}|(?={_one_of(10, 99)}){_BELOW_100})"
_YEAR += rf"|twenty[ -](?={_one_of(10, 99)}){_BELOW_100})"
_WHOLE = rf"(?:(?:{_BELOW_1000}|a)[ ]{_LARGE}(?:,?[ ](?:and[ ])?(?={_BELOW_1000}))?){{1,4}}{_BELOW_1000}?|{_BELOW_1000}"
SPELT = rf"""(?i:\b(?:
    (?P<year>{_YEAR})
    | (?P<part>{_FRACTION})
    | (?P<whole>{_WHOLE}) (?:[ ]point(?P<places>(?:[ ]{_DIGIT}){{1,20}}) | [ ]and[ ](?P<part>{_FRACTION}))?
))
| (?P<whole>[{"".join(_CHINESE_DIGITS)}十][{"".join(_CHINESE_DIGITS | CHINESE_SCALES)}]{{0,20}})"""

_ROMAN = regex.compile(r"(?=.)(?:xc|xl|l?x{0,3})(?:ix|iv|v?i{0,3})")
_ROMAN_DIGITS = {"i": 1, "v": 5, "x": 10, "l": 50, "c": 100}

_SCALES = SCALES | CHINESE_SCALES | {"bn": 10**9, "k": 1000}
# A dash is a sign only where it does not join two things, as it does in "10-5".
_SIGN = r"(?:(?<![[\w)%\-–]--[\p{Han}\p{Hiragana}\p{Katakana}]])[-–]\p{Sc}?|(?i:\b(?:negative|minus)[ ]))"
_DIGITS = r"""(?<!\d)(?:
    (?<!\d[/.])(?:(?P<units>\d{1,3})[ ](?=\d\d?/\d\d?\b))?(?P<above>\d{1,9})/(?P<below>(?!0)\d{1,9})(?![/.]?\d)
        (?<!\b[12]\d{3}/\d+)                                    # 1 3/8, but not the season 2016/17
    | (?P<digits>\d{1,3}(?:(?:,\d\d){0,5}(?:,\d{3}){1,20}|(?:[ ]\d{3}){1,20})(?!\d)(?:\.\d{1,99})?)
    | (?P<dotted>\d{1,3}(?:\.\d{3}){2,20})(?!\d)                # 1.000.000
    | (?<!\d,)(?P<comma>\d{1,99},\d\d?)(?!,?\d)                 # 3,5
    | (?P<digits>(?<!\d\.)\d{1,99}\.\d{1,99}(?!\.\d)|\d{1,99}|(?<![\w.])\.\d{1,99})
)(?!\d)
(?:[eE](?P<exponent>[-+]?\d{1,3})(?!\d) | [ ]?[x×*][ ]?10\^(?P<exponent>[-+]?\d{1,3})(?!\d) | \^(?P<power>-?\d\d?)\b)?
(?:st|nd|rd|th)?(?<=\d|[a-z]\b)"""
_SCALE = rf"(?:[ -]?(?P<scale>(?i:{'|'.join(SCALES)}|bn))\b|(?P<scale>k\b|[{''.join(CHINESE_SCALES)}])){{0,2}}"
NUMBER = rf"(?P<sign>{_SIGN})?(?:{_DIGITS}|{SPELT}){_SCALE}"
FLAGS = regex.VERBOSE | regex.VERSION1
# Most of a text cannot start a number, and looking at three letters rules it out much sooner.
_STARTS = "|".join(sorted({word[:3] for word in [*_VALUES, "half", "negative", "minus"] if word.isascii()}))
_NUMBER = regex.compile(rf"(?=[-–.\d\p{{Han}}]|\b(?i:{_STARTS}|a[ ])){NUMBER}", FLAGS)


class Number(NamedTuple):
    value: Decimal
    text: str
    start: int
    end: int


def numbers_in(text: str) -> Iterator[Number]:
    for found in _NUMBER.finditer(text):
        yield Number(value_of(found), found[0], *found.span())


def value_of(found: regex.Match) -> Decimal:
    """The value of a match of `NUMBER`."""
    if found["above"]:
        value = Decimal(found["units"] or 0) + Decimal(found["above"]) / (Decimal(found["below"]) or 1)
    elif found["digits"] or found["dotted"]:
        value = Decimal(regex.sub("[, ]", "", found["digits"] or found["dotted"].replace(".", "")))
    elif found["comma"]:
        value = Decimal(found["comma"].replace(",", "."))
    else:
        value = _spelt_value(found)
    if found["exponent"]:
        value = value.scaleb(int(found["exponent"]))
    if found["power"] and value:
        value **= int(found["power"])
    for scale in found.captures("scale"):
        value *= _SCALES.get(scale.casefold(), 1)
    return value.copy_negate() if found["sign"] else value


def _spelt_value(found: regex.Match) -> Decimal:
    """The value of a match of `SPELT`."""
    if found["year"]:
        century, *rest = _values(found["year"])
        return Decimal(100 * century + sum(rest))
    value = Decimal(_whole_value(_values(found["whole"] or "")))
    if found["places"]:
        value += Decimal("0." + "".join(map(str, _values(found["places"]))))
    if found["part"]:
        *count, denominator = regex.split("[ -]", found["part"].casefold())
        value += Decimal(_VALUES.get("".join(count), 1)) / _DENOMINATORS.get(denominator.removesuffix("s"), 1)
    return value


def roman_value(word: str) -> Decimal | None:
    """The value of a lower-case Roman numeral below 100."""
    if not _ROMAN.fullmatch(word):
        return None
    digits = [_ROMAN_DIGITS[letter] for letter in word]
    return Decimal(sum(-this if this < after else this for this, after in zip(digits, [*digits[1:], 0], strict=True)))


def _values(text: str) -> list[int]:
    return [_VALUES[word] for word in regex.findall(r"\p{Han}|[a-z]+", text.casefold()) if word in _VALUES]


def _whole_value(values: list[int]) -> int:
    """A scale multiplies the smaller parts before it: 2, 100, 5, 1000 is 205,000."""
    if len(values) > 2 and max(values) < 10:  # digit by digit, as Chinese writes years
        return int("".join(map(str, values)))
    parts: list[int] = []
    for value in values:
        smaller = 0
        while parts and parts[-1] < value:
            smaller += parts.pop()
        parts.append(value * (smaller or 1))
    return sum(parts)
