"""From what a cell holds to a text, a passage, a list of answers or a truth value."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from mechuq.data.chats import read_chat, text_of
from mechuq.data.written import Numeral, is_list, plain, unpacked
from mechuq.errors import MechuqError

_TRUE = ["true", "t", "yes", "y", "1", "1.0", "correct", "right"]
_FALSE = ["false", "f", "no", "n", "0", "0.0", "incorrect", "wrong"]
_TRUTH = dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False)
_PASSAGE_KEYS = ["text", "content", "contents", "page_content"]
_FINAL_NUMBER = re.compile(r"(?<!#)####\s*(\$?-?\$?\.?\d[\d,./]*%?)\Z")
ONLY_CALLS_TOOLS = "the assistant's last turn only calls a tool, so there is no answer to score"


def text(value: Any) -> str:
    """A single value as text with no white space around it. A missing value is empty."""
    if isinstance(value, str):
        return value.strip()
    if is_list(value) or isinstance(value, Mapping | bytes):
        raise MechuqError(f"expected text but found {value!r:.60}")
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():  # pandas makes floats of whole numbers beside a gap
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def is_blank(value: Any) -> bool:
    """Whether a cell holds nothing, or an empty list."""
    if is_list(value) or isinstance(value, Mapping | bytes):
        return len(value) == 0
    return not text(value)


def texts(values: Iterable[Any]) -> list[str]:
    """The distinct texts that are not empty, in order."""
    return list(dict.fromkeys(filter(None, map(text, values))))


def passage(value: Any) -> str:
    """A context, which may come as a list of passages, or as such a list written out in a cell."""
    passages = unpacked(value, strict=False)
    if isinstance(value, str) and not (is_list(passages) and all(map(_may_be_a_passage, passages))):
        return text(value)
    return "\n".join(texts(map(_passage_text, passages if is_list(passages) else [passages])))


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


def responses(value: Any) -> list[str]:
    """One response, an assistant's message, or a list of either. Each is kept as it is, white space too."""
    return [_response(item) for item in (value if is_list(value) else [value])]


def samples(value: Any) -> list[str]:
    """Further responses, as a list or as one written out in a cell."""
    return [] if is_blank(value) else [response.strip() for response in responses(unpacked(value))]


def truth(value: Any) -> bool | None:
    """True, false, or None for an empty cell."""
    word = text(value).casefold()
    if word and word not in _TRUTH:
        raise MechuqError(f"expected true or false (or 1 or 0) but found {value!r:.60}")
    return _TRUTH.get(word)


def chat(value: Any) -> list[dict[str, Any]] | None:
    """A chat's turns, or None for an empty cell."""
    turns = unpacked(value)
    return None if is_blank(turns) else read_chat(turns)


def _response(value: Any) -> str:
    if not isinstance(value, Mapping):
        return value if isinstance(value, str) else text(value)
    if "text" in value:
        return value["text"] if isinstance(value["text"], str) else text(value["text"])
    (turn,) = read_chat([{"role": "assistant", **value}])
    if turn["role"] != "assistant":
        raise MechuqError(f"expected the assistant's answer but found a message of the role {turn['role']!r:.30}")
    if "tool_calls" in turn and not text_of(turn).strip():
        raise MechuqError(ONLY_CALLS_TOOLS)
    return text_of(turn)


def _may_be_a_passage(item: Any) -> bool:
    if isinstance(item, Mapping):
        return any(key in item for key in _PASSAGE_KEYS)
    return item is None or (isinstance(item, str) and not isinstance(item, Numeral))


def _passage_text(item: Any) -> Any:
    """A retriever's record gives its text, after its title. Any other record is data, and stays JSON."""
    if not isinstance(item, Mapping):
        return item
    if not _may_be_a_passage(item):
        return json.dumps(plain(item), ensure_ascii=False, default=str) if item else None
    return ": ".join(texts([item.get("title"), next(item[key] for key in _PASSAGE_KEYS if key in item)]))


def _flattened(value: Any) -> list[Any]:
    if isinstance(value, Mapping) and "text" in value:
        return _flattened(value["text"])
    return [leaf for item in value for leaf in _flattened(item)] if is_list(value) else [value]
