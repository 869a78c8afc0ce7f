"""Made-up logs in the shapes that other tools write."""

import json

import pandas as pd
import pytest

from mechuq.data import read_examples
from mechuq.data.chats import read_chat
from mechuq.errors import MechuqError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ASKED = [{"role": "user", "content": "Capital of Peru?"}]
FUNCTION = {"name": "look_up", "parameters": {"type": "object", "properties": {"top": {"minimum": 1}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]


def call(arguments, **more):
    return {**more, "type": "function", "function": {"name": "look_up", "arguments": arguments}}


def says(content, **more):
    return {"role": "assistant", "content": content, **more}


def completion(*texts):
    return {"object": "chat.completion", "choices": [{"message": says(text, refusal=None)} for text in texts]}


def batch_input(key):
    return {"custom_id": key, "method": "POST", "url": "/v1/chat/completions", "body": {"messages": ASKED}}


def batch_output(key, body, status=200):
    return {"id": "batch_req", "custom_id": key, "response": {"status_code": status, "body": body}, "error": None}


def test_a_fine_tuning_file_with_tools(read, tmp_path):
    result = {"role": "tool", "content": "Lima", "tool_call_id": "c1"}
    parts = [{"type": "text", "text": "Capital"}, {"type": "text", "text": "of Peru?"}]
    turns = [{"role": "user", "content": parts}, says(None, tool_calls=[call('{"top": 2}', id="c1")]), result]
    record = {"messages": [*turns, says("It is Lima.", weight=1)], "tools": TOOLS}
    (example,) = examples = read("data.jsonl", [record])
    assert example.messages == [
        {"role": "user", "content": "Capital\nof Peru?"},
        says("", tool_calls=[call({"top": 2}, id="c1")]),
        result,
    ]
    assert (example.question, example.response, example.tools) == ("Capital\nof Peru?", "It is Lima.", TOOLS)
    assert read("data.csv", pd.DataFrame([record]).to_csv()) == examples
    assert read_chat(example.messages) == example.messages
    assert read("data.jsonl", [{"messages": turns}])[0].response is None


def test_parquet_adds_no_nulls_to_a_chat_or_its_tools(tmp_path):
    other = {"type": "function", "function": {"name": "add", "parameters": {"properties": {"n": {"minimum": 0}}}}}
    turns = [*ASKED, says(None, tool_calls=[call("{}")]), {"role": "tool", "content": "Lima", "name": "look_up"}]
    records = [{"messages": turns, "tools": [*TOOLS, other]}]
    pd.DataFrame(records).to_parquet(tmp_path / "data.parquet")
    assert read_examples(tmp_path / "data.parquet") == read_examples(records)


@pytest.mark.parametrize(
    "record",
    [
        {
            "request": {"model": "m", "messages": ASKED},
            "response": {"model": "m", **completion("Lima", "Cusco", "Lima")},
        },
        {"request": json.dumps({"messages": ASKED}), "response": json.dumps(completion("Lima", "Cusco", "Lima"))},
        {"messages": ASKED, "response": completion("Lima", "Cusco", "Lima")},
        {"messages": ASKED, **completion("Lima", "Cusco", "Lima")},
        [{"messages": ASKED}, completion("Lima", "Cusco", "Lima")],
        {"prompt": ASKED, "completion": [says("Lima")], "samples": ["Cusco", "Lima"]},
        {"messages": ASKED, "responses": ["Lima", "Cusco", "Lima"]},
        {
            "request": {"input": "Capital of Peru?"},
            "response": {"output": [{"type": "message", "content": [{"type": "output_text", "text": "Lima"}]}]},
            "samples": '["Cusco", "Lima"]',
        },
    ],
)
@pytest.mark.parametrize("lines", [1, 2])
def test_requests_with_their_replies(read, record, lines):
    examples = read("log.jsonl", [record] * lines)
    assert [(one.messages, one.response, one.samples) for one in examples] == [
        (ASKED, "Lima", ["Cusco", "Lima"])
    ] * lines


def test_a_batch_is_joined_by_custom_id(read, tmp_path):
    inputs = [batch_input(key) for key in "abcde"]
    outputs = [batch_output(key, completion(key.upper())) for key in "cab"]
    outputs.append(batch_output("d", {"error": {"message": "Too long"}}, 400))
    assert [example.response for example in read("in.jsonl", inputs)] == [None] * 5
    with pytest.raises(MechuqError, match=r"holds no prompts.*requests option"):
        read("out.jsonl", outputs)
    with pytest.warns(UserWarning, match=r"2 of the 5 rows.*failed \(Too long\)"):
        examples = read("out.jsonl", outputs, requests=tmp_path / "in.jsonl")
        assert read("out.jsonl", outputs + inputs) == examples
    assert [(one.id, one.response) for one in examples] == [
        ("c", "C"),
        ("a", "A"),
        ("b", "B"),
        ("d", None),
        ("e", None),
    ]
    assert examples[0].messages == ASKED
    assert "no line for it" in examples[4].error


def test_a_table_with_references_can_stand_for_a_batchs_input():
    table = [{"custom_id": "a", "question": "Peru?", "answer": "Lima"}]
    (example,) = read_examples([batch_output("a", completion("Cusco"))], requests=table)
    assert (example.id, example.question, example.references, example.response) == ("a", "Peru?", ["Lima"], "Cusco")


def test_sharegpt(read):
    said = [
        ("human", "Capital of Peru?"),
        ("function_call", '{"name": "look_up", "arguments": {"top": 2}}'),
        ("observation", "Lima"),
        ("gpt", "It is Lima."),
    ]
    turns = [{"from": speaker, "value": value} for speaker, value in said]
    record = {"id": "s", "system": "Be brief.", "conversations": turns, "tools": json.dumps([FUNCTION])}
    (example,) = read("chats.json", json.dumps([record]))
    assert example.messages == [
        {"role": "system", "content": "Be brief."},
        *ASKED,
        says("", tool_calls=[call({"top": 2})]),
        {"role": "tool", "content": "Lima"},
    ]
    assert (example.id, example.response, example.tools) == ("s", "It is Lima.", TOOLS)


@pytest.mark.parametrize(
    "names",
    [
        "user_input response retrieved_contexts reference",
        "question answer contexts ground_truth",
        "question answer contexts ground_truths",
    ],
)
def test_ragas(read, names):
    row = dict(zip(names.split(), ["Peru?", "Cusco", ["One.", "Two."], "Lima"], strict=True))
    (example,) = read("ragas.csv", pd.DataFrame([row | {"context_recall": 1.0, "answer_relevancy": 0.5}]).to_csv())
    assert (example.response, example.context, example.references) == ("Cusco", "One.\nTwo.", ["Lima"])


def test_an_answer_beside_contexts_alone_is_ambiguous():
    rows = [{"question": "Peru?", "answer": "Lima", "contexts": ["One."]}]
    with pytest.warns(UserWarning, match="older RAGAS"):
        assert read_examples(rows)[0].references == ["Lima"]
    (example,) = read_examples(rows, columns={"response": "answer"})
    assert (example.references, example.response) == ([], "Lima")


def sample(requests, resps, target, doc):
    arguments = {f"gen_args_{n}": {"arg_0": first, "arg_1": second} for n, (first, second) in enumerate(requests)}
    return {
        "doc_id": 0,
        "doc": doc,
        "target": target,
        "arguments": arguments,
        "resps": resps,
        "filtered_resps": [],
        "target_hash": "t",
    }


def test_harness_generations_are_read_once_for_all_filters(read):
    line = sample([("Q: 8 + 8?\nA:", {"until": ["Q:"]})], [[" It is 16."]], "8 + 8\n#### 16", {"question": "8 + 8?"})
    (example,) = read("samples.jsonl", [line | {"filter": "strict"}, line | {"filter": "flexible"}])
    assert (example.id, example.question, example.templated) == ("0", "Q: 8 + 8?\nA:", True)
    assert (example.response, example.references, example.label_rule) == ("It is 16.", ["16"], "numeric")
    older = line | {"arguments": [["Peru?", {}]], "target": "['Lima', 'Ciudad de Lima']"}
    assert read("samples.json", json.dumps([older]))[0].references == ["Lima", "Ciudad de Lima"]


@pytest.mark.parametrize(
    ("continuations", "target", "response"), [(" A, B, C", "2", "B"), (" A, B, C", "C", "B"), (" 2, 1, 0", "2", "1")]
)
def test_harness_multiple_choice(read, continuations, target, response):
    requests = [("Which?\nAnswer:", continuation) for continuation in continuations.split(",")]
    resps = [[[score, "False"]] for score in ["-10.5", "-2.5", "-3.0"]]
    (example,) = read("samples.jsonl", [sample(requests, resps, target, {"choices": ["2", "1", "0"]})])
    assert (example.choices, example.references, example.response) == (["2", "1", "0"], ["0"], response)
    assert (example.templated, example.label_rule) == (True, "choice")


@pytest.mark.parametrize(
    "record",
    [
        {
            "request_id": "0",
            "prompt": "<u>Peru?\n",
            "outputs": [{"index": 0, "text": " Lima"}, {"index": 1, "text": "Ica"}],
        },
        {"prompt": "<u>Peru?\n", "generated_text": [" Lima", "Ica"]},
        {"request": {"prompt": "<u>Peru?\n"}, "response": {"choices": [{"index": 0, "text": "Lima"}, {"text": "Ica"}]}},
        {"question": "<u>Peru?\n", "templated": "yes", "response": "Lima", "samples": ["Ica"]},
    ],
)
def test_a_templated_prompt_is_kept_to_the_letter(read, record):
    (example,) = read("log.jsonl", [record | {"answer": "Lima"}])
    assert (example.question, example.templated, example.references) == ("<u>Peru?\n", True, ["Lima"])
    assert (example.response, example.samples) == ("Lima", ["Ica"])


def test_the_templated_option(read):
    (example,) = read("q.csv", 'prompt\n"<u>Peru?\n"\n', templated=True)
    assert (example.question, example.templated) == ("<u>Peru?\n", True)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "'image_url', and only text",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "'input_audio', and only text"),
        ({"messages": [*ASKED, says(None, tool_calls=[call("{}")])]}, "only calls a tool"),
        ({"messages": [*ASKED, says("Lima")], "response": "Ica"}, "one answer in its chat's last turn and another"),
        ({"messages": [*ASKED, {"role": "system", "content": "Go."}]}, "ends with a 'system' turn"),
        ({"request": {"messages": ASKED}, "response": None}, "no answer in its reply"),
        (sample([("The last", " word")], [[["-1", "True"]]], " word", {}), "scores a given text"),
    ],
)
def test_what_cannot_be_scored_gets_a_sentence(record, message):
    with pytest.raises(MechuqError, match=message):
        read_examples([record])
