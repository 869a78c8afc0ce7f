"""Which of a run's answers are right: by a rule, or by labels stored in its folder."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa

from mechuq.errors import MechuqError
from mechuq.labels import check_rule, is_refusal, judge
from mechuq.runs.folder import Folder, Row
from mechuq.runs.schema import LABELS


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
        write_labels(folder, manifest, name, rows, source)


def write_labels(folder: Folder, manifest: dict[str, Any], name: str, rows: Sequence[Row], source: str) -> None:
    """Within `folder.editing`."""
    require_free(folder, manifest, name)
    folder.write_table(folder.path / "labels" / f"{name}.parquet", pa.Table.from_pylist(list(rows), LABELS))
    manifest["labels"][name] = source


def require_free(folder: Folder, manifest: Mapping[str, Any], name: str) -> None:
    path, stored = folder.path / "labels" / f"{name}.parquet", manifest["labels"]
    if alike := [other for other in stored if other != name and other.lower() == name.lower()]:
        raise MechuqError(f"{name} differs from the label {alike[0]} only in case: choose another name.")
    if name not in stored and path.exists():
        raise MechuqError(f"{path} is not one of this run's labels, and would be replaced: move it away.")
