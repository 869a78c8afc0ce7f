"""From a row whose columns have their standard names, or from a call's arguments, to an example."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from mechuq.data import cells
from mechuq.data.benchmarks import SUMMARISE
from mechuq.data.cells import read_spans, unpacked
from mechuq.data.chats import (
    LEAST_PASTED_WORDS,
    Turn,
    chat_of,
    documents_in,
    is_chat,
    read_answers,
    read_chat,
    read_tools,
    text_of,
)
from mechuq.data.choices import choose_reading, read_options, right_options
from mechuq.data.example import Example, require_usable, text_key
from mechuq.data.roles import Layout
from mechuq.errors import MechuqError

T = TypeVar("T")
Row = Mapping[str, Any]


@dataclass(frozen=True)
class Habits:
    """What only a whole table shows of how its answers are written.

    Attributes:
        reading: How they name an option: one of `choices.READINGS`.
        are_floats: Whether all are written as 7.0 and 7.5 are, as pandas writes a column of numbers with a gap.
    """

    reading: str
    are_floats: bool


def lone_example(
    question: str | Sequence[Turn] | Mapping[str, Any], context: Any = None, answer: str | None = None
) -> Example:
    """An example from a question, a chat, or a request with `messages`. Its context is read as a file's is."""
    if isinstance(question, str):
        if not question.strip():
            raise MechuqError("The question is empty.")
        return Example("", question.strip(), cells.passage(context) or None, response=answer)
    request = question if isinstance(question, Mapping) else {"messages": question}
    try:
        turns = chat_of(request)
        chat, documents = read_chat(turns), documents_in(turns)
    except MechuqError as error:
        raise MechuqError(f"A question is a text, or a list of messages with a role and a content: {error}") from error
    if chat and chat[-1]["role"] == "assistant":
        if answer is not None:
            raise MechuqError("The chat ends with the assistant's answer, so no other answer can be given.")
        if chat[-1].get("tool_calls"):
            raise MechuqError("The chat ends with a call of a tool, and not with an answer: add the tool's result.")
        answer = text_of(chat.pop())
    if not any(turn["role"] == "user" for turn in chat):
        raise MechuqError("The chat has no message from a user.")
    source = _context(request.get("documents") if context is None else context, documents)
    tools = read_tools(request.get("tools"))
    return Example("", _last_question(chat), source, messages=chat, response=answer, tools=tools)


def lone_response(question: Any, answer: str | None, context: Any) -> Example:
    """As `lone_example`, for an answer to check. With a context and no question, the answer is taken for a summary."""
    source = cells.passage(context) or None
    example = lone_example(SUMMARISE if source and cells.is_blank(question) else question, source, answer)
    if not isinstance(example.response, str):
        raise MechuqError("There is no answer to check: give its text, or a chat that ends with it.")
    require_usable(example, "The question, with its answer and context,")
    return example


def habits_of(rows: Iterable[Row]) -> Habits:
    questions, references = [], []
    for row in rows:
        with suppress(MechuqError):  # the row gets its error later
            if options := read_options(row.get("choices")):
                questions.append((row.get("answer"), options))
            else:
                references += cells.answers(row.get("answer"))
    are_floats = all(re.fullmatch(r"-?\d+\.(0|\d*[1-9])", reference) for reference in references)
    return Habits(choose_reading(questions), are_floats)


def to_example(row: Row, dataset: str, layout: Layout, habits: Habits) -> Example:
    """The example in a row. Its id is empty if the row gives none."""
    messages, documents = _chat_in(row)
    messages, given = _split_responses(messages, row)
    responses = [response.strip() for response in given]
    templated = not messages and bool(_cell(row, "templated", cells.truth))
    question = _last_question(messages) if messages else _cell(row, "question", cells.text)
    if not question:
        raise MechuqError("has no question")
    correct = _cell(row, "correct", cells.truth)
    if correct is not None and not responses:
        raise MechuqError("has a 'correct' label but no 'response' for it to describe ('answer' is the reference)")
    spans = _cell(row, "spans", partial(read_spans, response=given[0])) if given else None
    context = _cell(row, "context", partial(_context, documents=documents))
    answerable = _cell(row, "answerable", cells.truth) is not False
    return Example(
        id=_cell(row, "id", cells.text),
        question=str(row["question"]) if templated else question,  # a template's last line break is part of it
        context=context,
        group=_cell(row, "group", cells.text) or (_source_key(messages) if spans is not None and not context else ""),
        response=responses[0] if responses else None,
        messages=messages,
        correct=correct if correct is not None or spans is None else not spans,
        answerable=answerable,
        dataset=dataset,
        wrong_references=_cell(row, "wrong_answers", cells.answers),
        tools=_cell(row, "tools", read_tools),
        templated=templated,
        samples=[*responses[1:], *_cell(row, "samples", _samples)] or None,
        spans=spans,
        writer=_cell(row, "writer", cells.text) or None,
        response_lead=given[0].removesuffix(given[0].lstrip()) if any(responses[:1]) else "",
        **_task_fields(row if answerable else {**row, "answer": None}, layout, habits),
    )


