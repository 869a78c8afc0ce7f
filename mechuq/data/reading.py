"""Reading a source in three steps: its records, rows whose columns have standard names, and examples."""

import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from mechuq.data import benchmarks, cells, logs
from mechuq.data.chats import is_chat
from mechuq.data.columns import Record, fold_keys, no_column, role_of
from mechuq.data.example import BadRecord, Example, Examples, blaming, report_errors, require_shallow, require_usable
from mechuq.data.roles import Layout, Roles, find_layout, find_roles, response_column, source_column, warn_of_ignored
from mechuq.data.rows import habits_of, to_example, with_unique_ids
from mechuq.data.sources import HUB, read_records
from mechuq.errors import MechuqError

T = TypeVar("T")
_RowsOf = Callable[[Roles, Record], list[Record]]
LAYOUTS = [*logs.LAYOUTS, *benchmarks.LAYOUTS]
_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxdict = 200, 20


def read_examples(
    source: Any,
    *,
    context: bool | None = None,
    pairs: bool = False,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str = "utf-8-sig",
    templated: bool = False,
    requests: Any = None,
    to_check: bool = False,
) -> Examples:
    """Read questions, in the order of the source. A row that cannot be read gives an example with an `error`.

    Args:
        source: A CSV, TSV, JSON, JSONL, Parquet, Excel or Inspect file, which may be gzipped, or a folder of them; a
            DataFrame, a `datasets.Dataset` or a list of dicts; or a name: squad, squad2, halueval, triviaqa,
            hotpotqa, nq_open, svamp, mmlu, arc, arc_easy, gsm8k, truthfulqa, truthfulqa_mc or demo.
        context: Whether questions come with their passage. By default they do in SQuAD, HaluEval and your own data.
        pairs: Give HaluEval's right and hallucinated answers as two examples to score.
        split: A workbook's sheet, or a split on the hub, where the default is the one that is usually reported on.
        columns: Your names for columns, such as `{"question": "Frage"}`. With `""`, no column plays that part.
        encoding: Of a text file.
        templated: Take each question as the whole prompt, already in the model's format.
        requests: The input file of the batch whose output is the source.
        to_check: Read it as `check` does. The responses may then also be in a column such as `answer` or `summary`, and
            the sources in one such as `article`. A row without a question is a summary.
    """
    try:
        named = {role_of(role): name for role, name in (columns or {}).items()}
        name, records = _records(source, split, encoding, [name for name in named.values() if name], requests)
        whole = [record for record in records if not isinstance(record, BadRecord)]
        layout = find_layout(LAYOUTS, whole, named)
        if pairs and layout.name != "halueval":
            raise MechuqError("Only HaluEval has pairs of written answers: leave out the pairs option.")
        rows_of = partial(_rows, pairs=pairs, templated=templated, may_be_summary=to_check)
        roles = find_roles(whole, layout, _columns_to_check(whole, layout, named, rows_of) if to_check else named)
        used = roles.used()
        if not ("question" in used or "messages" in used or (to_check and "context" in used)):
            raise no_column("There is no question column", roles.found)

        is_hub_name = isinstance(source, str) and source.lower() in HUB and name.startswith(layout.name)
        examples = _examples(records, roles, name if is_hub_name else layout.name or name, rows_of)
        examples = _checked(with_unique_ids(examples), roles, context)
        if to_check and all(example.response is None for example in examples):
            raise no_column("The data has no responses to check in any usual column", roles.found)
    except MechuqError as error:
        if isinstance(source, str | os.PathLike):
            raise MechuqError(f"{source}: {error}") from error
        raise
    warn_of_ignored(roles, whole)
    return examples


read_responses = partial(read_examples, to_check=True)


def _columns_to_check(
    records: Sequence[Record], layout: Layout, named: Mapping[str, str], rows_of: _RowsOf
) -> dict[str, str]:
    """The user's columns, and those of the responses and the sources where their names are not the usual ones."""
    roles = find_roles(records, layout, {"answer": "", **named})
    first = _examples(records[: cells.LOOKED_AT], roles, "", rows_of)
    found: dict[str, str] = {}
    if "response" not in {*roles.used(), *named} and all(example.response is None for example in first):
        found |= response_column(roles, records)
    if "context" not in named:
        found |= source_column(roles, records, any(example.messages or example.templated for example in first))
    return {**found, **named}


