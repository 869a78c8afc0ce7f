"""Adding labels, and other tools' scores, to a finished run. The run's language model is not needed."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from mechuq.data import Example, cells, seed_for
from mechuq.data.chats import text_of
from mechuq.data.columns import ROLES, folded, listing
from mechuq.data.example import option_lines
from mechuq.data.sources import read_file
from mechuq.errors import MechuqError
from mechuq.labels import check_rule
from mechuq.labels.llm import Judge
from mechuq.methods.config import MethodConfig
from mechuq.methods.registry import require_name
from mechuq.runs.folder import Folder, Row
from mechuq.runs.labelling import by_rule, judge_answers, store_labels, stored_by_id
from mechuq.runs.run import Run

EXTERNAL = "external"
_GIVEN = "given"
# A stored label may have the name of any other rule, and then stands in its place.
_RESERVED = ("rouge_l", "exact_match", "f1", "numeric", "bertscore", "nli")
ById: TypeAlias = Mapping[Any, Any] | pd.Series | pd.DataFrame | str | Path


def add_label(
    run: Run,
    name: str,
    correct: ById | None = None,
    model: str | None = None,
    *,
    column: str | None = None,
    threshold: float | None = None,
    judge: Judge | str | None = None,
    progress: bool = True,
    device: str | None = None,
) -> Run:
    """Store labels in the run, and return it under them.

    Args:
        run: From `open_run`.
        name: The labels' name. Alone it is a rule to apply, which is worth storing if it needs a model.
        correct: Your own labels by id, true for a right answer. Examples left out stay unlabelled. A table or a file
            needs an `id` column, and is refused if it shows other responses than the run's.
        model: The helper model of the rule `bertscore` or `nli`.
        column: That of the table or file. The default is `name`.
        threshold: With it, your labels are grades, and an answer is right if its grade is at least this.
        judge: A `Judge`, or the name of a local model. It is asked about the answers that have no label yet.
        progress: Show a judge's progress.
        device: That of a rule's model, or of a local judge that names none. The default is the run's.
    """
    device = device or run.device
    if judge is not None and (correct is not None or model is not None):
        raise MechuqError("Give a judge, your own labels or a rule's model, and only one of them.")
    if threshold is not None and (correct is None or not math.isfinite(threshold)):
        raise MechuqError("A threshold is a number for your own grades. A rule takes its own as in rouge_l:0.3.")
    if correct is None and judge is None:
        return run.reopen(_store_rule(run, name, model, device))
    require_name(name)
    if name in _RESERVED:
        raise MechuqError(f"{name} is the name of a rule: give your own labels another.")
    if judge is not None:
        judge = judge if isinstance(judge, Judge) else Judge(str(judge))
        judge_answers(run.folder, name, replace(judge, device=judge.device or device), progress)
    elif correct is not None:
        rows = [_label(key, value, threshold) for key, value in _matched(run.folder, correct, column or name).items()]
        store_labels(run.folder, name, rows, _GIVEN if threshold is None else f"{_GIVEN}, from {threshold:g} up")
    return run.reopen(name)


def _store_rule(run: Run, rule: str, model: str | None, device: str | None) -> str:
    check_rule(rule)
    name, answers = _stored_name(rule), list(run.folder.answers().values())
    if run.folder.manifest()["labels"].get(name, "").startswith(_GIVEN):
        raise MechuqError(f"{run.path} holds labels of your own named {name}, which would be replaced.")
    labels = zip(answers, by_rule(answers, rule, model, device), strict=True)
    rows = [{"id": answer["id"], "correct": correct} for answer, correct in labels]
    store_labels(run.folder, name, rows, " with ".join(filter(None, [rule, model])))
    return name


def has_label(run: Run, rule: str) -> bool:
    """Whether a rule's labels are stored for all of the run's answers."""
    if (name := _stored_name(rule)) not in run.stored_labels():
        return False
    return run.folder.answers(["answer"]).keys() <= stored_by_id(run.folder, name).keys()


def _stored_name(rule: str) -> str:
    return rule.replace(":", "_").replace(".", "_")


def add_scores(run: Run, name: str, scores: ById, probability: bool = False, *, column: str | None = None) -> Run:
    """Store another tool's scores by id as a method of the run. Higher must mean more likely wrong.

    With `probability`, they are taken as chances of a wrong answer and are not calibrated. A table or a file is
    read as by `add_label`.
    """
    require_name(name)
    given = _matched(run.folder, scores, column or name)
    values = {key: _number("score", key, value) for key, value in given.items() if cells.text(value)}
    if not values or (probability and not all(0 <= value <= 1 for value in values.values())):
        raise MechuqError(f"The scores of {name} must be numbers{' from 0 to 1' if probability else ''}.")
    rows = [{"id": key, "method": name, "score": value, "arrays": {}, "final": True} for key, value in values.items()]
    with run.folder.editing() as manifest:
        if name in manifest["methods"] or name in run.methods:
            raise MechuqError(f"{run.path} already holds a method named {name}: choose another name.")
        run.folder.add_results(rows)
        manifest["methods"][name] = MethodConfig(name, EXTERNAL, {}, "linear", probability=probability).to_json()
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
    """The options, the passage, and the turns of a chat beside its question."""
    turns = example.messages or []
    others = turns[:-1] if turns and turns[-1]["role"] == "user" else turns
    options = option_lines(example.choices)
    lines = [example.context, *(f"{turn['role']}: {text_of(turn)}" for turn in others if text_of(turn)), *options]
    return "\n".join(filter(None, lines)) or None


def _label(key: str, value: Any, threshold: float | None) -> Row:
    if threshold is not None:
        grade = _number("grade", key, value) if cells.text(value) else None
        return {"id": key, "correct": None if grade is None else grade >= threshold, "grade": grade}
    try:
        return {"id": key, "correct": cells.truth(value)}
    except MechuqError as error:
        raise MechuqError(f"The label of {key!r}: {error}. For grades, give a threshold.") from error


def _number(what: str, key: str, value: Any) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError):
        pass
    raise MechuqError(f"The {what} of {key!r} is {value!r}: it must be a finite number, with a point for decimals.")


def read_table(path: str | Path, column: str, encoding: str = "utf-8-sig") -> pd.DataFrame:
    """A CSV, TSV, JSON, JSONL or Parquet file that has an `id` column and this one."""
    try:
        table = pd.DataFrame(read_file(Path(path).expanduser(), encoding, ["id", column]), dtype=object)
    except MechuqError as error:
        raise MechuqError(f"{path}: {error}") from error
    for name in ("id", column):
        _header(table, name, path)
    return table


def _matched(folder: Folder, given: ById, column: str) -> dict[str, Any]:
    """The values for the run's ids. A table or a file has them in `column`, and may show the responses too."""
    rows = folder.answers()
    if isinstance(given, str | Path):
        given = read_table(given, column)
    if isinstance(given, pd.DataFrame):
        table = given.reset_index() if given.index.name not in (None, *given.columns) else given
        table = table.set_index(_header(table, "id"))
        values = table[_header(table, column)]
        _require_same_responses(folder, rows, table.loc[:, table.columns != values.name])
        given = values
    _require_known_ids(folder, [key for key, _ in _pairs(rows, given) if key], rows)
    return _by_id(rows, given)