def with_unique_ids(examples: Sequence[Example]) -> list[Example]:
    """Give each example without an id one made from its content, so that ids survive a reordering of the file."""
    seen: Counter[str] = Counter()
    identified = list(examples)
    # Bad rows come last, so that one never takes the id of a good one.
    for place, example in sorted(enumerate(examples), key=lambda pair: bool(pair[1].error)):
        key = example.id or _content_key(example)
        seen[key] += 1
        if example.id and seen[key] > 1 and not example.error:
            raise MechuqError(f"The id {key!r} is used more than once: make the ids unique, or remove their column.")
        if not example.id or seen[key] > 1:
            identified[place] = replace(example, id=key if seen[key] == 1 else f"{key}-{seen[key]}")
    return identified


def _cell(row: Row, role: str, read: Callable[[Any], T]) -> T:
    try:
        return read(row.get(role))
    except MechuqError as error:
        raise MechuqError(f"has a bad {role!r} value: {error}") from error


def _chat(turns: Any) -> tuple[list[Turn], list[str]]:
    """A chat's turns, and the documents that are attached to them."""
    turns = unpacked(turns)
    return ([], []) if cells.is_blank(turns) else (read_chat(turns), documents_in(turns))


def _context(value: Any, documents: Sequence[str]) -> str | None:
    return "\n".join(cells.texts([cells.passage(value), *documents])) or None


def _samples(value: Any) -> list[str]:
    return [] if cells.is_blank(value) else [response.strip() for response in read_answers(unpacked(value))]


def _chat_in(row: Row) -> tuple[list[Turn] | None, list[str]]:
    """A row's chat, with its system prompt and a server's `steps` where those are kept apart, and its documents."""
    turns, documents = _cell(row, "messages", _chat)
    if not turns and is_chat(unpacked(row.get("question"), strict=False)):
        turns, documents = _cell(row, "question", _chat)
    system = [] if cells.is_blank(row.get("system")) else [{"role": "system", "content": row["system"]}]
    steps = row.get("steps") or []
    if not turns and (system or steps):
        turns = [{"role": "user", "content": _cell(row, "question", cells.text)}]
    if system and turns[0]["role"] != "system":
        turns = [*read_chat(system), *turns]
    return [*turns, *steps] or None, documents


def _split_responses(messages: list[Turn] | None, row: Row) -> tuple[list[Turn] | None, list[str]]:
    """A chat up to the answer that it asks for, and the answers that were given."""
    responses = (_cell(row, "response", read_answers) or [""]) if "response" in row else []
    if not messages or messages[-1]["role"] in ("user", "tool"):
        return messages, responses
    *earlier, last = messages
    if last["role"] != "assistant":
        raise MechuqError(f"has a chat that ends with a {last['role']!r:.30} turn, not a user's, tool's or assistant's")
    said = _cell({"messages": last}, "messages", read_answers)
    if any(map(str.strip, responses)) and responses[0].strip() != said[0].strip():
        raise MechuqError("has one answer in its chat's last turn and another in 'response': keep one of them")
    if not earlier:
        raise MechuqError("has a chat with no message from the user")
    return earlier, [*said, *responses[1:]]


def _last_question(messages: Sequence[Mapping[str, Any]]) -> str:
    return next((text_of(turn).strip() for turn in reversed(messages) if turn["role"] == "user"), "")


def _source_key(messages: Sequence[Mapping[str, Any]] | None) -> str:
    """Chats with the same tool results, or else the same passage before their question, belong in one fold."""
    results = [text_of(turn) for turn in messages or [] if turn["role"] == "tool"]
    before = " ".join(text_of(turn) for turn in (messages or [])[:-1] if turn["role"] != "assistant")
    pasted = before if len(before.split()) >= LEAST_PASTED_WORDS else ""
    source = " ".join(results) or pasted
    return text_key(source) if source else ""


def _task_fields(row: Row, layout: Layout, habits: Habits) -> dict[str, Any]:
    """The references, and the task and rule that options or a worked solution call for."""
    if options := _cell(row, "choices", read_options):
        right = _cell(row, "answer", lambda cell: right_options(cell, options, habits.reading))
        return {"references": right, "choices": options, "task": "choice", "label_rule": "choice"}
    references = _cell(row, "answer", cells.answers)
    if len(references) == 1 and (worked := cells.worked_answer(references[0])):
        return {"references": [worked[1]], "solution": worked[0] or None, "task": "reasoning", "label_rule": "numeric"}
    if layout.is_open:  # among other texts, 2.0 may be a version, while 1969.0 is not
        whole = r"-?\d+\.0" if habits.are_floats else r"-?\d{3,}\.0"
        references = cells.texts(text[:-2] if re.fullmatch(whole, text) else text for text in references)
    return {"references": references, "task": layout.task, "label_rule": layout.label_rule}


def _content_key(example: Example) -> str:
    content = [example.question, example.context, sorted(example.references), example.response, example.messages]
    added = [part for part in (example.choices, example.tools) if part]  # only where given, so that other ids stay
    return text_key(json.dumps([*content, example.correct, example.group, *added], default=str))
