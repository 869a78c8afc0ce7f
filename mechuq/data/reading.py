"""Reading a source in three steps: its records, rows whose columns have standard names, and examples."""

import os
import reprlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mechuq.data import benchmarks, cells, logs
from mechuq.data.chats import is_chat
from mechuq.data.columns import Record, fold_keys, listing, role_of
from mechuq.data.example import BadRecord, Example, Examples, blaming, report_errors, require_shallow, require_usable
from mechuq.data.roles import (
    LOOKED_AT,
    Layout,
    Roles,
    find_layout,
    find_roles,
    response_column,
    source_column,
    warn_of_ignored,
)
from mechuq.data.rows import habits_of, to_example, with_unique_ids
from mechuq.data.sources import HUB, read_records
from mechuq.errors import MechuqError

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
) -> Examples:
    """Read questions, in the order of the source. A row that cannot be read gives an example with an `error`.

    Args:
        source: A CSV, TSV, JSON, JSONL, Parquet, Excel or Inspect file, which may be gzipped, or a folder of them; a
            DataFrame, a `datasets.Dataset` or a list of dicts; or a name: squad, squad2, halueval, triviaqa,
            hotpotqa, nq_open, svamp, mmlu, arc, arc_easy, gsm8k, truthfulqa, truthfulqa_mc or demo.
        context: Whether questions come with their passage. By default they do in SQuAD, HaluEval and your own data.
        pairs: Give HaluEval's right and hallucinated answers as two examples to score.
        split: For a dataset from the hub. The default is the one that scores are usually reported on.
        columns: Your names for columns, such as `{"question": "Frage"}`. With `""`, no column plays that part.
        encoding: Of a text file.
        templated: Take each question as the whole prompt, already in the model's format.
        requests: The input file of the batch whose output is the source.
    """
    return _read(source, False, context, pairs, split, columns, encoding, templated, requests)


def read_responses(source: Any, **options: Any) -> Examples:
    """Read answers to check against their sources, with the options of `read_examples`.

    The responses may also be in a column such as `answer`, `output` or `summary`, and the sources in one such as
    `article` or `source`. Columns that could be either of two are refused. A row without a question is a summary.
    """
    return _read(source, True, **options)


def _read(
    source: Any,
    to_check: bool,
    context: bool | None = None,
    pairs: bool = False,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str = "utf-8-sig",
    templated: bool = False,
    requests: Any = None,
) -> Examples:
    try:
        named = {role_of(role): name for role, name in (columns or {}).items()}
        names = [name for name in named.values() if name]
        name, records = read_records(source, split, encoding, names)
        if requests is not None:
            records = [*records, *_requests(requests, encoding, names)]
        records = logs.join_batch(records, must_join=requests is not None)
        records = _question_records(benchmarks.one_for_each_response(records))
        whole = [record for record in records if not isinstance(record, BadRecord)]
        if 2 * len(whole) < len(records):
            raise MechuqError(next(record.error for record in records if isinstance(record, BadRecord)))

        layout = find_layout(LAYOUTS, whole, named)
        if pairs and layout.name != "halueval":
            raise MechuqError("Only HaluEval has pairs of written answers: leave out the pairs option.")
        roles = find_roles(whole, layout, _columns_to_check(whole, layout, named, pairs) if to_check else named)
        if roles.used().keys().isdisjoint({"question", "messages", *["context"] * to_check}):
            raise MechuqError(
                f"There is no question column, so name it with the columns option: {listing(roles.found)}."
            )

        is_hub_name = isinstance(source, str) and source.lower() in HUB and name.startswith(layout.name)
        dataset = name if is_hub_name else layout.name or name
        examples = _checked(_examples(records, roles, dataset, pairs, templated, to_check), roles, context)
        if to_check and all(example.response is None for example in examples):
            raise MechuqError(
                f"There are no responses to check, so name them with the columns option: {listing(roles.found)}."
            )
        warn_of_ignored(roles, whole)
    except MechuqError as error:
        if isinstance(source, str | os.PathLike):
            raise MechuqError(f"{source}: {error}") from error
        raise
    return examples