def _header(table: pd.DataFrame, name: str, subject: object = "The table") -> Any:
    headers = [header for header in table if folded(header) == folded(name)]
    if len(headers) != 1:
        raise MechuqError(f"{subject} needs exactly one column named {name!r}: {listing(map(str, table))}.")
    return headers[0]


def _pairs(rows: Mapping[str, Row], values: Any) -> list[tuple[str, Any]]:
    defused = {f"'{key}": key for key in rows if f"'{key}" not in rows}  # as in the CSV files that mechuq writes
    texts = [(cells.text(key), None if pd.isna(value) is True else value) for key, value in values.items()]
    return [(defused.get(key, key), value) for key, value in texts]


def _by_id(rows: Mapping[str, Row], values: Any) -> dict[str, Any]:
    return {key: value for key, value in _pairs(rows, values) if key in rows}


def _require_known_ids(folder: Folder, given: list[str], rows: Mapping[str, Row]) -> None:
    ids = pd.Index(given)
    if ids.has_duplicates:
        raise MechuqError(f"The id {ids[ids.duplicated()][0]!r} is given more than once.")
    if rows.keys().isdisjoint(ids):
        raise MechuqError(f"None of the ids is in {folder.path}, whose own look like {min(rows, default='')!r}.")
    if unknown := [key for key in ids if key not in rows]:
        counted = f"{len(unknown)} of the {len(ids)} ids are not in {folder.path}"
        warnings.warn(f"{counted}, such as {unknown[0]!r}, and are left out.", stacklevel=4)


def _require_same_responses(folder: Folder, rows: Mapping[str, Row], table: pd.DataFrame) -> None:
    responses = [header for header in table if ROLES.get(folded(header)) == "response"]
    # `answer` is the response in the tables that mechuq writes, and the reference in most others.
    for header in responses or [header for header in table if folded(header) == "answer"]:
        shown = _by_id(rows, table[header])
        texts = {key: _plain(value) for key, value in shown.items() if _plain(value) and not rows[key]["error"]}
        if not responses and all(_is_reference(text, rows[key]) for key, text in texts.items()):
            continue
        if other := [key for key, text in texts.items() if not _is_answer(text, rows[key])]:
            key = other[0]
            raise MechuqError(
                f"These were made for other responses: the column {header!r} differs from {folder.path} in "
                f"{len(other)} of {len(texts)} rows, as {shown[key]!r:.60} does from "
                f"{rows[key]['answer']!r:.60} for the id {key!r}."
            )


def _is_answer(text: str, row: Row) -> bool:
    return any(text == _plain(own) or _is_same_number(text, own) for own in (row["answer"], row["response"]) if own)


def _is_reference(text: str, row: Row) -> bool:
    return bool(row.get("choices")) or any(_plain(reference) in text for reference in row["references"])


def _is_same_number(text: str, other: str) -> bool:
    """A spreadsheet saves 1.50 as 1.5."""
    try:
        return float(text) == float(other)
    except ValueError:
        return False


def _plain(value: Any) -> str:
    """Without what saving a table changes: spacing, the case of TRUE, and the apostrophe before a formula."""
    return "" if value is None else " ".join(str(value).split()).lstrip("'").casefold()
