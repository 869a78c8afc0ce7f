"""What people pass to `check`, beyond what `read_examples` takes."""

import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from numbers import Number
from typing import Any

from mechuq.data import Example, Examples, cells
from mechuq.data.columns import spellings_of
from mechuq.data.layouts.long_answers import SUMMARISE
from mechuq.data.limits import require_usable
from mechuq.data.roles import NoQuestionError
from mechuq.data.written import is_list, plain
from mechuq.errors import MechuqError
from mechuq.model.chats import lone_example

SOURCE_COLUMNS = (
    "context", "retrieval_context", "documents", "retrieved_docs", "docs", "chunks", "sources", "document", "article",
    "passage", "source",
)  # fmt: skip
_OF_A_RETRIEVER = {"text", "content", "contents", "page_content", "title", "id", "score", "metadata", "source", "url"}


def one_example(question: Any, answer: Any, context: Any) -> Example:
    """With a context and no question, the answer is taken for a summary."""
    source = "\n".join(filter(None, _passages(context)))
    is_blank = question is None or (isinstance(question, str) and not question.strip())
    example = lone_example(SUMMARISE if is_blank and source else question, source, answer)
    if not isinstance(example.response, str):
        raise MechuqError("There is no answer to check: give its text, or a chat that ends with it.")
    require_usable(example, "The question, with its answer and context,")
    return example


def _passages(context: Any) -> Iterator[str]:
    if isinstance(context, Mapping) and not context.keys() <= _OF_A_RETRIEVER:
        yield json.dumps(plain(context), ensure_ascii=False, default=str)
    elif context is None or isinstance(context, str | Number | Mapping):
        yield cells.passage(context)
    elif hasattr(context, "columns") and hasattr(context, "to_dict"):
        yield context.to_json(orient="records", date_format="iso", force_ascii=False)
    elif is_list(context) or isinstance(context, Iterator):
        yield from (text for item in context for text in _passages(item))
    elif isinstance(text := getattr(context, "page_content", getattr(context, "text", None)), str):
        yield text
    else:
        raise MechuqError(f"A context is a text, a list of passages or a record, not a {type(context).__name__}.")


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
    except NoQuestionError:
        for name in [columns["context"]] if "context" in columns else SOURCE_COLUMNS:
            with suppress(MechuqError):
                examples = read(columns | {"question": name, "context": name})
                columns |= {"question": name, "context": name}
                return examples
        raise
