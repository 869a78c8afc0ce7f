"""Chats as logs keep them, in the form that Hugging Face's templates take."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from mechuq.data import cells
from mechuq.data.cells import as_json, filled, is_list, plain, unpacked
from mechuq.errors import MechuqError

Turn = dict[str, Any]

# Templates know few roles, and some leave out a turn of any other without a word.
ROLE_BY_NAME = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "ai", "bot", "model", "message"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response"], "tool"),
    "developer": "system",
}
LEAST_PASTED_WORDS = 40  # of a prompt that may hold a passage
SPEAKER_KEYS = ["role", "from", "type"]
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_DOCUMENTS = ("document", "search_result")
_UNSAID = ("thinking", "redacted_thinking", "reasoning", "mcp_list_tools")
_MEDIA = ("image", "audio", "video", "file")


def read_chat(turns: Any) -> list[Turn]:
    """A chat from OpenAI, Anthropic, Inspect, ShareGPT or RAGAS, with the same turns.

    Each turn has a `role` and a text as its `content`, which is empty where the log has null. Where they are given,
    it also has `tool_calls` with parsed arguments, `tool_call_id` and `name`. Reasoning is left out, and so are the
    documents that a user attached, which `documents_in` gives.
    """
    turns = unpacked(turns)
    if not is_list(turns) or not len(turns) or not all(isinstance(turn, Mapping) and _speaker(turn) for turn in turns):
        raise MechuqError("expected a list of messages, each with a role and its content")
    return [_turn(step) for turn in turns for step in (_steps(turn) if turn.get("role") else _item(turn))]


def chat_of(request: Mapping[str, Any]) -> Any:
    """A request's turns as they are written, after the system prompt that it keeps beside them."""
    turns = unpacked(request.get("input" if cells.is_blank(request.get("messages")) else "messages"), strict=False)
    if isinstance(turns, str):
        turns = [{"role": "user", "content": turns}]
    system = request.get("instructions") or request.get("system")
    return turns if cells.is_blank(system) or not is_list(turns) else [{"role": "system", "content": system}, *turns]


def documents_in(turns: Iterable[Mapping[str, Any]]) -> list[str]:
    """The texts of the documents that are attached to the user's turns of a chat."""
    parts = [part for turn in turns if _speaker(turn) == "user" for part in _parts(turn)]
    return [_document(part) for part in parts if _kind(part) in _DOCUMENTS]


def read_reply(items: Any) -> tuple[list[Turn], Turn]:
    """The tools that a server ran while it replied, as turns, and the assistant's message after them."""
    turns = read_chat(items)
    start = max((place for place, turn in enumerate(turns, 1) if turn["role"] == "tool"), default=0)
    said = "\n".join(turn["content"] for turn in turns[start:] if "tool_calls" not in turn or turn["content"])
    calls = [call for turn in turns[start:] for call in turn.get("tool_calls", [])]
    return turns[:start], {"role": "assistant", "content": said, "tool_calls": calls}


def read_answers(value: Any) -> list[str]:
    """One response, an assistant's message, or a list of either. Each is kept as it is, white space too."""
    if is_list(value) and len(value) and all(_kind(part) in (*TEXT_PARTS, *_UNSAID) for part in value):
        value = {"content": value}  # the parts of one message
    return [_answer(item) for item in (value if is_list(value) else [value])]


def is_chat(turns: Any) -> bool:
    """Whether a value is a list of turns in which a user speaks, and not some other list of records."""
    if not is_list(turns) or not all(isinstance(turn, Mapping) and _speaker(turn) for turn in turns):
        return False
    return any(_speaker(turn) in ("user", "human") and turn.keys() & {"content", "value"} for turn in turns)


def text_of(turn: Mapping[str, Any]) -> str:
    """A turn's text, with its parts on lines of their own. It is empty if the turn has none."""
    content = next((turn[key] for key in ("content", "value", "output", "refusal") if turn.get(key) is not None), "")
    if not is_list(content):
        return as_json(content) if isinstance(content, Mapping) else str(content)
    # Anthropic's API cuts a text wherever a citation starts or ends.
    is_cut = any(_kind(part) == "text" and not cells.is_blank(part.get("citations")) for part in _parts(turn))
    is_result = _role(turn) == "tool"
    return ("" if is_cut else "\n").join(_part_text(part, is_result) for part in content if _kind(part) not in _UNSAID)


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


def _role(turn: Mapping[str, Any]) -> str:
    speaker = _speaker(turn)
    return "tool" if speaker.endswith("_call_output") else ROLE_BY_NAME.get(speaker, speaker)


def _kind(part: Any) -> str:
    return str(part.get("type") or "") if isinstance(part, Mapping) else ""


def _parts(turn: Mapping[str, Any]) -> list[Any]:
    return list(turn["content"]) if is_list(turn.get("content")) else []


