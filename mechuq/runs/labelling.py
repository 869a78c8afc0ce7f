"""Which of a run's answers are right: by a rule, or by labels stored in its folder, such as a judge's."""

import time
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import pandas as pd
import pyarrow as pa
from tqdm.auto import tqdm

from mechuq.data import Example
from mechuq.errors import MechuqError
from mechuq.labels import check_rule, is_refusal, judge
from mechuq.labels.llm import Judge, can_be_judged, read_verdict
from mechuq.model.fingerprint import same_weights
from mechuq.runs.folder import LABELS, Folder, Row, example_from_row

SAVE_EVERY_SECONDS = 10


def label_columns(
    folder: Folder, stored: Sequence[str], rows: Sequence[Row], label: str | None, device: str | None = None
) -> dict[str, pd.Series]:
    """`correct`, which is missing where an answer cannot be judged, and whatever is stored beside it.

    `stored` names the folder's own labels. Without a `label`, each example goes by its own label or rule.
    """
    beside = {}
    if label in stored:
        by_id = stored_by_id(folder, str(label))
        found = [{} if row["error"] else by_id.get(row["id"], {}) for row in rows]
        labels = [entry.get("correct") for entry in found]
        columns = {name: pd.Series([entry.get(name) for entry in found]) for name in ("grade", "judge_reply")}
        beside = {name: column for name, column in columns.items() if column.notna().any()}
    else:
        _require_rule(label, stored)
        labels = by_rule(rows, label, device=device)
    correct = pd.Series(labels, dtype="boolean")
    return {"correct": correct if correct.hasnans else correct.astype(bool), **beside}


def _require_rule(label: str | None, stored: Sequence[str]) -> None:
    try:
        if label is not None:
            check_rule(label)
    except MechuqError as error:
        raise MechuqError(f"{error} This run also holds {', '.join(stored)}." if stored else str(error)) from error


def by_rule(
    rows: Sequence[Row], rule: str | None, model: str | None = None, device: str | None = None
) -> list[bool | None]:
    labels: list[bool | None] = [None] * len(rows)
    waiting = defaultdict(list)
    for index, row in enumerate(rows):
        if row["error"]:
            continue
        if rule is None and row["correct"] is not None:
            labels[index] = row["correct"]
        elif not row["answerable"]:
            labels[index] = is_refusal(row["answer"])
        else:
            waiting[rule or row["label_rule"]].append(index)
    for name, indices in waiting.items():
        found = _judged([rows[index] for index in indices], name, model, device)
        for index, correct in zip(indices, found, strict=True):
            labels[index] = correct
    return labels


def _judged(rows: Sequence[Row], rule: str, model: str | None, device: str | None) -> list[bool | None]:
    def column(name: str) -> list[Any]:
        return [row.get(name) for row in rows]  # an older file lacks some

    texts = column("answer"), column("references"), column("question")
    return judge(
        rule, *texts, model, choices=column("choices"), wrong_references=column("wrong_references"), device=device
    )


def stored_by_id(folder: Folder, name: str) -> dict[str, Row]:
    path = folder.path / "labels" / f"{name}.parquet"
    if not path.is_file():
        raise MechuqError(f"{path} is missing: add the label {name} again.")
    return {row["id"]: row for row in folder.read_table(path).to_pylist()}


def store_labels(folder: Folder, name: str, rows: Sequence[Row], source: str) -> None:
    """Replace the labels of this name, unless they are a judge's, which were costly."""
    with folder.editing() as manifest:
        if name in manifest["judges"]:
            raise MechuqError(f"{name} holds the labels of a judge: choose another name.")
        _write_labels(folder, manifest, name, rows, source)


def _write_labels(folder: Folder, manifest: dict[str, Any], name: str, rows: Sequence[Row], source: str) -> None:
    """Within `folder.editing`."""
    _require_free(folder, manifest, name)
    folder.write_table(folder.path / "labels" / f"{name}.parquet", pa.Table.from_pylist(list(rows), LABELS))
    manifest["labels"][name] = source


def _require_free(folder: Folder, manifest: Mapping[str, Any], name: str) -> None:
    path, stored = folder.path / "labels" / f"{name}.parquet", manifest["labels"]
    if alike := [other for other in stored if other != name and other.lower() == name.lower()]:
        raise MechuqError(f"{name} differs from the label {alike[0]} only in case: choose another name.")
    if name not in stored and path.exists():
        raise MechuqError(f"{path} is not one of this run's labels, and would be replaced: move it away.")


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
        _write_labels(folder, manifest, name, list(merged.values()), f"judged by {description['model']}")
        manifest["judges"][name] = description


def _stored(folder: Folder, manifest: Mapping[str, Any], name: str) -> dict[str, Row]:
    is_there = name in manifest["labels"] and (folder.path / "labels" / f"{name}.parquet").exists()
    return stored_by_id(folder, name) if is_there else {}


def _labelled(folder: Folder, manifest: Mapping[str, Any], name: str) -> set[str]:
    return {key for key, row in _stored(folder, manifest, name).items() if row["correct"] is not None}


def _require_same_judge(folder: Folder, manifest: Mapping[str, Any], name: str, now: Mapping[str, Any]) -> None:
    _require_free(folder, manifest, name)
    if name not in manifest["labels"]:
        return
    if (then := manifest["judges"].get(name)) is None:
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