def _columns_to_check(
    records: Sequence[Record], layout: Layout, named: Mapping[str, str], pairs: bool
) -> dict[str, str]:
    """The user's columns, and those of the responses and the sources where their names are not the usual ones."""
    roles = find_roles(records, layout, {"answer": "", **named})
    first = _examples(records[:LOOKED_AT], replace(roles, dropped=[*roles.dropped, "id"]), "", pairs, False, True)
    found = {}
    if "response" not in {*roles.used(), *named} and all(example.response is None for example in first):
        found |= response_column(roles, records)
    if "context" not in named:
        found |= source_column(roles, records, any(example.messages or example.templated for example in first))
    return {**found, **named}


def _requests(source: Any, encoding: str, named: Sequence[str]) -> list[Any]:
    try:
        return read_records(source, None, encoding, named)[1]
    except MechuqError as error:
        raise MechuqError(f"Its requests, {source!s:.200}: {error}") from error


def _question_records(records: Sequence[Any]) -> list[Record | BadRecord]:
    """One record for each question: SQuAD's articles opened up, and empty rows dropped."""
    questions: list[Record | BadRecord] = []
    for number, record in enumerate(records, 1):
        try:
            with blaming(f"Record {number}"):
                questions += [record] if isinstance(record, BadRecord) else _questions_in(record)
        except MechuqError as error:
            questions.append(_bad(error, record))
    if not questions:
        raise MechuqError("The data has no questions.")
    return questions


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


def _examples(
    records: Sequence[Record | BadRecord], roles: Roles, dataset: str, pairs: bool, templated: bool, to_check: bool
) -> list[Example]:
    layout = roles.layout
    rows: list[tuple[int, Record | BadRecord]] = []
    for number, record in enumerate(records, 1):
        if isinstance(record, BadRecord):
            rows.append((number, record))
            continue
        try:
            with blaming(f"Record {number}"):
                row = roles.row(record) | ({"templated": True} if templated else {})
                if to_check and cells.is_blank(row.get("question")) and not cells.is_blank(row.get("context")):
                    row["question"] = benchmarks.SUMMARISE
                answers = benchmarks.halueval_pair(fold_keys(record)) if pairs else [{}]
                rows += [(number, {**row, **added}) for added in answers]
        except MechuqError as error:
            rows.append((number, _bad(error, record, roles)))

    habits = habits_of(row for _, row in rows if not isinstance(row, BadRecord))
    examples = []
    for number, read in rows:
        if not isinstance(read, BadRecord):
            try:
                with blaming(f"Record {number}"):
                    examples.append(to_example(read, dataset, layout, habits))
                continue
            except MechuqError as error:
                read = _bad(error, records[number - 1], roles)
        examples.append(read.as_example(dataset, layout.label_rule))
    if layout.repeats:
        examples = list({(example.id, example.group, example.response): example for example in examples}.values())
    return with_unique_ids(examples)


def _bad(error: MechuqError, record: Any, roles: Roles | None = None) -> BadRecord:
    ids = [record.get(column) for column in roles.used().get("id", [])] if roles else []
    given = next((str(value).strip() for value in ids if isinstance(value, str | int)), "")
    return BadRecord(str(error), _BRIEF.repr(record), given)


def _checked(examples: list[Example], roles: Roles, context: bool | None) -> Examples:
    """The examples with or without their passages, within the limits, and with a note of the columns read."""
    if context and not any(example.context for example in examples):
        raise MechuqError("Context was asked for, but this data has no passages.")
    used = roles.used()
    if not (roles.layout.gives_context if context is None else context):
        examples = [replace(example, context=None) for example in examples]
        used.pop("context", None)
    # Only now, since a passage that is withheld may be of any size.
    examples = [_within_limits(example, f"Question {number}") for number, example in enumerate(examples, 1)]
    report_errors(examples)
    if "response" in used and all(example.response == "" for example in examples if not example.error):
        warnings.warn(
            f"The column {used['response'][0]!r} is blank in every row, so every answer is empty and wrong: "
            "remove it if the model is to answer.",
            stacklevel=4,
        )
    read = {column for columns in used.values() for column in columns}
    return Examples(
        examples,
        {role: ", ".join(map(str, columns)) for role, columns in used.items()},
        [str(column) for column in roles.found if column not in read],
    )


def _within_limits(example: Example, subject: str) -> Example:
    try:
        require_usable(example, subject)
    except MechuqError as error:
        return BadRecord(str(error), example.question, example.id).as_example(example.dataset, example.label_rule)
    return example