def _item(item: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The turns for one item of OpenAI's Responses, which holds both call and result of a tool that OpenAI ran."""
    kind, given = _kind(item), filled(item)
    if kind in _UNSAID:
        return []
    if kind == "function_call" or not kind.endswith("_call"):
        return _steps(item)
    asked = {key: given[key] for key in ("queries", "code", "input", "action") if key in given}
    call = {"name": kind.removesuffix("_call"), "arguments": asked, **given}
    calling = {"role": "assistant", "tool_calls": [call]}
    if "call_id" in given:  # the user's own tool, whose result is a later item
        return [calling]
    found = given.get("output", given.get("outputs"))
    if "results" in given:
        found = [cells.passage(result.get("text") or result) for result in given["results"]]
    if found is None:
        return []  # as for a search of the web, whose pages are not logged
    return [calling, {"role": "tool", "content": found, "tool_call_id": given.get("id")}]


def _steps(turn: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Anthropic's API keeps calls, their results and documents among the parts of a turn."""
    if not _parts(turn):
        return [turn]
    parts = _without_web_searches(_parts(turn))
    calls, results, rest, later = [], [], [], []
    for place, part in enumerate(parts):
        if _kind(part).endswith("tool_use"):
            calls.append({**part, "arguments": part.get("input")})
        elif _kind(part).endswith("tool_result"):
            results.append({"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")})
            if calls and len(results) == len(calls):  # the server ran them, and the turn goes on
                later = parts[place + 1 :]
                break
        elif _kind(part) not in _DOCUMENTS or _role(turn) != "user":
            rest.append(part)
    if len(rest) == len(_parts(turn)):
        return [turn]
    said = [{**turn, "content": rest, "tool_calls": calls}] if calls or rest else []
    if not calls:
        return [*results, *said]
    return [*said, *results, *(_steps({**turn, "content": later}) if later else [])]


def _without_web_searches(parts: list[Any]) -> list[Any]:
    """Their pages are logged encrypted. The words before one only announce it."""
    last = max((place for place, part in enumerate(parts, 1) if _kind(part) == "web_search_tool_result"), default=0)
    searches = {part["tool_use_id"] for part in parts if _kind(part) == "web_search_tool_result"}
    others = [part for part in parts[:last] if _kind(part).endswith(("tool_use", "tool_result"))]
    return [*(part for part in others if (part.get("tool_use_id") or part.get("id")) not in searches), *parts[last:]]


def _turn(given: Mapping[str, Any]) -> Turn:
    speaker = _speaker(given)
    if speaker == "function_call":  # the whole turn is the call, in ShareGPT and in OpenAI's Responses
        calls = given if "name" in given else unpacked(text_of(given))
        return {"role": "assistant", "content": "", "tool_calls": _calls(calls)}
    if given.get("audio"):
        raise MechuqError("the chat holds audio, and only text can be read")
    if not given.keys() & {"content", "value", "output", "refusal", "tool_calls", "function_call"}:
        raise MechuqError(f"a message of the role {speaker!r:.30} has no content")
    turn: Turn = {"role": _role(given), "content": text_of(given)}
    if calls := _calls(given.get("tool_calls")) or _calls(given.get("function_call")):
        turn["tool_calls"] = calls
    if call_id := given.get("tool_call_id") or given.get("call_id"):
        turn["tool_call_id"] = str(call_id)
    if given.get("name"):
        turn["name"] = str(given["name"])
    return turn


def _answer(value: Any) -> str:
    if isinstance(value, Mapping) and "text" not in value:
        turn = read_chat([{"role": "assistant", **value}])[-1]
        if turn["role"] != "assistant":
            raise MechuqError(f"expected the assistant's answer but found a message of the role {turn['role']!r:.30}")
        if "tool_calls" in turn and not turn["content"].strip():
            raise MechuqError("the assistant's last turn only calls a tool, so there is no answer to score")
        return turn["content"]
    said = value["text"] if isinstance(value, Mapping) else value
    return said if isinstance(said, str) else cells.text(said)


def _part_text(part: Any, is_result: bool = False) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        if is_result:
            return as_json(part)
        raise MechuqError(f"expected a part of a message but found {part!r:.60}")
    kind = _kind(part)
    if kind in TEXT_PARTS or part.keys() == {"text"}:
        return str(part.get(TEXT_PARTS.get(kind, "text")) or "")
    if kind == "search_result" or (kind == "document" and isinstance(part.get("source"), Mapping)):
        return _document(part)
    if kind and (not is_result or any(medium in kind for medium in _MEDIA)):
        raise MechuqError(f"the chat holds a part of the type {kind!r:.30}, and only text can be read")
    return cells.passage(part) or as_json(part)  # one of the records that a tool returned


def _document(part: Mapping[str, Any]) -> str:
    source = part["source"] if _kind(part) == "document" else part
    if _kind(source) not in ("text", "content", "search_result"):
        kind = source.get("media_type") or _kind(source)
        raise MechuqError(f"the chat holds a document of the type {kind!r:.30}, and only text can be read")
    said = source["data"] if _kind(source) == "text" else text_of(source)
    return ": ".join(cells.texts([part.get("title"), part.get("context"), said]))


def _calls(given: Any) -> list[dict[str, Any]]:
    if given is None:
        return []
    return [_call(call) for call in (given if is_list(given) else [given])]


def _call(given: Any) -> dict[str, Any]:
    function = (given.get("function") or given) if isinstance(given, Mapping) else None
    if isinstance(function, str):  # as Inspect writes it
        function = {**given, "name": function}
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
