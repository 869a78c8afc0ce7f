"""The layouts of other tools' logs: OpenAI, Anthropic, vLLM, ShareGPT, DeepEval, Inspect and lm-evaluation-harness.

- OpenAI: a fine-tuning file, or `request` or `messages` with `response`, of Chat Completions, Responses or Completions.
  Choices after the first are `samples`, and a failed request is a bad row. File searches, MCP calls and code that the
  server ran become tool turns.
- Anthropic's Messages: the same. Text documents and search results in a user's turn are the context, and an answer that
  citations cut into blocks is joined again.
- A batch of OpenAI, Anthropic or vLLM: the output is joined with its input by `custom_id`, which becomes the id. Both
  may be in one file. A request with no output is a bad row.
- vLLM: `prompt` as templated, with `outputs` or `generated_text`. Outputs after the first are `samples`.
- ShareGPT: `conversations`, `system` and `tools`, with `function_call` and `observation` turns.
- RAGAS: `user_input`, `response`, `retrieved_contexts` and `reference`. In older tables, with `contexts` and
  `ground_truth`, `answer` is the response.
- DeepEval: saved datasets and test runs. The context is `retrieval_context` and the tools' outputs, or else `context`.
- Inspect, `.eval` or `.json`: `messages`, `target` and `choices`. A second epoch of sample `7` has the id `7_epoch_2`.
- The harness: the templated prompt, the target and the unfiltered response, once for all filters. In multiple choice,
  the response is the option with the highest log-likelihood.

In every chat, the role `developer` is `system`, and text parts are joined by line breaks.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from mechuq.data import cells
from mechuq.data.cells import LOOKED_AT, filled, is_list, unpacked
from mechuq.data.chats import chat_of, is_chat, read_reply
from mechuq.data.choices import Place, read_options
from mechuq.data.columns import KNOWN, Record, fold_keys
from mechuq.data.example import MOST_OPTIONS, option_letter
from mechuq.data.roles import Layout
from mechuq.errors import MechuqError

REQUEST_KEYS = ["request", "body", "requestbody"]
REPLY_KEYS = ["response", "responsebody", "completion", "output"]
_ITEMS = ("message", "reasoning", "_call", "mcp_list_tools")
_LETTERS = [option_letter(place) for place in range(MOST_OPTIONS)]


def join_batch(records: Sequence[Any], must_join: bool = False) -> Sequence[Any]:
    """A batch's output, each line joined with its request by `custom_id`. Other records are returned as they are."""
    outputs = [record for record in records if _is_output(record)]
    if not outputs:
        if must_join:
            raise MechuqError("This is not the output of a batch: leave out the requests option.")
        return records
    inputs = {_custom_id(record): record for record in records if _custom_id(record) and not _is_output(record)}
    answered = {_custom_id(record) for record in outputs}
    if answered.isdisjoint(inputs):
        raise MechuqError(
            "A batch's output holds no prompts, and no request has the custom_id of any of its lines: "
            "give the batch's input file with the requests option, or put the lines of both in one file."
        )
    whole = []
    for record in records:
        key = _custom_id(record)
        if _is_output(record):
            whole.append({**inputs.get(key, {"error": "the batch's input has no line for it"}), **filled(record)})
        elif key not in answered:
            whole.append({**record, "error": "the batch's output has no line for it"} if key else record)
    return whole


def _request_of(record: Record) -> Record | None:
    """The body of the request that a record with folded keys holds."""
    bodies = (_body(record.get(key)) for key in ([*REQUEST_KEYS, "params"] if "customid" in record else REQUEST_KEYS))
    return next((body for body in bodies if body.keys() & {"messages", "input", "prompt"}), None)


def _exchange(record: Record) -> Record:
    if failure := _failure(record):
        raise MechuqError(f"is a request that failed ({failure:.200})")
    row = {"id": record.get("customid"), **_asked(_request_of(record) or {})}
    if reply := _reply(record):
        return {"system": record.get("instructions"), **row, **reply}
    given = [record[key] for key in REPLY_KEYS if key in record]
    if given and (given[0] is None or isinstance(given[0], Mapping)):
        raise MechuqError("is a request with no answer in its reply")
    return {**row, "response": given[0]} if given else row


def _asked(request: Record) -> Record:
    if "prompt" in request and "input" not in request:  # the older API, which applies no template
        return {"question": request["prompt"], "templated": True}
    tools = request.get("tools") or request.get("functions")
    return {"messages": chat_of(request), "tools": tools, "context": request.get("documents")} if request else {}