def _records(
    source: Any, split: str | None, encoding: str, named: Sequence[str], requests: Any
) -> tuple[str, list[Record | BadRecord]]:
    """The data's name, and one record for each question: batches joined, articles opened up, and empty rows dropped."""
    name, given = read_records(source, split, encoding, named)
    if requests is not None:
        try:
            given = [*given, *read_records(requests, None, encoding, named)[1]]
        except MechuqError as error:
            raise MechuqError(f"Its requests, {requests!s:.200}: {error}") from error
    given = benchmarks.one_for_each_response(logs.join_batch(given, must_join=requests is not None))
    records = [one for number, record in enumerate(given, 1) for one in _tried(_questions_in, record, number, record)]
    errors = [record.error for record in records if isinstance(record, BadRecord)]
    if not records or 2 * len(errors) > len(records):
        raise MechuqError(errors[0] if errors else "The data has no questions.")
    return name, records


def _questions_in(record: Any) -> list[Record]:
    match record:
        case [{"messages": _} as request, reply, *_]:  # as the parallel script of OpenAI's cookbook saves them
            record = {"request": request, "response": reply if isinstance(reply, Mapping) else {"error": reply}}
        case list() if is_chat(record):
            record = {"messages": record}
    if not isinstance(record, Mapping):
        raise MechuqError(f'is {_BRIEF.repr(record):.60}, not a record such as {{"question": "..."}}')
    require_shallow(record)
    if "paragraphs" in record and "question" not in record:
        return list(benchmarks.squad_questions(record))
    is_empty = all(value is None or (isinstance(value, str) and not value.strip()) for value in record.values())
    return [] if is_empty else [record]


def _rows(roles: Roles, record: Record, pairs: bool, templated: bool, may_be_summary: bool) -> list[Record]:
    row = roles.row(record) | ({"templated": True} if templated else {})
    if may_be_summary and cells.is_blank(row.get("question")) and not cells.is_blank(row.get("context")):
        row["question"] = benchmarks.SUMMARISE
    return [{**row, **answer} for answer in benchmarks.halueval_pair(fold_keys(record))] if pairs else [row]


def _examples(records: Sequence[Record | BadRecord], roles: Roles, dataset: str, rows_of: _RowsOf) -> list[Example]:
    layout, id_columns = roles.layout, roles.used().get("id", [])
    rows = [
        (number, row)
        for number, record in enumerate(records, 1)
        for row in _tried(partial(rows_of, roles), record, number, record, id_columns)
    ]
    habits = habits_of(row for _, row in rows if not isinstance(row, BadRecord))
    examples = [
        read.as_example(dataset, layout.label_rule) if isinstance(read, BadRecord) else read
        for number, row in rows
        for read in _tried(
            lambda row: [to_example(row, dataset, layout, habits)], row, number, records[number - 1], id_columns
        )
    ]
    if layout.repeats:
        return list({(example.id, example.group, example.response): example for example in examples}.values())
    return examples


def _tried(
    step: Callable[[Any], list[T]], value: Any, number: int, record: Any, id_columns: Sequence[str] = ()
) -> Sequence[T | BadRecord]:
    """What a step makes of a value from a record, or else that record as a bad one, which later steps pass on."""
    if isinstance(value, BadRecord):
        return [value]
    try:
        with blaming(f"Record {number}"):
            return step(value)
    except MechuqError as error:
        ids = [record[column] for column in id_columns if isinstance(record.get(column), str | int)]
        return [BadRecord(str(error), _BRIEF.repr(record), str(ids[0]).strip() if ids else "")]


def _checked(examples: list[Example], roles: Roles, context: bool | None) -> Examples:
    """The examples with or without their passages, within the limits, and with a note of the columns read."""
    if context and not any(example.context for example in examples):
        raise MechuqError("Context was asked for, but this data has no passages.")
    if not (roles.layout.gives_context if context is None else context):
        examples = [replace(example, context=None) for example in examples]
        roles = replace(roles, dropped=[*roles.dropped, "context"])
    # Only now, since a passage that is withheld may be of any size.
    examples = [_within_limits(example, f"Question {number}") for number, example in enumerate(examples, 1)]
    report_errors(examples)
    used = roles.used()
    answers = {(example.response, example.correct) for example in examples if not example.error}
    if "response" in used and answers == {("", None)}:  # a label would show that a blank is meant
        raise MechuqError(
            f"The column {used['response'][0]!r} is blank in every row: remove it if the model is to answer, "
            "or name another as the response with the columns option."
        )
    names = {role: ", ".join(map(str, columns)) for role, columns in used.items()}
    return Examples(examples, names, map(str, roles.unread()))


def _within_limits(example: Example, subject: str) -> Example:
    try:
        require_usable(example, subject)
    except MechuqError as error:
        return BadRecord(str(error), example.question, example.id).as_example(example.dataset, example.label_rule)
    return example
