"""From what a cell holds to a text, a context, a list of answers, a truth value or labelled spans.

A cell may spell out a list or a record, as JSON or as Python, NumPy and pandas print them.

- A text loses the white space around it, unless it is a templated prompt. A JSON `null` is an empty cell.
- A reference that is an interval must be quoted: `["[0, 1]"]`. Under `Correct Answers`, semicolons separate references.
- The reference `1969.0` is read as `1969`. One below 100 may be a version number, so it keeps its `.0` unless every
  reference has a decimal point.
- A reference that ends with `#### 16` is a worked solution, as in GSM8K. The reference is then `16`, the rest is the
  `solution` without its `<<calculations>>`, and the rule is `numeric`.
- A context may also be a DataFrame or LangChain's documents. A list gives a line for each text, and a passage of ten
  words or more that repeats is read once.
- A retriever's record is read as `title: text`. It has `text`, `content` or `page_content`, and beside a title only its
  own id, address, page, rank and fractional score. Any other record is data, and is read whole as JSON.
- A span with a `text` must match it. A `response` column that is blank in every row is refused, unless `correct` labels
  it. Under `system`, a name such as `GPT-4 Turbo` is not taken for a prompt.
"""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date
from numbers import Number
from typing import Any

from mechuq.errors import MechuqError

_OPENS_A_LIST = re.compile(r"""\[\s*((["'{]|np\.str_\().*)?\]|\{\s*["']text["'].*\}""", re.DOTALL)
_MAY_BE_A_LIST = re.compile(r"""\[(\s*(-?\d|\[|None|nan|null|np\.)).*\]|\(["'][^,]*,.*\)|\{\s*["'].*\}""", re.DOTALL)
_SEQUENCE = (list, tuple)
_NUMBER = r"-?(?:0|[1-9]\d*)(?:\.\d*)?"
_NUMBERS = re.compile(rf"\[\s*{_NUMBER}(?:(?:,\s*|\s+){_NUMBER})*\s*\]")
_QUOTED = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")""", re.DOTALL)
_TRUE = ["true", "t", "yes", "y", "1", "1.0", "correct", "right"]
_FALSE = ["false", "f", "no", "n", "0", "0.0", "incorrect", "wrong"]
_TRUTH = dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False)
_PASSAGE_KEYS = ["text", "content", "contents", "page_content"]
# What a retriever notes about a passage, which is no part of what the passage says.
_BOOKKEEPING = re.compile(
    r"(doc|document|refdoc|chunk|passage|psg|node|file|source|page|parent)?(id|uuid|url|uri)|source|file(name|path)|"
    r"page(number|label)?|(chunk|start)?index|embedding|hasanswer"
)
_RELEVANCE = re.compile(r"(relevance|similarity|retrieval|rerank)?score|distance|similarity")
_LEAST_PASSAGE_WORDS = 10
LOOKED_AT = 100  # cells, to tell what a column holds
_FINAL_NUMBER = re.compile(r"(?<!#)####\s*(\$?-?\$?\.?\d[\d,./]*%?)\Z")
_PAIRS = re.compile(r"\s*\[(\s*[(\[]-?\d+,\s*-?\d+[)\]]\s*,)*\s*[(\[]-?\d+,\s*-?\d+[)\]]\s*\]\s*")
_SPAN_FORMS = 'a list such as [{"start": 0, "end": 5}], [[0, 5]] or ["the words"]'


class Numeral(str):
    """A JSON number as it was written, so that 1.10 is not 1.1."""

    __slots__ = ()


def parse_json(source: str) -> Any:
    """JSON whose numbers stay as they were written."""
    return json.loads(source, parse_float=Numeral, parse_int=Numeral)


