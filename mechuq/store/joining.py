"""Adding labels, and other tools' scores, to a finished run. The language model is not needed."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from mechuq.data import Example, cells, seed_for
from mechuq.data.columns import folded, listing
from mechuq.data.files import read_file
from mechuq.errors import MechuqError
from mechuq.labels import check_rule
from mechuq.labels.rules import RULES
from mechuq.methods.registry import require_name
from mechuq.store.labelling import by_rule, store_labels, stored_by_id
from mechuq.store.run import Run, StoredMethod

ById: TypeAlias = Mapping[Any, Any] | pd.Series
EXTERNAL = "external"


def add_label(run: Run, name: str, correct: ById | None = None, model: str | None = None) -> Run:
    """Store labels in the run, and return it under them.

    Args:
        run: From `open_run`.
        name: The labels' name. Without `correct` it is a rule to apply, which is worth storing if it needs a model.
        correct: Your own labels by id, true for a right answer. Examples left out stay unlabelled.
        model: The helper model of the rule `bertscore` or `nli`.
    """
    if correct is None:
        check_rule(name)
        rows = list(run.folder.answers().values())
        labels = dict(zip((row["id"] for row in rows), by_rule(rows, name, model), strict=True))
        source, name = " with ".join(filter(None, [name, model])), _stored_name(name)
    else:
        require_name(name)
        if name in RULES:
            raise MechuqError(f"{name} is the name of a rule: give your own labels another.")
        source, labels = "given", {key: _truth(key, value) for key, value in _matched(run, correct).items()}
    store_labels(run.folder, name, labels, source)
    return run.reopen(name)


def has_label(run: Run, rule: str) -> bool:
    """Whether a rule's labels are stored for all of the run's answers."""
    if (name := _stored_name(rule)) not in run.stored_labels():
        return False
    return set(run.answers["id"]) <= stored_by_id(run.folder, name).keys()


def _stored_name(rule: str) -> str:
    return rule.replace(":", "_").replace(".", "_")


def add_scores(run: Run, name: str, scores: ById, probability: bool = False) -> Run:
    """Store another tool's scores by id as a method of the run. Higher must mean more likely wrong.

    With `probability`, they are taken as chances of a wrong answer and are not calibrated.
    """
    require_name(name)
    values = {key: _number(key, value) for key, value in _matched(run, scores).items() if cells.text(value)}
    if not values or (probability and not all(0 <= value <= 1 for value in values.values())):
        raise MechuqError(f"The scores of {name} must be numbers{' from 0 to 1' * probability}.")
    rows = [{"id": key, "method": name, "score": value, "arrays": {}, "final": True} for key, value in values.items()]
    with run.folder.editing() as manifest:
        if name in manifest["methods"] or name in run.methods:
            raise MechuqError(f"{run.path} already holds a method named {name}: choose another name.")
        run.folder.add_results(rows)
        manifest["methods"][name] = asdict(StoredMethod(EXTERNAL, {}, None, "linear", probability))
    return run.reopen(run.label)


def rows_to_label(run: Run, count: int) -> pd.DataFrame:
    """A seeded random sample of the answers, with an empty `correct` column. A larger one contains a smaller one."""
    if count < 1:
        raise MechuqError(f"The number of rows must be at least 1, not {count}.")
    chosen = sorted(run.examples(), key=lambda example: seed_for(run.seed, "to label", example.id))[:count]
    rows = [(example.id, _background(example), example.question, example.response, None) for example in chosen]
    table = pd.DataFrame(rows, columns=["id", "context", "question", "response", "correct"])
    return table if table["context"].notna().any() else table.drop(columns="context")


def _background(example: Example) -> str | None:
    """The passage, or the turns of a chat before its question."""
    earlier = "\n".join(f"{turn['role']}: {turn['content']}" for turn in (example.messages or [])[:-1])
    return earlier or example.context


def read_column(path: str | Path, column: str, encoding: str = "utf-8-sig") -> pd.Series:
    """One column of a CSV, TSV, JSON, JSONL or Parquet file, by the file's `id` column."""
    try:
        frame = pd.DataFrame(read_file(Path(path), encoding, ["id", column]), dtype=object)
    except MechuqError as error:
        raise MechuqError(f"{path}: {error}") from error
    found = {name: [header for header in frame if folded(header) == folded(name)] for name in ("id", column)}
    for name, headers in found.items():
        if len(headers) != 1:
            raise MechuqError(f"{path} needs exactly one column named {name!r}: {listing(map(str, frame))}.")
    return frame.set_index(found["id"][0])[found[column][0]]


def _matched(run: Run, values: ById) -> dict[str, Any]:
    known = set(run.answers["id"])
    defused = {f"'{key}": key for key in known if f"'{key}" not in known}  # as in the CSV files that mechuq writes
    texts = [(cells.text(key), None if pd.isna(value) else value) for key, value in values.items()]
    pairs = [(defused.get(key, key), value) for key, value in texts]
    ids = pd.Index([key for key, _ in pairs if key])
    if ids.has_duplicates:
        raise MechuqError(f"The id {ids[ids.duplicated()][0]!r} is given more than once.")
    if known.isdisjoint(ids):
        raise MechuqError(f"None of the ids is in {run.path}, whose own look like {min(known, default='')!r}.")
    if unknown := [key for key in ids if key not in known]:
        message = (
            f"{len(unknown)} of the {len(ids)} ids are not in {run.path}, such as {unknown[0]!r}, and are left out."
        )
        warnings.warn(message, stacklevel=3)
    return {key: value for key, value in pairs if key in known}


def _truth(key: str, value: Any) -> bool | None:
    try:
        return cells.truth(value)
    except MechuqError as error:
        raise MechuqError(f"The label of {key!r}: {error}.") from error


def _number(key: str, value: Any) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError):
        pass
    raise MechuqError(f"The score of {key!r} is {value!r}: it must be a finite number, with a point for decimals.")
