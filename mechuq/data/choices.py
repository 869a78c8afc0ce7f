"""Multiple choice: a row's options, in one cell or in a column each, and which of them an answer names."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from string import ascii_lowercase
from typing import Any

from mechuq.data import cells
from mechuq.data.cells import is_list, unpacked
from mechuq.data.columns import Record, folded, spellings_of, value_of
from mechuq.data.example import MOST_OPTIONS, option_letter
from mechuq.errors import MechuqError

# How a table's answers may name an option.
READINGS = {
    "letter": "the options' letters",
    "text": "the options' texts",
    "from 0": "places counted from 0",
    "from 1": "places counted from 1",
}
_LETTERED = re.compile(r"\(?([A-Za-z])[.):]\s+(.+)", re.DOTALL)
_LETTER = re.compile(r"(?:(?:option|choice)[ _]?)?\(?([a-z])[.):]?", re.IGNORECASE)
_WHOLE = re.compile(r"-?\d{1,3}(\.0)?")
_HIDDEN = "-1"  # the hub's label in a test split
OPTION_PREFIXES = ["option", "choice", "answer", ""]
OPTION_SUFFIXES = [ascii_lowercase, [str(number) for number in range(26)], [str(number) for number in range(1, 27)]]


class Place(int):
    """An option's place from 0, which a dataset's layout knows for certain."""


def read_options(value: Any) -> list[str] | None:
    """Options from a list, a mapping by letter, `{text, label}`, or a text joined by lines, bars or semicolons."""
    given = unpacked(value)
    if cells.is_blank(given):
        return None
    if isinstance(given, Mapping):
        given = given["text"] if "text" in given else [given[key] for key in sorted(given)]
    if not is_list(given):
        joined = cells.text(given)
        given = joined.split(next((mark for mark in "\n|" if mark in joined), ";"))
    options = [cells.text(item.get("text", item) if isinstance(item, Mapping) else item) for item in given]
    while options and not options[-1]:  # a table has as many columns as its longest question needs
        options.pop()
    if not options:
        return None
    if len(options) == 1:
        raise MechuqError(f'expected two options or more, such as ["a", "b"] or a | b, but found {value!r:.60}')
    if len(options) > MOST_OPTIONS:
        raise MechuqError(f"there are {len(options)} options, and the limit is {MOST_OPTIONS}")
    return _without_letters(options)


def is_by_letter(value: Mapping[Any, Any]) -> bool:
    """Whether a mapping holds options, and not, say, a server's settings."""
    return "text" in value or all(len(str(key)) == 1 for key in value)


def right_options(answer: Any, options: Sequence[str], reading: str) -> list[str]:
    """The texts of the options that an answer names, in a table whose answers have that reading."""
    right = []
    for name in _names(answer, options):
        places = _places(name, options)
        # A table may mix letters with texts, but a number is only ever read in one way.
        others = [] if _WHOLE.fullmatch(cells.text(name)) and reading != "letter" else ["letter", "text"]
        place = next((places[way] for way in [reading, *others] if way in places), None)
        if place is None and cells.text(name) != _HIDDEN:
            raise MechuqError(
                f"{name!r:.60} is none of the {len(options)} options (the answers are read as {READINGS[reading]})"
            )
        if place is not None:
            right.append(options[place])
    return cells.texts(right)


def names_an_option(answer: Any, options: Sequence[str]) -> bool:
    """Whether an answer names one of the options in any reading."""
    return any(_places(name, options) for name in _names(answer, options))


def choose_reading(questions: Iterable[tuple[Any, Sequence[str]]]) -> str:
    """The reading that fits most of the answers, each given with its options. A tie that matters is refused."""
    named = [
        (name, options, _places(name, options)) for answer, options in questions for name in _names(answer, options)
    ]
    fits = Counter(way for _, _, places in named for way in places)
    best = [way for way in READINGS if fits[way] == max(fits.values(), default=0)]
    for name, options, places in named:
        meant = {places[way]: way for way in reversed(best) if way in places}
        if len(meant) > 1:
            either = " or ".join(f"{options[at]!r:.60} (as {READINGS[way]})" for at, way in sorted(meant.items()))
            example = f"{option_letter(min(meant))}. {options[min(meant)]}"
            raise MechuqError(
                f"The answer {name} could be {either}, and no other row settles it: "
                f"write each answer as a letter with its option, such as {example!r:.60}."
            )
    return best[0]


def _names(answer: Any, options: Sequence[str]) -> list[Any]:
    """What an answer's cell gives for each right option. An option may itself look like a list."""
    listed = answer if isinstance(answer, str) and answer.strip() in options else unpacked(answer, strict=False)
    names = listed if is_list(listed) else [listed]
    return [name for name in names if not cells.is_blank(name)]


def _places(name: Any, options: Sequence[str]) -> dict[str, int]:
    """For each reading in which a name means one of the options, that option's place."""
    if isinstance(name, Place):
        return dict.fromkeys(READINGS, name) if 0 <= name < len(options) else {}
    if is_list(name) or isinstance(name, Mapping | bytes):
        return {}
    text = cells.text(name)
    places = {}
    if letter := _LETTER.fullmatch(text):
        places["letter"] = ord(letter[1].upper()) - ord("A")
    if _WHOLE.fullmatch(text):
        places["from 0"] = int(float(text))
        places["from 1"] = places["from 0"] - 1
    lettered = _LETTERED.fullmatch(text)
    for spelling in [text, text.removesuffix(".0"), *([lettered[2]] if lettered else [])]:
        same = [place for place, option in enumerate(options) if option.casefold() == spelling.casefold()]
        if same:
            places["text"] = options.index(spelling) if spelling in options else same[0]
            break
    return {way: place for way, place in places.items() if 0 <= place < len(options)}


def _without_letters(options: list[str]) -> list[str]:
    """Options that come as "A. Paris", "B. Rome" lose their letters, since the prompt adds them."""
    found = [_LETTERED.fullmatch(option) for option in options]
    bare = [match[2] for place, match in enumerate(found) if match and match[1].upper() == option_letter(place)]
    return bare if len(bare) == len(options) else options


def find_option_columns(free: Sequence[str]) -> list[list[str]]:
    """A run of two columns or more, such as A, B, C or option_1, option_2."""
    for prefix in OPTION_PREFIXES:
        # answer_1 and answer_2 are more often two references.
        for suffixes in OPTION_SUFFIXES[:1] if prefix in ("answer", "") else OPTION_SUFFIXES:
            run = []
            for suffix in suffixes:
                if not (spellings := spellings_of(free, [prefix + suffix])):
                    break
                run.append(spellings)
            if len(run) > 1:
                return run
    return []


def are_options(records: Sequence[Record], option_columns: Sequence[Sequence[str]], answer: Sequence[str]) -> bool:
    """Columns a and b may be anything, so the answers must name them."""
    if folded(option_columns[0][0]).startswith(("option", "choice")):
        return True
    named = []
    for record in records:
        with suppress(MechuqError):
            options = [cells.text(value_of(record, spellings)) for spellings in option_columns]
            if any(options) and not cells.is_blank(value_of(record, answer)):
                named.append(names_an_option(value_of(record, answer), options))
    return 2 * sum(named) >= len(named) if named else len(option_columns) > 2
