"""Made-up logs of OpenAI's Responses, Anthropic's Messages, DeepEval and Inspect, whose passages must be kept."""

import json
import zipfile
import zlib

import pandas as pd
import pyarrow
import pytest

from mechuq.data import lone_example, read_examples
from mechuq.errors import MechuqError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

QUESTION, PASSAGE, ANSWER = "When is the ferry?", "The ferry leaves at noon.", "It leaves at noon."
ASKED = {"role": "user", "content": QUESTION}
SYSTEM = {"role": "system", "content": "Answer from the timetable."}


def looked_up(name, arguments, result=PASSAGE, said=""):
    call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "assistant", "content": said, "tool_calls": [call]},
        {"role": "tool", "content": result, "tool_call_id": "c1"},
    ]


def text(words, **more):
    return {"type": "text", "text": words, **more}


def message(*parts):
    return {"type": "message", "role": "assistant", "content": list(parts)}


REASONING = {"type": "reasoning", "id": "r1", "summary": []}
SAID = message({"type": "output_text", "text": ANSWER, "annotations": []})
SEARCH = {"type": "file_search_call", "id": "c1", "queries": ["ferry"], "results": [{"text": PASSAGE, "score": 1}]}
MCP = {"type": "mcp_call", "id": "c1", "name": "times", "arguments": '{"of": "ferry"}', "output": PASSAGE}


@pytest.mark.parametrize(
    ("items", "steps"),
    [
        ([SEARCH], looked_up("file_search", {"queries": ["ferry"]})),
        ([REASONING, SEARCH, REASONING], looked_up("file_search", {"queries": ["ferry"]})),
        ([{"type": "mcp_list_tools", "tools": []}, MCP], looked_up("times", {"of": "ferry"})),
        ([SEARCH | {"results": None}, {"type": "web_search_call", "id": "w", "action": {"query": "ferry"}}], []),
    ],
)
def test_responses_keep_what_the_servers_tools_found(read, items, steps):
    request, reply = {"instructions": SYSTEM["content"], "input": QUESTION}, {"output": [*items, SAID]}
    sent_back = {"input": [SYSTEM, ASKED, *items]}
    for record in (
        {"request": request, "response": reply},
        request | reply,
        {"request": sent_back, "response": {"output": [SAID]}},
    ):
        (example,) = read("log.jsonl", [record])
        assert (example.messages, example.response) == ([SYSTEM, ASKED, *steps], ANSWER)


@pytest.mark.parametrize(
    ("kind", "asked", "arguments"),
    [("function_call", {"arguments": "{}"}, {}), ("custom_tool_call", {"input": "ferry"}, {"input": "ferry"})],
)
def test_responses_with_the_users_own_tools(kind, asked, arguments):
    call = {"type": kind, "call_id": "c1", "name": "times", **asked}
    turns = [ASKED, REASONING, call, {"type": f"{kind}_output", "call_id": "c1", "output": PASSAGE}]
    (example,) = read_examples([{"request": {"input": turns}, "response": {"output": [SAID]}}])
    assert (example.messages, example.response) == ([ASKED, *looked_up("times", arguments)], ANSWER)


THINKING = {"type": "thinking", "thinking": "I should look.", "signature": "x"}
USE = {"type": "tool_use", "id": "c1", "name": "times", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "c1", "content": [text(PASSAGE)]}
CITED = [text("It leaves "), text("at noon", citations=[{"cited_text": PASSAGE}]), text(".")]
DOCUMENT = {"type": "document", "title": "Times", "source": {"type": "text", "data": PASSAGE}}


@pytest.mark.parametrize("parts", [[text(ANSWER)], [THINKING, text(ANSWER)], CITED])
def test_anthropics_replies(read, parts):
    turns = [ASKED, {"role": "assistant", "content": [THINKING, USE]}, {"role": "user", "content": [RESULT]}]
    request, reply = {"system": [text(SYSTEM["content"])], "messages": turns}, message(*parts)
    batch = [
        {"custom_id": "a", "params": request},
        {"custom_id": "a", "result": {"type": "succeeded", "message": reply}},
    ]
    for records in (
        [{"request": request, "response": reply}],
        [request | {"response": reply}],
        [request | {"response": parts}],
        [request | {"messages": [*turns, reply]}],
        batch,
    ):
        (example,) = read("log.jsonl", records)
        assert (example.messages, example.response) == ([SYSTEM, ASKED, *looked_up("times", {})], ANSWER)
        assert example.samples is None
    assert lone_example(request).messages == example.messages


@pytest.mark.parametrize(
    "document",
    [
        DOCUMENT,
        DOCUMENT | {"source": {"type": "content", "content": [text(PASSAGE)]}},
        {"type": "search_result", "title": "Times", "source": "times.txt", "content": [text(PASSAGE)]},
    ],
)
def test_anthropics_documents_are_the_context(document):
    chat = [{"role": "user", "content": [document, text(QUESTION)]}, message(*CITED)]
    for example in (*read_examples([{"messages": chat}]), lone_example(chat)):
        assert (example.messages, example.context, example.response) == ([ASKED], f"Times: {PASSAGE}", ANSWER)


