"""Logs of OpenAI's APIs and of vLLM, and ShareGPT's chats."""

from collections.abc import Mapping, Sequence
from typing import Any

from mechuq.data import cells
from mechuq.data.chats import is_chat, text_of
from mechuq.data.layouts.layout import Layout, Record
from mechuq.data.written import is_list, unpacked
from mechuq.errors import MechuqError

REQUEST_KEYS = ["request", "body", "requestbody"]
REPLY_KEYS = ["response", "responsebody", "completion", "output"]
_LOOKED_AT = 100  # records


def request_of(record: Record) -> Record | None:
    """The body of the request that a record with folded keys holds."""
    bodies = (_body(record.get(key)) for key in REQUEST_KEYS)
    return next((body for body in bodies if body.keys() & {"messages", "input", "prompt"}), None)


def _exchange(record: Record) -> Record:
    if failure := _failure(record):
        raise MechuqError(f"is a request that failed ({failure:.200})")
    row = {"id": record.get("customid"), **_asked(request_of(record) or {})}
    if replies := _replies(record):
        return {**row, "response": replies}
    given = [record[key] for key in REPLY_KEYS if key in record]
    if given and (given[0] is None or isinstance(given[0], Mapping)):
        raise MechuqError("is a request with no answer in its reply")
    return {**row, "response": given[0]} if given else row


def _asked(request: Record) -> Record:
    if "prompt" in request and "input" not in request:  # the older API, which applies no template
        return {"question": request["prompt"], "templated": True}
    if not request:
        return {}
    turns = request.get("messages") or request.get("input")
    if isinstance(turns, str):
        turns = [{"role": "user", "content": turns}]
    system = request.get("instructions") or request.get("system")
    return {"messages": _after(system, turns), "tools": request.get("tools") or request.get("functions")}


def _replies(record: Record) -> list[Any]:
    """The messages or texts in a reply: several where the request's `n` was above 1."""
    for body in [*(_body(record.get(key)) for key in REPLY_KEYS), record]:
        match body:
            case {"choices": [{"message": _} | {"text": _, "finish_reason": _} | {"text": _, "index": _}, *_]}:
                return [choice.get("message") or choice["text"] for choice in body["choices"]]
            case {"output": [{"type": "message" | "reasoning" | "function_call"}, *_]}:  # the Responses API
                said = "\n".join(text_of(item) for item in body["output"] if item["type"] == "message")
                calls = [item for item in body["output"] if item["type"] == "function_call"]
                return [{"content": said, "tool_calls": calls}]
    return []


def _failure(record: Record) -> str:
    reply = unpacked(record.get("response"), strict=False)
    reply = reply if isinstance(reply, Mapping) else {}
    errors = [record.get("error"), reply.get("error"), _body(reply).get("error")]
    if error := next((error for error in errors if not cells.is_blank(error) and error is not False), None):
        return str(error.get("message") or error if isinstance(error, Mapping) else error)
    status = cells.text(reply.get("status_code")).removesuffix(".0")
    return "" if status in ("", "200") else f"status {status}"


def _body(value: Any) -> Record:
    value = unpacked(value, strict=False)
    if isinstance(value, Mapping) and "body" in value:
        value = unpacked(value["body"], strict=False)
    return value if isinstance(value, Mapping) else {}


def _is_openai(records: Sequence[Record]) -> bool:
    def is_exchange(record: Record) -> bool:
        is_batch = "customid" in record and isinstance(record.get("response"), Mapping)
        return is_batch or bool(request_of(record) or _replies(record))

    return any(map(is_exchange, records[:_LOOKED_AT]))


def _after(system: Any, turns: Any) -> Any:
    """A chat, after the system prompt that was kept beside it."""
    turns = unpacked(turns)
    return turns if cells.is_blank(system) or not is_list(turns) else [{"role": "system", "content": system}, *turns]


def _sharegpt(record: Record) -> Record:
    return {"messages": _after(record.get("system"), record["conversations"])}


def _is_sharegpt(records: Sequence[Record]) -> bool:
    return any(is_chat(unpacked(record.get("conversations"), strict=False)) for record in records[:_LOOKED_AT])


def _vllm(record: Record) -> Record:
    outputs = unpacked(record["outputs"]) if "outputs" in record else record["generatedtext"]
    return {"question": record["prompt"], "templated": record.get("templated", True), "response": outputs}


def _is_vllm(records: Sequence[Record]) -> bool:
    match unpacked(records[0]["outputs"], strict=False):
        case [{"text": _}, *_]:
            return True
    return False


_OPENAI = {
    "messages": " ".join(REQUEST_KEYS),
    "response": " ".join([*REPLY_KEYS, "choices"]),
    "id": "customid",
}
_VLLM = {"question": "prompt", "response": "outputs generatedtext"}

LAYOUTS = [
    Layout("", "", _exchange, _OPENAI, _is_openai, is_open=True),
    Layout("", "conversations", _sharegpt, {"messages": "conversations system"}, _is_sharegpt, is_open=True),
    Layout("", "prompt outputs", _vllm, _VLLM, _is_vllm, is_open=True),
    Layout("", "prompt generatedtext", _vllm, _VLLM, is_open=True, gives_way=True),
]
