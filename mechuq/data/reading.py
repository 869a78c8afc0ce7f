"""`read_examples`: source -> records -> rows with standard columns -> examples."""

import os
import reprlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mechuq.data import batches
from mechuq.data.chats import is_chat
from mechuq.data.columns import role_of
from mechuq.data.example import Example, Examples
from mechuq.data.faults import BadRecord, blaming, report_errors
from mechuq.data.layouts import Record, find_layout, fold_keys
from mechuq.data.layouts.long_answers import one_for_each_response
from mechuq.data.layouts.questions import halueval_pair, squad_questions
from mechuq.data.leftovers import warn_of_ignored
from mechuq.data.limits import require_shallow, require_usable
from mechuq.data.roles import Roles, find_roles
from mechuq.data.rows import habits_of, to_example, with_unique_ids
from mechuq.data.sources import HUB, read_records
from mechuq.errors import MechuqError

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
        source: A CSV, TSV, JSON, JSONL, Parquet or Excel file, which may be gzipped, or a folder of them; a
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
    try:
        named = {role_of(role): name for role, name in (columns or {}).items()}
        names = [name for name in named.values() if name]
        name, records = read_records(source, split, encoding, names)
        if requests is not None:
            records = [*records, *_requests(requests, encoding, names)]
        records = _question_records(one_for_each_response(batches.joined(records, must_join=requests is not None)))
        roles = _roles(records, named)
        if pairs and roles.layout.name != "halueval":
            raise MechuqError("Only HaluEval has pairs of written answers: leave out the pairs option.")
        is_hub_name = isinstance(source, str) and source.lower() in HUB and name.startswith(roles.layout.name)
        dataset = name if is_hub_name else roles.layout.name or name
        return _checked(_examples(records, roles, dataset, pairs, templated), roles, context)
    except MechuqError as error:
        if isinstance(source, str | os.PathLike):
            raise type(error)(f"{source}: {error}") from error
        raise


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
        return list(squad_questions(record))
    is_empty = all(value is None or (isinstance(value, str) and not value.strip()) for value in record.values())
    return [] if is_empty else [record]


def _roles(records: Sequence[Record | BadRecord], named: Mapping[str, str]) -> Roles:
    whole = [record for record in records if not isinstance(record, BadRecord)]
    if 2 * len(whole) < len(records):
        raise MechuqError(next(record.error for record in records if isinstance(record, BadRecord)))
    return find_roles(whole, find_layout([fold_keys(record) for record in whole], named), named)


def _examples(
    records: Sequence[Record | BadRecord], roles: Roles, dataset: str, pairs: bool, templated: bool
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
                rows += [(number, {**row, **added}) for added in (halueval_pair(fold_keys(record)) if pairs else [{}])]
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
    """The examples with or without their passages, within the limits, and with a word on what was left out."""
    if context and not any(example.context for example in examples):
        raise MechuqError("Context was asked for, but this data has no passages.")
    used = roles.used()
    if not (roles.layout.gives_context if context is None else context):
        examples = [replace(example, context=None) for example in examples]
        used.pop("context", None)
    # Only now, since a passage that is withheld may be of any size.
    examples = [_within_limits(example, f"Question {number}") for number, example in enumerate(examples, 1)]
    report_errors(examples)
    warn_of_ignored(roles)
    if "response" in used and not any(example.response for example in examples):
        warnings.warn(
            f"The column {used['response'][0]!r} is blank in every row, so every answer is empty and wrong: "
            "remove it if the model is to answer.",
            stacklevel=3,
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
