"""Labelling a run's answers with a language model, and saving as it goes."""

import time
import warnings
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from tqdm.auto import tqdm

from mechuq.data import Example
from mechuq.errors import MechuqError
from mechuq.labels import is_refusal
from mechuq.labels.llm import Judge, can_be_judged, read_verdict
from mechuq.model.fingerprint import same_weights
from mechuq.runs.folder import Folder, Row
from mechuq.runs.labelling import require_free, stored_by_id, write_labels
from mechuq.runs.schema import example_from_row

SAVE_EVERY_SECONDS = 10


def judge_answers(folder: Folder, name: str, judge: Judge, progress: bool) -> None:
    """Ask about each answer that has no label under this name yet."""
    rows = sorted(folder.answers().values(), key=lambda row: row["position"])
    examples = [example_from_row(row | {"response": row["answer"]}) for row in rows if not row["error"]]
    if not (judged := [example for example in examples if can_be_judged(example) or not example.answerable]):
        raise MechuqError(f"No answer in {folder.path} has a reference or a passage, so a judge has nothing to go by.")
    with folder.editing() as manifest:  # so that a read-only folder is refused before anything is asked
        _require_same_judge(folder, manifest, name, judge.describe())
    done = _labelled(folder, folder.manifest(), name)
    waiting = [example for example in judged if example.id not in done]
    if waiting:
        _ask(folder, name, judge, waiting, progress)

    if lacking := len(examples) - len(judged):
        warnings.warn(f"{lacking} answers have neither a reference nor a passage, and stay unlabelled.", stacklevel=3)
    if unclear := [row for row in stored_by_id(folder, name).values() if row["correct"] is None]:
        example = f"such as {unclear[0]['judge_reply']!r:.200}"
        warnings.warn(
            f"{len(unclear)} replies were unclear, {example}, and left their answers unlabelled.", stacklevel=3
        )


def _ask(folder: Folder, name: str, judge: Judge, examples: list[Example], progress: bool) -> None:
    found: list[Row] = []
    asked = [example for example in examples if not _needs_no_judge(example)]
    backend = judge.open()
    description, saved_at = judge.describe() | backend.identity, time.monotonic()
    _require_same_judge(folder, folder.manifest(), name, description)
    try:
        with closing(backend.replies([judge.prompt(example) for example in asked])) as replies:
            for index, reply in tqdm(replies, total=len(asked), unit="answer", disable=not progress):
                correct = None if reply.is_error else read_verdict(reply.text, reply.is_cut_off)
                found.append({"id": asked[index].id, "correct": correct, "judge_reply": reply.text})
                if time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
                    _save(folder, name, description, found)
                    found, saved_at = [], time.monotonic()
        found += [_plain_label(example) for example in examples if _needs_no_judge(example)]
    finally:
        if found:
            _save(folder, name, description, found)


def _needs_no_judge(example: Example) -> bool:
    return not example.answerable or not str(example.response).strip()


def _plain_label(example: Example) -> Row:
    """As under every rule, an empty answer is wrong, and a question that has no answer wants a refusal."""
    return {"id": example.id, "correct": not example.answerable and is_refusal(str(example.response))}


def _save(folder: Folder, name: str, description: dict[str, Any], rows: list[Row]) -> None:
    with folder.editing() as manifest:
        _require_same_judge(folder, manifest, name, description)
        merged = _stored(folder, manifest, name) | {row["id"]: row for row in rows}
        write_labels(folder, manifest, name, list(merged.values()), f"judged by {description['model']}")
        manifest.setdefault("judges", {})[name] = description


def _stored(folder: Folder, manifest: Mapping[str, Any], name: str) -> dict[str, Row]:
    is_there = name in manifest.get("labels", {}) and (folder.path / "labels" / f"{name}.parquet").exists()
    return stored_by_id(folder, name) if is_there else {}


def _labelled(folder: Folder, manifest: Mapping[str, Any], name: str) -> set[str]:
    return {key for key, row in _stored(folder, manifest, name).items() if row["correct"] is not None}


def _require_same_judge(folder: Folder, manifest: Mapping[str, Any], name: str, now: Mapping[str, Any]) -> None:
    require_free(folder, manifest, name)
    if name not in manifest.get("labels", {}):
        return
    if (then := manifest.get("judges", {}).get(name)) is None:
        raise MechuqError(f"{name} holds labels that are not a judge's: choose another name.")
    # A judge that has given no label, as under a misspelt name, leaves nothing to mix with.
    if (difference := _difference(then, now)) and _labelled(folder, manifest, name):
        raise MechuqError(f"{name} holds the labels of another judge, {difference}: choose another name.")


def _difference(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """How two descriptions of a judge differ. Only a local model that is loaded has a fingerprint."""
    for key in ("model", "server", "instruction"):
        if then[key] != now[key]:
            return f"whose {key} is {then[key]!r:.80}, not {now[key]!r:.80}"
    return "whose weights differ" if "fingerprint" in now and not same_weights(then, now) else None
