"""The layout of a run folder's tables. Any change but an optional column needs a new version and a migration."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

import pyarrow as pa

from mechuq.data import Example
from mechuq.model.fingerprint import same_weights
from mechuq.runs.upgrade import FIRST_FIELDS

FORMAT_VERSION = 1

ANSWERS = pa.schema(
    {
        "id": pa.string(),
        "position": pa.int64(),  # in the data
        "question": pa.string(),
        "context": pa.string(),
        "references": pa.list_(pa.string()),
        "group": pa.string(),
        "response": pa.string(),
        "messages": pa.string(),  # JSON
        "correct": pa.bool_(),  # a label that came with the data
        "answerable": pa.bool_(),
        "dataset": pa.string(),
        "label_rule": pa.string(),
        "answer": pa.string(),
        "answer_ids": pa.list_(pa.int64()),
        "tokens": pa.list_(pa.string()),
        "log_probs": pa.list_(pa.float32()),
        "entropy": pa.list_(pa.float32()),
        "truncated": pa.bool_(),
        "prompt_seconds": pa.float64(),
        "answer_seconds": pa.float64(),
        "error": pa.string(),
        # A file may lack any of the columns from here on.
        "shortened": pa.bool_(),  # its context, in the prompt
        "task": pa.string(),
        "choices": pa.list_(pa.string()),
        "wrong_references": pa.list_(pa.string()),
        "solution": pa.string(),
        "tools": pa.string(),  # JSON
        "templated": pa.bool_(),
        "samples": pa.list_(pa.string()),
        "choice_probs": pa.list_(pa.float32()),
        "spans": pa.list_(pa.list_(pa.int64())),
        "writer": pa.string(),
        "response_lead": pa.string(),
    }
)

RESULTS = pa.schema(
    {
        "id": pa.string(),
        "method": pa.string(),
        "score": pa.float64(),
        "seconds": pa.float64(),
        "notes": pa.string(),  # JSON
        "arrays": pa.list_(pa.string()),  # names; the key in the safetensors file is "<row>/<name>"
        "error": pa.string(),
        "final": pa.bool_(),  # false for an error that another try might not meet
    }
)

LABELS = pa.schema(
    {
        "id": pa.string(),
        "correct": pa.bool_(),
        # A file may lack these two.
        "grade": pa.float64(),  # before the threshold
        "judge_reply": pa.string(),
    }
)

_LATER_DEFAULTS = {key: value for key, value in vars(Example("", "")).items() if key not in FIRST_FIELDS}


def example_to_json(example: Example) -> dict[str, Any]:
    """Without the later fields that are at their defaults, so that a new field changes no stored digest."""
    unset = [key for key, default in _LATER_DEFAULTS.items() if getattr(example, key) == default]
    return {key: value for key, value in vars(example).items() if key not in (*unset, "response_lead")}


def example_to_row(example: Example) -> dict[str, Any]:
    tools = None if example.tools is None else json.dumps(example.tools)
    return vars(example) | {"messages": json.dumps(example.messages), "tools": tools}


def example_from_row(row: dict[str, Any]) -> Example:
    values = {field.name: row[field.name] for field in fields(Example) if row.get(field.name) is not None}
    return Example(**values | {key: json.loads(values[key]) for key in ("messages", "tools") if key in values})


def other_model(stored: Mapping[str, Any], given: Mapping[str, Any], any_dtype: bool = False) -> str | None:
    """How a stored description of a model differs from the given one, if it does, apart from hooks and edits."""
    if not same_weights(stored, given):
        return f"another model ({stored['name']}, whose fingerprint differs)"
    if stored.get("tokenizer") != given.get("tokenizer"):
        what = "vocabulary, chat template or stop tokens"
        return f"another model ({stored['name']}, whose tokenizer differs in its {what})"
    if not any_dtype and stored.get("dtype") != given.get("dtype"):
        return f"another model ({stored['name']}, whose dtype is {stored['dtype']}, not {given['dtype']})"
    for key, then, now in _shared_settings(stored, given):
        if then != now:
            what = "adapter is switched or scaled otherwise" if key == "adapter" else f"{key} is {then}, not {now}"
            return f"another model ({stored['name']}, whose {what})"
    return None


def _shared_settings(stored: Mapping[str, Any], given: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Those that both descriptions have, with their two values. An older description has fewer, or none."""
    then, now = (model.get("configuration", {}) for model in (stored, given))
    yield from ((key, then[key], now[key]) for key in then if key in now)
    then, now = (model.get("settings") or {"transformers": None, "values": {}} for model in (stored, given))
    for key in sorted(then["values"].keys() & now["values"].keys()):
        values = then["values"][key], now["values"][key]
        # Another version of transformers may fill in a default, or hold a setting in another form.
        if then["transformers"] == now["transformers"] or _are_alike(*values):
            yield key, *values


def _are_alike(first: Any, second: Any) -> bool:
    return type(first) is type(second) or {type(first), type(second)} == {int, float}