def _reply(record: Record) -> Record:
    """The responses in a reply, several where the request's `n` was above 1, and the server's steps before them."""
    for body in [*(_body(record.get(key)) for key in REPLY_KEYS), _body(record.get("result")).get("message"), record]:
        match body:
            case {"choices": [{"message": _} | {"text": _, "finish_reason": _} | {"text": _, "index": _}, *_] as said}:
                return {"response": [choice.get("message") or choice["text"] for choice in said]}
            case {"output": [{"type": str(kind)}, *_] as items} if kind.endswith(_ITEMS):  # OpenAI's Responses
                steps, message = read_reply(items)
            case {"type": "message", "role": "assistant", "content": content}:  # Anthropic's Messages
                steps, message = read_reply([{"role": "assistant", "content": content}])
            case _:
                continue
        return {"steps": steps, "response": [message]}
    return {}


def _failure(record: Record) -> str:
    reply = unpacked(record.get("response"), strict=False)
    reply = reply if isinstance(reply, Mapping) else {}
    errors = [record.get("error"), reply.get("error"), _body(reply).get("error")]
    match record.get("result"):  # in Anthropic's batches
        case {"type": "errored" | "canceled" | "expired" as state}:
            errors.append(_body(record["result"].get("error")).get("error") or state)
    if error := next((error for error in errors if not cells.is_blank(error) and error is not False), None):
        return str(error.get("message") or error if isinstance(error, Mapping) else error)
    status = cells.text(reply.get("status_code")).removesuffix(".0")
    return "" if status in ("", "200") else f"status {status}"


def _body(value: Any) -> Record:
    value = unpacked(value, strict=False)
    if isinstance(value, Mapping) and "body" in value:
        value = unpacked(value["body"], strict=False)
    return value if isinstance(value, Mapping) else {}


def _are_exchanges(records: Sequence[Record]) -> bool:
    def is_exchange(record: Record) -> bool:
        is_batch = "customid" in record and isinstance(record.get("response"), Mapping)
        try:
            return is_batch or bool(_request_of(record) or _reply(record))
        except MechuqError:  # a reply that cannot be read, which spoils only its own row
            return True

    return any(map(is_exchange, records[:LOOKED_AT]))


def _is_anthropic_batch(records: Sequence[Record]) -> bool:
    return "messages" in _body(records[0]["params"])


def _sharegpt(record: Record) -> Record:
    return {"messages": chat_of({"system": record.get("system"), "messages": unpacked(record["conversations"])})}


def _is_sharegpt(records: Sequence[Record]) -> bool:
    return any(is_chat(unpacked(record.get("conversations"), strict=False)) for record in records[:LOOKED_AT])


def _vllm(record: Record) -> Record:
    outputs = unpacked(record["outputs"]) if "outputs" in record else record["generatedtext"]
    return {"question": record["prompt"], "templated": record.get("templated", True), "response": outputs}


def _is_vllm(records: Sequence[Record]) -> bool:
    match unpacked(records[0]["outputs"], strict=False):
        case [{"text": _}, *_]:
            return True
    return False


def _deepeval(record: Record) -> Record:
    """`retrieval_context` is what the system saw, and `context` what it should have seen."""
    turns = unpacked(record.get("turns")) or []
    seen: list[Any] = []
    for step in [record, *map(fold_keys, turns)]:
        calls = unpacked(step.get("toolscalled")) or []
        seen += [cells.passage(step.get("retrievalcontext"))]
        seen += [{call["name"]: call["output"]} for call in calls if isinstance(call, Mapping) and call.get("output")]
    row = {"messages": turns} if turns else {"question": record["input"], "answer": record.get("expectedoutput")}
    response = {} if cells.is_blank(record.get("actualoutput")) else {"response": record["actualoutput"]}
    return {**row, **response, "context": cells.passage(seen) or record.get("context")}


def _is_deepeval(records: Sequence[Record]) -> bool:
    return any(
        ("input" in record and record.keys() & {"actualoutput", "retrievalcontext"})
        or is_chat(unpacked(record.get("turns"), strict=False))
        for record in records[:LOOKED_AT]
    )


def _inspect(record: Record) -> Record:
    if failure := _failure(record):
        raise MechuqError(f"is a sample that failed ({failure:.200})")
    attachments = record.get("attachments") or _body(record.get("transcript")).get("content") or {}
    messages, epoch = _attached(record["messages"], attachments), cells.text(record["epoch"])
    key = cells.text(record["id"]) + ("" if epoch == "1" else f"_epoch_{epoch}")
    row = {"id": key, "messages": messages, "answer": record["target"], "choices": record.get("choices")}
    if messages and messages[-1]["role"] == "assistant":
        return row
    if reply := _reply({"output": _attached(record["output"], attachments)}):
        return {**row, **reply}
    raise MechuqError("is a sample with no answer")


def _attached(value: Any, attachments: Record) -> Any:
    """Inspect stores a long text once, and refers to it by its hash."""
    if isinstance(value, str) and value.startswith(("attachment://", "tc://")):
        return attachments.get(value.partition("://")[2], value)
    if isinstance(value, Mapping):
        return {key: _attached(item, attachments) for key, item in value.items()}
    return [_attached(item, attachments) for item in value] if is_list(value) else value


