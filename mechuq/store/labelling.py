"""Which of a run's answers are right: by a rule, or by labels stored in its folder."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import pyarrow as pa

from mechuq.errors import MechuqError
from mechuq.labels import check_rule, is_refusal, judge
from mechuq.store.folder import Folder, Row


def labels_of(folder: Folder, rows: Sequence[Row], label: str | None) -> list[bool | None]:
    """None where an answer cannot be judged. Without a `label`, each example goes by its own label or rule."""
    stored = folder.manifest().get("labels", {})
    if label in stored:
        by_id = stored_by_id(folder, str(label))
        return [None if row["error"] else by_id.get(row["id"]) for row in rows]
    if label is not None:
        try:
            check_rule(label)
        except MechuqError as error:
            raise MechuqError(f"{error} This run also holds {', '.join(stored)}." if stored else str(error)) from error
    return by_rule(rows, label)


def by_rule(rows: Sequence[Row], rule: str | None, model: str | None = None) -> list[bool | None]:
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
        answers, references, questions = (
            [rows[i][key] for i in indices] for key in ("answer", "references", "question")
        )
        for index, correct in zip(indices, judge(name, answers, references, questions, model), strict=True):
            labels[index] = correct
    return labels


def stored_by_id(folder: Folder, name: str) -> dict[str, bool | None]:
    path = folder.path / "labels" / f"{name}.parquet"
    if (table := dict(folder.tables("labels")).get(path)) is None:
        raise MechuqError(f"{path} is missing: add the label {name} again.")
    return dict(zip(table["id"].to_pylist(), table["correct"].to_pylist(), strict=True))


def store_labels(folder: Folder, name: str, correct: Mapping[str, bool | None], source: str) -> None:
    table = pa.table({"id": pa.array(correct.keys(), pa.string()), "correct": pa.array(correct.values(), pa.bool_())})
    with folder.editing() as manifest:
        path, stored = folder.path / "labels" / f"{name}.parquet", manifest.get("labels", {})
        if alike := [other for other in stored if other != name and other.lower() == name.lower()]:
            raise MechuqError(f"{name} differs from the label {alike[0]} only in case: choose another name.")
        if name not in stored and path.exists():
            raise MechuqError(f"{path} is not one of this run's labels, and would be replaced: move it away.")
        folder.write_table(path, table)
        manifest.setdefault("labels", {})[name] = source
