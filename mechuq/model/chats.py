"""Chats as lists of messages: adding a context to one, and its tools as text where a template has no place for them."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jinja2 import TemplateError

from mechuq.data import Example
from mechuq.data.chats import text_of
from mechuq.errors import MechuqError
from mechuq.model.tasks import with_options

Message = dict[str, Any]
MARK = "\U000ffffd"  # stands in for a text, to show where a template puts it
Tools = list[dict[str, Any]] | None


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def completed(example: Example) -> list[Message]:
    """The example's chat. Its last user turn gains the context and the options, unless the chat holds them."""
    chat = list(example.messages or [])
    if not example.context and not example.choices:
        return chat
    last, said = _last_user_turn(chat), "\n".join(map(text_of, chat))
    asked = text_of(chat[last])
    if example.choices and not holds(said, example.choices):
        asked = with_options(asked, example.choices)
    if example.context and not holds(said, example.context.splitlines()):
        asked = f"Context: {example.context}\n\n{asked}"
    chat[last] = {**chat[last], "content": asked}
    return chat


def holds(text: str, parts: Sequence[str]) -> bool:
    """Whether every part is in the text, whatever its spacing."""
    spaced = " ".join(text.split())
    return all(" ".join(part.split()) in spaced for part in parts)


def require_held(example: Example) -> None:
    """A templated prompt has no place to put a context in."""
    if example.context and not holds(example.question, example.context.splitlines()):
        raise MechuqError(
            f"The templated prompt {example.question!r:.60} is used verbatim, and does not hold its context: "
            "put that in the prompt, or leave it out."
        )


def with_marked_context(example: Example) -> Example:
    context = example.context or ""
    if example.templated:
        return replace(example, question=example.question.replace(context, MARK, 1), context=None)
    if example.messages is None:
        return replace(example, context=MARK)
    chat = completed(example)
    for index in reversed(range(len(chat))):
        if context in (said := text_of(chat[index])):
            chat[index] = {**chat[index], "content": said.replace(context, MARK, 1)}
            break
    return replace(example, messages=chat, context=None, choices=None)


def with_marked_question(example: Example) -> Example:
    """The mark takes the place of the options too."""
    if example.messages is None:
        return replace(example, question=MARK, choices=None)
    chat = completed(example)
    last = _last_user_turn(chat)
    whole, own = text_of(chat[last]), text_of(completed(replace(example, context=None))[last])
    chat[last] = {**chat[last], "content": whole.removesuffix(own) + MARK}
    return replace(example, messages=chat, context=None, choices=None)


def _last_user_turn(chat: Sequence[Message]) -> int:
    return max((index for index, turn in enumerate(chat) if turn["role"] == "user"), default=len(chat) - 1)


class Version(NamedTuple):
    """One way to hand a chat to a template, with the names of the parts that it writes as plain text."""

    chat: list[Message]
    tools: Tools
    as_text: str = ""


def uses_tools(chat: Sequence[Message], tools: Tools) -> bool:
    return bool(tools) or any(turn.get("tool_calls") or turn["role"] == "tool" for turn in chat)


def versions(chat: Sequence[Message], tools: Tools) -> Iterator[Version]:
    """From the chat as it is to one that is plain text throughout, which any template can show."""
    yield Version(list(chat), tools)
    chat = _with_tools_as_text(chat, tools)
    if tools:
        yield Version(chat, None, "tools")
    chat = [_with_calls_as_text(turn) for turn in chat]
    yield Version(chat, None, "tools or their calls")
    yield Version(_with_results_as_text(chat), None, "tools, their calls or their results")


def is_shown(version: Version, render: Callable[[list[Message], Tools], str]) -> bool:
    """Whether a template writes every tool, call and result, tried on a chat of the same shape with marks in it."""
    marks: list[str] = []

    def mark() -> str:
        marks.append(f"mark{len(marks)}x")
        return marks[-1]

    def marked_call(call: dict[str, Any]) -> dict[str, Any]:
        function = {"name": mark(), "arguments": {"value": mark()}}
        return {**call, "function": function} if "function" in call else call | function

    def marked_turn(turn: Message) -> Message:
        calls = {"tool_calls": [*map(marked_call, turn["tool_calls"])]} if turn.get("tool_calls") else {}
        content = mark() if turn["role"] == "tool" else text_of(turn) and "text"
        return {**turn, **calls, "content": content}

    parameters = {"type": "object", "properties": {"value": {"type": "string", "description": "text"}}}
    tools = [
        {"type": "function", "function": {"name": mark(), "description": "text", "parameters": parameters}}
        for _ in version.tools or []
    ]
    try:
        rendered = render([marked_turn(turn) for turn in version.chat], tools or None)
    except (TemplateError, TypeError):
        return False
    return all(mark in rendered for mark in marks)


def _with_tools_as_text(chat: Sequence[Message], tools: Tools) -> list[Message]:
    if not tools:
        return list(chat)
    listing = "\n".join(["You can call these tools:", *map(_json, tools)])
    if chat[0]["role"] == "system":
        return [message("system", f"{text_of(chat[0])}\n\n{listing}"), *chat[1:]]
    return [message("system", listing), *chat]


def _with_calls_as_text(turn: Message) -> Message:
    calls = [f"Tool call: {_json(call.get('function', call))}" for call in turn.get("tool_calls") or []]
    others = {key: value for key, value in turn.items() if key != "tool_calls"}
    return others | {"content": "\n".join(filter(None, [text_of(turn), *calls]))}


def _with_results_as_text(chat: Sequence[Message]) -> list[Message]:
    """As a user's turns. Neighbours of one role are joined, since some templates insist that roles alternate."""
    joined: list[Message] = []
    for turn in chat:
        role, said = turn["role"], text_of(turn)
        if role == "tool":
            role, said = "user", f"Tool result: {said}"
        if joined and joined[-1]["role"] == role:
            said = f"{joined.pop()['content']}\n\n{said}"
        joined.append(message(role, said))
    return joined


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