def test_anthropics_own_tools():
    ran = [text("Let me look."), USE | {"type": "mcp_tool_use"}, RESULT | {"type": "mcp_tool_result"}]
    pages = [{"type": "web_search_result", "encrypted_content": "x"}]
    searched = [
        text("Searching."),
        USE | {"type": "server_tool_use"},
        RESULT | {"type": "web_search_tool_result", "content": pages},
    ]
    records = [{"messages": [ASKED], "response": message(*steps, *CITED)} for steps in (ran, searched)]
    assert [(one.messages, one.response) for one in read_examples(records)] == [
        ([ASKED, *looked_up("times", {}, said="Let me look.")], ANSWER),
        ([ASKED], ANSWER),
    ]


def test_a_pdf_or_a_failed_request_spoils_only_its_row():
    pdf = DOCUMENT | {"source": {"type": "base64", "media_type": "application/pdf", "data": "JVBE"}}
    asked = [[ASKED], [ASKED], [{"role": "user", "content": [pdf, text(QUESTION)]}], [ASKED]]
    failure = {"type": "errored", "error": {"type": "error", "error": {"message": "Overloaded"}}}
    results = [*[{"type": "succeeded", "message": message(text(ANSWER))}] * 3, failure]
    inputs = [{"custom_id": f"r{n}", "params": {"messages": turns}} for n, turns in enumerate(asked)]
    with pytest.warns(UserWarning, match="2 of the 4 rows"):
        examples = read_examples(
            [{"custom_id": f"r{n}", "result": one} for n, one in enumerate(results)], requests=inputs
        )
    assert "'application/pdf', and only text" in examples[2].error and "Overloaded" in examples[3].error


def test_the_name_of_a_system_is_no_system_prompt():
    assert read_examples([{"messages": [ASKED], "system": "Llama 3.1 8B"}])[0].messages == [ASKED]


GOLDEN = {"input": QUESTION, "actual_output": ANSWER, "expected_output": "noon", "retrieval_context": [PASSAGE]}
CASE = {"input": QUESTION, "actualOutput": ANSWER, "expectedOutput": "noon", "retrievalContext": [PASSAGE]}
RUN = {"testCases": [CASE | {"context": ["The ideal passage."]}], "metricsScores": [{"metric": "Faithfulness"}]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.json", json.dumps([GOLDEN | {"context": None, "source_file": "times.txt"}])),
        ("d.csv", pd.DataFrame([GOLDEN | {"retrieval_context": PASSAGE, "context": None}]).to_csv()),
        ("d.json", json.dumps(RUN)),
        ("d.json", json.dumps({"testRunData": RUN})),
    ],
    ids=range(4),
)
def test_deepeval(read, name, content):
    (one,) = read(name, content)
    assert (one.question, one.response, one.context, one.references) == (QUESTION, ANSWER, PASSAGE, ["noon"])


def test_deepevals_conversations_tools_and_unanswered_goldens(read):
    turns = [ASKED, {"role": "assistant", "content": ANSWER, "retrievalContext": [PASSAGE]}]
    cases = [CASE | {"toolsCalled": [{"name": "fare", "output": 4}]}, {"input": QUESTION, "context": [PASSAGE]}]
    examples = read("run.json", json.dumps({"testCases": cases, "conversationalTestCases": [{"turns": turns}]}))
    assert [(one.response, one.context) for one in examples] == [
        (ANSWER, PASSAGE + '\n{"fare": 4}'),
        (None, PASSAGE),
        (ANSWER, PASSAGE),
    ]


def inspect_sample(epoch):
    answer = {"role": "assistant", "content": [{"type": "reasoning", "reasoning": "So."}, text(ANSWER)]}
    turns = [
        ASKED | {"source": "input"},
        {"role": "assistant", "content": "", "tool_calls": [{"id": "c1", "function": "times", "arguments": {}}]},
        {"role": "tool", "content": "attachment://ab12", "tool_call_id": "c1", "function": "times"},
        answer,
    ]
    sample = {"id": 1, "epoch": epoch, "input": QUESTION, "target": "noon", "messages": turns}
    return sample | {"output": {"choices": [{"message": answer}]}, "attachments": {"ab12": PASSAGE}}


def write_zstandard(path, members):
    """`zipfile` cannot write this method, so the members are stored compressed and their entries corrected."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, pyarrow.compress(content, "zstd", asbytes=True))
            member = archive.getinfo(name)
            member.compress_type, member.file_size, member.CRC = 93, len(content), zlib.crc32(content)


def test_inspect(read, tmp_path):
    samples = [inspect_sample(1), inspect_sample(2)]
    log = {"version": 2, "eval": {"task": "ferry"}, "samples": samples, "reductions": [{"scorer": "match"}]}
    examples = read("log.json", json.dumps(log))
    assert [example.id for example in examples] == ["1", "1_epoch_2"]
    for one in examples:
        assert (one.messages, one.response, one.references) == ([ASKED, *looked_up("times", {})], ANSWER, ["noon"])

    members = {f"samples/1_epoch_{one['epoch']}.json": json.dumps(one).encode() for one in samples}
    with zipfile.ZipFile(path := tmp_path / "log.eval", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in {"header.json": b"{}", **members}.items():
            archive.writestr(name, content)
    assert read_examples(path) == examples
    write_zstandard(path, members)
    assert read_examples(path) == examples
    with pytest.raises(MechuqError, match="not a log of Inspect"):
        read("log.eval", "{}")
    with pytest.raises(MechuqError, match=r"failed \(Out of time\)"):
        read_examples([inspect_sample(1) | {"error": {"message": "Out of time"}}])
