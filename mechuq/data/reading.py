"""`read_examples`: source -> records -> rows with standard columns -> examples."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mechuq.data.columns import USUAL_NAMES, assign_roles, listing
from mechuq.data.example import Example, Examples
from mechuq.data.layouts import Layout, Record, find_layout, fold_keys, halueval_pair, squad_questions
from mechuq.data.limits import require_shallow, require_usable
from mechuq.data.rows import to_example, with_unique_ids
from mechuq.data.sources import read_records
from mechuq.errors import MechuqError

# Columns that a user may add to a public dataset's records.
ADDED_ROLES = ["response", "correct", "group"]


def read_examples(
    source: Any,
    *,
    context: bool | None = None,
    pairs: bool = False,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str = "utf-8-sig",
    templated: bool = False,
) -> Examples:
    """Read questions, in the order of the source.

    Args:
        source: A CSV, TSV, JSON, JSONL or Parquet file, a DataFrame, a `datasets.Dataset`, a list of dicts, or a
            name: squad, squad2, halueval, triviaqa, hotpotqa, nq_open, svamp or demo.
        context: Whether questions come with their passage. By default they do in SQuAD, HaluEval and your own data.
        pairs: Give HaluEval's right and hallucinated answers as two examples to score.
        split: For a dataset from the hub. The default is its validation split, or all of it where it has none.
        columns: Your names for columns, such as `{"question": "Frage"}`.
        encoding: Of a text file.
        templated: Take each question as the whole prompt, already in the model's format.
    """
    columns = columns or {}
    try:
        name, records = read_records(source, split, encoding, columns.values())
        examples = _examples(_question_records(records), name, context, pairs, columns)
        examples[:] = [replace(example, templated=templated) for example in examples]
        return examples
    except MechuqError as error:
        if isinstance(source, str | os.PathLike):
            raise MechuqError(f"{source}: {error}") from error
        raise


def _examples(
    records: Sequence[Record], name: str, context: bool | None, pairs: bool, columns: Mapping[str, str]
) -> Examples:
    folded_records = [fold_keys(record) for record in records]
    with _blaming("The data"):
        known = find_layout(folded_records)
    layout = known or Layout(name, "", lambda record: {}, gives_context=True)
    if pairs and (known is None or known.name != "halueval"):
        raise MechuqError("Only HaluEval has pairs of written answers: leave out the pairs option.")

    found = list(dict.fromkeys(column for record in records for column in record))
    roles = assign_roles(found, columns, ADDED_ROLES if known else USUAL_NAMES)
    if not known and not {"question", "messages"} & roles.keys():
        raise MechuqError(f"There is no question column, so name it with the columns option: {listing(found)}.")

    examples = []
    for number, (record, folded_record) in enumerate(zip(records, folded_records, strict=True), 1):
        with _blaming(f"Record {number}"):
            row = {**layout.read(folded_record), **_picked(record, roles)}
            for added in halueval_pair(folded_record) if pairs else [{}]:
                examples.append(to_example({**row, **added}, layout.name, layout.label_rule))
    if layout.repeats_questions:
        examples = list({(example.id, example.response): example for example in examples}.values())
    examples = _with_context(with_unique_ids(examples), context, layout.gives_context)
    for number, example in enumerate(examples, 1):  # only now, since a passage that is withheld may be of any size
        require_usable(example, f"Question {number}")
    used = {role: spellings[0] for role, spellings in roles.items()}
    return Examples(examples, used, [] if known else [column for column in found if column not in used.values()])


def _question_records(records: Sequence[Any]) -> list[Record]:
    """One record for each question: SQuAD's articles opened up, and empty rows dropped."""
    questions: list[Record] = []
    for number, record in enumerate(records, 1):
        with _blaming(f"Record {number}"):
            if not isinstance(record, Mapping):
                raise MechuqError(f'is {record!r:.60}, not a record such as {{"question": "..."}}')
            require_shallow(record)
            if "paragraphs" in record and "question" not in record:
                questions.extend(squad_questions(record))
            elif not all(value is None or (isinstance(value, str) and not value.strip()) for value in record.values()):
                questions.append(record)
    if not questions:
        raise MechuqError("The data has no questions.")
    return questions


def _picked(record: Record, roles: Mapping[str, Sequence[str]]) -> Record:
    """The record's value for each role that it has a column for."""
    row = {}
    for role, spellings in roles.items():
        present = [column for column in spellings if column in record]
        if len(present) > 1:
            raise MechuqError(f"has the {role} in both {present[0]!r} and {present[1]!r}: name one with columns")
        if present:
            row[role] = record[present[0]]
    return row


def _with_context(examples: list[Example], asked: bool | None, by_default: bool) -> list[Example]:
    if asked and not any(example.context for example in examples):
        raise MechuqError("Context was asked for, but this data has no passages.")
    if asked or (asked is None and by_default):
        return examples
    return [replace(example, context=None) for example in examples]


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    """Say where a fault is, and turn a reader's stumble on a malformed record into a message."""
    try:
        yield
    except MechuqError as error:
        raise MechuqError(f"{subject} {error}.") from error
    except KeyError as error:
        raise MechuqError(f"{subject} lacks the field {error}.") from error
    except (AttributeError, RecursionError, SyntaxError, TypeError, ValueError) as error:
        raise MechuqError(f"{subject} is malformed ({error}).") from error
