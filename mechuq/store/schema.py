"""The layout of a run folder's tables. Any change but an optional column needs a new version and a migration."""

import json
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

import pyarrow as pa

from mechuq.data import Example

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
        "shortened": pa.bool_(),  # its context, in the prompt; a file may lack this column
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


def example_to_row(example: Example) -> dict[str, Any]:
    return asdict(example) | {"messages": json.dumps(example.messages)}


def example_from_row(row: dict[str, Any]) -> Example:
    values = {field.name: row[field.name] for field in fields(Example)}
    return Example(**values | {"messages": json.loads(row["messages"])})


def other_model(stored: Mapping[str, Any], given: Mapping[str, Any], any_dtype: bool = False) -> str | None:
    """How the stored description of a model differs from the given one, if it does."""
    for key in ("fingerprint", "tokenizer", *["dtype"] * (not any_dtype)):
        if stored.get(key) != given.get(key):
            what = f"dtype is {stored[key]}, not {given[key]}" if key == "dtype" else f"{key} differs"
            return f"another model ({stored['name']}, whose {what})"
    for key, then in stored.get("configuration", {}).items():  # which an older description lacks
        if (now := given.get("configuration", {}).get(key, then)) != then:
            return f"another model ({stored['name']}, whose {key} is {then}, not {now})"
    return None
