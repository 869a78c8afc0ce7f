"""The layout of a run folder's tables. Any change but an optional column needs a new version and a migration."""

import json
from dataclasses import fields
from typing import Any

import pyarrow as pa

from mechuq.data import Example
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
