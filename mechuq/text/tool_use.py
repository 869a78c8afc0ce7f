"""Tools, their calls and their results, for templates that have no place for some of them."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jinja2 import TemplateError

from mechuq.data.chats import text_of
from mechuq.text.chats import Message, message

Tools = list[dict[str, Any]] | None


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