def _custom_id(record: Any) -> str:
    return str(record.get("custom_id") or "") if isinstance(record, Mapping) else ""


def _is_output(record: Any) -> bool:
    if not _custom_id(record):
        return False
    keys = fold_keys(filled(record)).keys()
    has_prompt = any(key in REQUEST_KEYS or KNOWN.get(key) in ("question", "messages") for key in keys)
    return not has_prompt and any(isinstance(record.get(key), Mapping) for key in ("response", "error", "result"))


def _harness(record: Record) -> Record:
    # Each request is a prompt and one more argument. Older versions write them as lists.
    requests = [_values(request) for request in _values(record["arguments"])]
    prompt = requests[0][0]
    doc = record["doc"] if isinstance(record.get("doc"), Mapping) else {}
    row = {"id": record["docid"], **_prompt(prompt)}
    if not is_list(record["resps"][0][0]):
        return {**row, **_reference(record["target"], doc), "response": record["resps"][0]}
    # Mutual information scores each option a second time, after no prompt.
    scored = [(ask[1], reply[0][0]) for ask, reply in zip(requests, record["resps"], strict=True) if ask[0] == prompt]
    return {**row, **_likeliest(scored, record["target"], doc)}


def _prompt(prompt: Any) -> Record:
    """A chat API's prompt is logged as JSON. Any other is the very text that the model read."""
    (prompt,) = prompt if is_list(prompt) and not is_chat(prompt) else [prompt]
    return {"messages": prompt} if is_chat(unpacked(prompt, strict=False)) else {"question": prompt, "templated": True}


def _reference(target: Any, doc: Record) -> Record:
    solution = doc.get("answer")
    if isinstance(solution, str) and cells.worked_answer(solution.strip()):
        return {"answer": solution}
    letter = target.strip("() ") if isinstance(target, str) else ""
    options = _doc_options(doc) if letter in _LETTERS else []
    return {"choices": options, "answer": Place(_LETTERS.index(letter))} if options else {"answer": target}


def _likeliest(scored: list[tuple[str, Any]], target: Any, doc: Record) -> Record:
    """The response is the continuation with the highest log-likelihood, as for the harness's `acc`."""
    if len(scored) < 2:
        raise MechuqError("scores a given text, and holds neither a written answer nor options after one prompt")
    options = [cells.text(continuation) for continuation, _ in scored]
    chosen = max(range(len(scored)), key=lambda place: float(scored[place][1]))
    right = [Place(name) if name.isdecimal() and int(name) < len(options) else name for name in cells.answers(target)]
    several = doc.get("mc2_targets") or {}
    if cells.texts(several.get("choices", [])) == cells.texts(options):  # TruthfulQA's mc2, whose target is always 0
        right = [Place(place) for place, label in enumerate(several["labels"]) if cells.truth(label)]
    are_letters = [option.strip("()") for option in options] == _LETTERS[: len(options)]
    texts = _doc_options(doc) if are_letters else []
    return {"choices": texts if len(texts) == len(options) else options, "answer": right, "response": options[chosen]}


def _doc_options(doc: Record) -> list[str]:
    given = doc.get("choices") or doc.get("options")
    return (read_options(given) or []) if isinstance(given, list | Mapping) else []


def _values(arguments: Any) -> list[Any]:
    return list(arguments.values() if isinstance(arguments, Mapping) else arguments)


_HARNESS = {"question": "arguments", "answer": "target doc", "response": "resps", "id": "docid"}
_INSPECT = {"messages": "messages input", "answer": "target", "response": "output", "choices": "choices", "id": "id"}
_EXCHANGE = {"messages": " ".join(REQUEST_KEYS), "response": " ".join([*REPLY_KEYS, "choices"]), "id": "customid"}
_BATCH = {"messages": "params", "response": "result", "id": "customid"}
_DEEPEVAL = {
    "question": "input",
    "messages": "turns",
    "answer": "expectedoutput",
    "response": "actualoutput",
    "context": "retrievalcontext toolscalled context",
}
_VLLM = {"question": "prompt", "response": "outputs generatedtext"}

LAYOUTS = [
    Layout("", "docid target arguments resps", _harness, _HARNESS, repeats=True),  # a line for each of a task's filters
    Layout("", "id epoch target messages output", _inspect, _INSPECT),
    Layout("", "", _deepeval, _DEEPEVAL, _is_deepeval, spare="expectedoutcome expectedtools", is_open=True),
    Layout("", "customid params", _exchange, _BATCH, _is_anthropic_batch, is_open=True),
    Layout("", "", _exchange, _EXCHANGE, _are_exchanges, is_open=True),
    Layout("", "conversations", _sharegpt, {"messages": "conversations system"}, _is_sharegpt, is_open=True),
    Layout("", "prompt outputs", _vllm, _VLLM, _is_vllm, is_open=True),
    Layout("", "prompt generatedtext", _vllm, _VLLM, is_open=True, gives_way=True),
]