def plain(value: Any) -> Any:
    """Nested data as `json.loads` would give it: numbers as numbers, and arrays as lists."""
    if isinstance(value, Numeral):
        return json.loads(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if is_list(value):
        return [plain(item) for item in value]
    return value.item() if hasattr(value, "item") else value


def is_list(value: Any) -> bool:
    """A list, a tuple, or the array that pandas makes of one."""
    return isinstance(value, _SEQUENCE) or getattr(value, "ndim", 0) > 0


def unpacked(value: Any, strict: bool = True) -> Any:
    """The list or mapping that a cell spells out. Any other value is returned as it is.

    If `strict`, a text that opens as a list of texts does, but is none, is refused.
    """
    if not isinstance(value, str):
        return value
    cell = value.strip()
    if _NUMBERS.fullmatch(cell):
        return [Numeral(number.removesuffix(".")) for number in re.findall(_NUMBER, cell)]
    is_meant = _OPENS_A_LIST.fullmatch(cell)
    if not is_meant and not (_MAY_BE_A_LIST.fullmatch(cell) and _QUOTED.search(cell)):
        return value
    with suppress(ValueError):
        return parse_json(cell)
    with suppress(ValueError, SyntaxError, TypeError, MemoryError):
        return ast.literal_eval(_as_python(cell))
    if is_meant and strict:
        raise MechuqError(f'{value!r:.60} looks like a list but is not written as one, such as ["a", "b"]')
    return value


def _as_python(cell: str) -> str:
    """Undo NumPy's way of printing, which has no commas, and leave what is inside quotes alone."""
    pieces = _QUOTED.split(cell)
    for place in range(0, len(pieces), 2):
        between = re.sub(r"\b(array|np\.\w+)\(", "(", re.sub(r"\s+", " ", pieces[place]))
        between = re.sub(r",\s*dtype=\w+", "", between)
        between = re.sub(r"\b(nan|null)\b", "None", between)
        pieces[place] = re.sub(r"(^|[}\]]|None)\s+(?=$|[{\[]|None)", r"\1, ", between)
    return "".join(pieces)


def text(value: Any) -> str:
    """A single value as text with no white space around it. A missing value is empty."""
    if value is None or isinstance(value, str):
        return (value or "").strip()
    if is_list(value) or isinstance(value, Mapping | bytes):
        raise MechuqError(f"expected text but found {value!r:.60}")
    if value != value:
        return ""
    if isinstance(value, float) and value.is_integer():  # pandas makes floats of whole numbers beside a gap
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def is_blank(value: Any) -> bool:
    """Whether a cell holds nothing, or an empty list."""
    is_single = value is None or isinstance(value, str) or not (is_list(value) or isinstance(value, Mapping | bytes))
    return not text(value) if is_single else len(value) == 0


def filled(record: Mapping[str, Any]) -> dict[str, Any]:
    """A record without its nulls."""
    return {key: value for key, value in record.items() if value is not None}


def texts(values: Iterable[Any]) -> list[str]:
    """The distinct texts that are not empty, in order."""
    return list(dict.fromkeys(filter(None, map(text, values))))


def passage(value: Any) -> str:
    """A context as text, from a text, a list of passages, a retriever's records, or any other data."""
    if value is None or (isinstance(value, str) and not _spells_passages(value)):
        return text(value)
    kept: dict[str | int, str] = {}
    for place, part in enumerate(_passages(unpacked(value, strict=False))):
        # A passage may be retrieved twice, while a short value that repeats is data.
        is_prose = (
            not part.startswith(("{", "[")) and len(part.split(maxsplit=_LEAST_PASSAGE_WORDS)) >= _LEAST_PASSAGE_WORDS
        )
        kept[part if is_prose else place] = part
    return "\n".join(filter(None, kept.values()))


def as_json(value: Any) -> str:
    """Nested data as one line of JSON."""
    return json.dumps(plain(value), ensure_ascii=False, default=str)


def answers(value: Any) -> list[str]:
    """One answer, a list of them, SQuAD's `{"text": ...}`, or any of these written out in a cell."""
    listed = unpacked(value)
    if isinstance(value, str) and isinstance(listed, Mapping) and "text" not in listed:
        return [text(value)]  # the answer is a piece of JSON
    return texts(_flattened(listed))


def joined_answers(value: Any) -> list[str]:
    """Answers as a list, or joined by semicolons as in TruthfulQA."""
    listed = unpacked(value)
    return texts(listed.split(";")) if isinstance(listed, str) else answers(value)


def worked_answer(reference: str) -> tuple[str, str] | None:
    """The reasoning and the number of a solution that ends as GSM8K's do, with `#### 16`."""
    if not (final := _FINAL_NUMBER.search(reference)):
        return None
    reasoning = re.sub(r"<<[^<>]*>>", "", reference[: final.start()])  # a calculator's notes
    return reasoning.strip(), re.sub(r"\$|,(?=\d{3})|\.$", "", final[1])


def truth(value: Any) -> bool | None:
    """True, false, or None for an empty cell."""
    word = text(value).casefold()
    if word and word not in _TRUTH:
        raise MechuqError(f"expected true or false (or 1 or 0) but found {value!r:.60}")
    return _TRUTH.get(word)


def _spells_passages(cell: str) -> bool:
    """Whether a cell is a list of passages or a retriever's record. Other data stays as it was written."""
    listed = unpacked(cell, strict=False)
    if not is_list(listed):
        return isinstance(listed, Mapping) and _is_retrieved(listed)
    return all(
        not item.keys().isdisjoint(_PASSAGE_KEYS) if isinstance(item, Mapping) else _is_text(item) or item is None
        for item in listed
    )


def _passages(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        if _is_retrieved(value):
            yield ": ".join(texts(value.get(key) for key in ("title", *_PASSAGE_KEYS)))
        elif value:
            yield as_json(value)
    elif hasattr(value, "columns") and hasattr(value, "to_json"):
        yield value.to_json(orient="records", date_format="iso", force_ascii=False)
    elif hasattr(value, "to_dict") and is_list(value) and all(isinstance(key, str) for key in value.index):
        yield from _passages(value.to_dict())  # a row of a DataFrame
    elif is_list(value) or isinstance(value, Iterator):
        items = list(value)
        if any(isinstance(item, Number | Numeral) and item == item for item in items):
            yield as_json(items)
        else:
            yield from (part for item in items for part in _passages(item))
    elif value is None or isinstance(value, str | Number | date):
        yield text(value)
    elif isinstance(said := getattr(value, "page_content", getattr(value, "text", None)), str):  # a library's document
        yield from _passages({"text": said, "metadata": getattr(value, "metadata", None)})
    else:
        raise MechuqError(f"A context is a text, a list of passages or a record, not a {type(value).__name__}.")


def _is_retrieved(record: Mapping[Any, Any]) -> bool:
    """Whether a record holds one passage, and nothing else but its title and a retriever's notes."""
    said = [record[key] for key in _PASSAGE_KEYS if key in record and not is_blank(record[key])]
    others = {key: value for key, value in record.items() if key not in ("title", *_PASSAGE_KEYS)}
    if isinstance(others.get("type"), str) and others["type"] == "Document":  # LangChain's
        del others["type"]
    has_passage = not record.keys().isdisjoint(_PASSAGE_KEYS) and len(said) <= 1 and all(map(_is_text, said))
    return has_passage and _is_bookkeeping(others)


def _is_bookkeeping(record: Any) -> bool:
    return isinstance(record, Mapping) and all(is_blank(value) or _is_note(key, value) for key, value in record.items())


def _is_note(key: Any, value: Any) -> bool:
    """A retriever's score is a fraction and its rank a count, unlike a review's 4 or a match's "3-1"."""
    name = str(key).replace("_", "").lower()
    if name in ("metadata", "meta"):
        return _is_bookkeeping(value)
    if _RELEVANCE.fullmatch(name):
        return re.fullmatch(r"-?\d*\.\d+(e-\d+)?", str(value)) is not None
    return str(value).isdecimal() if name == "rank" else _BOOKKEEPING.fullmatch(name) is not None


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not isinstance(value, Numeral)


def _flattened(value: Any) -> list[Any]:
    if isinstance(value, Mapping) and "text" in value:
        return _flattened(value["text"])
    return [leaf for item in value for leaf in _flattened(item)] if is_list(value) else [value]


def read_spans(value: Any, response: str) -> list[list[int]] | None:
    """The start and end of each span in `response.strip()`, from those in the response as it was given.

    A blank cell is no label, and an empty list says that nothing is wrong.
    """
    if not is_list(value) and is_blank(value):
        return None
    listed = _listed_spans(value)
    if not is_list(listed):
        raise MechuqError(f"expected {_SPAN_FORMS} but found {value!r:.60}")
    lead, length = len(response) - len(response.lstrip()), len(response.strip())
    spans = [[min(max(edge - lead, 0), length) for edge in _span(item, response)] for item in listed]
    return sorted(span for span in spans if span[0] < span[1])


def are_spans(value: Any) -> bool:
    """Whether a cell has the form of spans. A tracing tool's column of that name holds other records."""
    listed = _listed_spans(value)
    return is_list(listed) and not any(
        isinstance(item, Mapping) and not item.keys() & {"start", "text"} for item in listed
    )


def _listed_spans(value: Any) -> Any:
    """A cell may spell out JSON, or what Python prints, with pairs in parentheses."""
    if isinstance(value, str) and _PAIRS.fullmatch(value):
        return re.findall(r"(-?\d+),\s*(-?\d+)", value)
    return unpacked(value, strict=False)


def _span(item: Any, response: str) -> tuple[int, int]:
    if _is_text(item):
        return _place_of(item, response)
    if is_list(item) and len(item) == 2:
        item = {"start": item[0], "end": item[1]}
    if not isinstance(item, Mapping) or not (item.keys() >= {"start", "end"} or "text" in item):
        raise MechuqError(f"expected {_SPAN_FORMS} but found {item!r:.60} in it")
    if item.get("start") is None and isinstance(item.get("text"), str):
        return _place_of(item["text"], response)
    edges = [text(item.get(key)).removesuffix(".0") for key in ("start", "end")]
    if not all(edge.isdecimal() for edge in edges) or not int(edges[0]) <= int(edges[1]) <= len(response):
        raise MechuqError(f"the span from {edges[0]:.20} to {edges[1]:.20} is not within {len(response)} characters")
    start, end = map(int, edges)
    if item.get("text") is not None and str(item["text"]).strip() != response[start:end].strip():
        raise MechuqError(
            f"characters {start} to {end} of the response are {response[start:end]!r:.60}, not {item['text']!r:.60} "
            "(offsets count Unicode characters from 0, and the end is not included)"
        )
    return start, end


def _place_of(words: str, response: str) -> tuple[int, int]:
    if (count := response.count(words)) != 1:
        raise MechuqError(f"{words!r:.60} occurs {count} times in the response, and not once: give its start and end")
    return response.index(words), response.index(words) + len(words)
