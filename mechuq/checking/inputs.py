"""What people pass to `check`, beyond what `read_examples` takes."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress

from mechuq.data import Examples
from mechuq.data.columns import spellings_of
from mechuq.errors import MechuqError

SOURCE_COLUMNS = (
    "context", "retrieval_context", "documents", "retrieved_docs", "docs", "chunks", "sources", "document", "article",
    "passage", "source",
)  # fmt: skip


def to_check(read: Callable[[dict[str, str]], Examples], named: Mapping[str, str]) -> tuple[Examples, list[str]]:
    """The examples of a file, and what to say of its columns. `read` takes names for them.

    A column named "answer" is elsewhere the reference, but is here what to check if there is nothing else. More names
    are known for the source, and a file of summaries needs no question.
    """
    columns, notes = dict(named), []
    with warnings.catch_warnings(action="ignore"):
        examples = _with_a_question(read, columns)
    answer = examples.columns_used.get("answer", "")
    if answer.casefold() == "answer" and all(example.response is None for example in examples):
        columns |= {"response": answer, "answer": ""}
        notes.append(f"Checking the column {answer!r}, since no other holds responses.")
    if not {"context", "messages"} & {*examples.columns_used, *columns}:
        if found := spellings_of(examples.columns_ignored, SOURCE_COLUMNS):
            columns["context"] = found[0]
            notes.append(f"Taking the column {found[0]!r} as the source.")
        elif examples.columns_ignored:
            notes.append("No column was read as the source: if one is, name it with --columns context=NAME.")
    return read(columns), notes


def _with_a_question(read: Callable[[dict[str, str]], Examples], columns: dict[str, str]) -> Examples:
    """Where there is none, the source stands in for it, and is added to `columns`."""
    try:
        return read(columns)
    except MechuqError:
        for name in [columns["context"]] if "context" in columns else SOURCE_COLUMNS:
            with suppress(MechuqError):
                examples = read(columns | {"question": name, "context": name})
                columns |= {"question": name, "context": name}
                return examples
        raise
