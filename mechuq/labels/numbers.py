"""Finding the numbers in a text, in their usual spellings, with their exact values."""

from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

import regex

from mechuq.labels.number_words import CHINESE_SCALES, SCALES, SPELT, spelt_value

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
_NUMBER = regex.compile(NUMBER, FLAGS)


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
        value = spelt_value(found)
    if found["exponent"]:
        value = value.scaleb(int(found["exponent"]))
    if found["power"] and value:
        value **= int(found["power"])
    for scale in found.captures("scale"):
        value *= _SCALES.get(scale.casefold(), 1)
    return value.copy_negate() if found["sign"] else value
