"""Long answers whose errors people have marked: RAGTruth, in its official files and two copies, and Factcheck-Bench."""

import json
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any

from mechuq.data import cells
from mechuq.data.layouts.layout import Layout, Record
from mechuq.data.written import plain, unpacked
from mechuq.errors import MechuqError

# Two of RAGTruth's tasks have no question.
SUMMARISE, DESCRIBE = "Summarize this text.", "Write an overview of this business from the data."
_LEAST_MATCH = 12  # characters


def one_for_each_response(records: Sequence[Any]) -> list[Any]:
    """RAGTruth's responses, each with its source. Other records are returned as they are."""
    sources = {str(record["source_id"]): record["source_info"] for record in records if _has(record, "source_info")}
    found = []
    for record in records:
        if _has(record, "source", "responses") and isinstance(record["responses"], list):
            shared = {"source_id": record["source_id"], "source_info": record["source"]}
            found += [shared | one if isinstance(one, dict) else one for one in record["responses"]]
        elif _has(record, "response", "labels", "temperature", "quality") and not _has(record, "source_info"):
            if not sources:
                raise MechuqError("RAGTruth's responses need their sources: pass a folder with source_info.jsonl too.")
            found.append({**record, "source_info": sources.get(str(record["source_id"]))})
        elif not _has(record, "source_info", "task_type") or "response" in record:
            found.append(record)
    if sources and not found:
        raise MechuqError("These are RAGTruth's sources alone: pass a folder with response.jsonl too.")
    return found


def _has(record: Any, *keys: str) -> bool:
    return isinstance(record, Mapping) and record.keys() >= {"source_id", *keys}


def _ragtruth(record: Record) -> Record:
    is_flat = "hallinfo" in record  # RAGLens's copy
    source = unpacked(record["context" if is_flat else "sourceinfo"], strict=False)
    if source is None:
        raise MechuqError("has a source_id that no source has")
    if isinstance(source, str):
        asked = {"question": SUMMARISE, "context": source}
    elif "passages" in source:
        asked = {"question": source["question"], "context": source["passages"]}
    else:
        asked = {"question": DESCRIBE, "context": json.dumps(plain(source), ensure_ascii=False)}
    response, spans = (record["output"], record["hallinfo"]) if is_flat else (record["response"], record["labels"])
    return {**asked, "id": record.get("id"), "response": response, "spans": spans, "writer": record.get("model")}


def _is_ragtruth(records: Sequence[Record]) -> bool:
    return records[0].keys() >= {"sourceinfo", "response", "labels"} or records[0].keys() >= {"output", "hallinfo"}


def _factcheck(record: Record) -> Record:
    """A sentence that is not worth checking has the label "NA", and counts as no error."""
    response, is_right = record["response"], record["responsefactuality"]
    false = [one["text"] for one in record["sentences"].values() if one["sentence_factuality_label"] is False]
    return {
        "question": record["prompt"],
        "response": response,
        "correct": None if cells.text(is_right) == "NA" else is_right,
        "spans": [_nearest(sentence, response) for sentence in false],
    }


def _nearest(sentence: str, response: str) -> list[int]:
    """Some sentences were edited a little when they were cut out."""
    matcher = SequenceMatcher(None, response, sentence, autojunk=False)
    longest = matcher.find_longest_match()
    near = [
        block
        for block in matcher.get_matching_blocks()
        if block.size >= _LEAST_MATCH and abs(block.a - longest.a) <= len(sentence)
    ] or [longest]
    return [near[0].a, near[-1].a + near[-1].size]


_RAGTRUTH = {"question": "sourceinfo input", "context": "sourceinfo context", "response": "response output"}
_FACTCHECK = {"question": "prompt", "response": "response", "correct": "responsefactuality", "spans": "sentences"}

LAYOUTS = [
    Layout("ragtruth", "model", _ragtruth, _RAGTRUTH | {"spans": "labels hallinfo", "id": "id"}, _is_ragtruth),
    Layout(
        "factcheck", "prompt response responsefactuality sentences", _factcheck, _FACTCHECK, spare="revisedresponse"
    ),
]
