"""Chats as logs keep them, in the form that Hugging Face's templates take."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mechuq.data.written import is_list, plain, unpacked
from mechuq.errors import MechuqError

Turn = dict[str, Any]

# Templates know few roles, and some leave out a turn of any other without a word.
ROLE_BY_NAME = {
    **dict.fromkeys(["human"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "ai", "bot", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "function_call_output"], "tool"),
    **dict.fromkeys(["developer"], "system"),
}
LEAST_PASTED_WORDS = 40  # of a prompt that may hold a passage
SPEAKER_KEYS = ["role", "from", "type"]
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def read_chat(turns: Any) -> list[Turn]:
    """A chat from OpenAI, Anthropic, ShareGPT or RAGAS, with the same turns.

    Each turn has a `role` and a text as its `content`, which is empty where the log has null. Where they are given,
    it also has `tool_calls` with parsed arguments, `tool_call_id` and `name`.
    """
    turns = unpacked(turns)
    if not is_list(turns) or not len(turns) or not all(isinstance(turn, Mapping) and _speaker(turn) for turn in turns):
        raise MechuqError("expected a list of messages, each with a role and its content")
    return [_turn(part) for turn in turns for part in _without_tool_parts(turn)]


def is_chat(turns: Any) -> bool:
    """Whether a value is a list of turns in which a user speaks, and not some other list of records."""
    if not is_list(turns) or not all(isinstance(turn, Mapping) and _speaker(turn) for turn in turns):
        return False
    return any(_speaker(turn) in ("user", "human") and turn.keys() & {"content", "value"} for turn in turns)


def text_of(turn: Mapping[str, Any]) -> str:
    """A turn's text, with its parts on lines of their own. It is empty if the turn has none."""
    content = next((turn[key] for key in ("content", "value", "output", "refusal") if turn.get(key) is not None), "")
    if is_list(content):
        return "\n".join(map(_part_text, content))
    if isinstance(content, Mapping):  # a tool's result
        return json.dumps(plain(content), ensure_ascii=False)
    return str(content)


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """The tools that a chat may call, each as `{"type": "function", "function": {...}}`."""
    tools = unpacked(value)
    if tools is None or (isinstance(tools, str) and not tools.strip()):
        return None
    if not is_list(tools) or not all(isinstance(tool, Mapping) for tool in tools):
        raise MechuqError(f"expected a list of tools but found {value!r:.60}")
    return [_tool(_without_nulls(plain(tool))) for tool in tools] or None


def _speaker(turn: Mapping[str, Any]) -> str:
    return next((turn[key].strip().lower() for key in SPEAKER_KEYS if isinstance(turn.get(key), str)), "")


def _without_tool_parts(turn: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Anthropic's API keeps calls and their results among the parts of a turn."""
    parts = turn["content"] if is_list(turn.get("content")) else []
    kinds = [part.get("type") if isinstance(part, Mapping) else None for part in parts]
    if not {"tool_use", "tool_result"} & {*kinds}:
        return [turn]
    calls, results, rest = [], [], []
    for kind, part in zip(kinds, parts, strict=True):
        if kind == "tool_use":
            calls.append({**part, "arguments": part.get("input")})
        elif kind == "tool_result":
            results.append({"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")})
        else:
            rest.append(part)
    if not (calls or rest):
        return [*results]
    return [*results, {**turn, "content": rest, "tool_calls": calls}]


def _turn(given: Mapping[str, Any]) -> Turn:
    speaker = _speaker(given)
    if speaker == "function_call":  # the whole turn is the call, in ShareGPT and in OpenAI's Responses
        calls = given if "name" in given else unpacked(text_of(given))
        return {"role": "assistant", "content": "", "tool_calls": _calls(calls)}
    if given.get("audio"):
        raise MechuqError("the chat holds audio, and only text can be read")
    if not given.keys() & {"content", "value", "output", "refusal", "tool_calls", "function_call"}:
        raise MechuqError(f"a message of the role {speaker!r:.30} has no content")
    turn: Turn = {"role": ROLE_BY_NAME.get(speaker, speaker), "content": text_of(given)}
    if calls := _calls(given.get("tool_calls")) or _calls(given.get("function_call")):
        turn["tool_calls"] = calls
    if call_id := given.get("tool_call_id") or given.get("call_id"):
        turn["tool_call_id"] = str(call_id)
    if given.get("name"):
        turn["name"] = str(given["name"])
    return turn


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise MechuqError(f"expected a part of a message but found {part!r:.60}")
    if "type" not in part and "text" not in part:  # one of the records that a tool returned
        return json.dumps(plain(part), ensure_ascii=False)
    kind = part.get("type", "text")
    if kind not in TEXT_PARTS:
        raise MechuqError(f"the chat holds a part of the type {kind!r:.30}, and only text can be read")
    return str(part.get(TEXT_PARTS[kind]) or "")


def _calls(given: Any) -> list[dict[str, Any]]:
    if given is None:
        return []
    return [_call(call) for call in (given if is_list(given) else [given])]


def _call(given: Any) -> dict[str, Any]:
    function = (given.get("function") or given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise MechuqError(f"expected a tool call with a name but found {given!r:.60}")
    arguments = plain(function.get("arguments") or function.get("args") or {})
    if isinstance(arguments, str):
        with suppress(ValueError):  # a model may have written broken JSON, which is then part of the chat
            arguments = json.loads(arguments)
    call = {"type": "function", "function": {"name": str(function["name"]), "arguments": arguments}}
    call_id = given.get("call_id") or given.get("id")
    return {"id": str(call_id), **call} if call_id else call


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool or "name" not in tool:
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def _without_nulls(value: Any) -> Any:
    """Parquet gives every tool the parameters of all the others, as nulls."""
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(item) for key, item in value.items() if item is not None or key == "default"}
