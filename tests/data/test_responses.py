"""Data to check: which column holds the responses, and which their sources."""

import json
import warnings

import pandas as pd
import pytest

from mechuq.data import lone_response, read_responses
from mechuq.errors import MechuqError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SOURCE, SAID = "The pool shuts at 8 pm.", "At 9 pm."
CHAT = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": SAID}]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "When?", "context": SOURCE, "answer": SAID},
        {"question": "When?", "contexts": [SOURCE], "Answer": SAID, "gold": "8", "answer_relevancy": 0.5},
        {"question": "When?", "documents": [SOURCE], "output": SAID, "reference": "8", "outputTokens": 4},
        {"question": "When?", "source": SOURCE, "response": SAID, "answer": "8"},
        {"question": "When?", "text": SOURCE, "answer": SAID},
        {"question": "When?", "article": SOURCE, "source": "cnn", "answer": SAID},
        {"question": "When?", "context": SOURCE, "source": "hours.txt", "answer": SAID},
        {"messages": CHAT, "documents": [{"text": SOURCE}], "answer": "8"},
        {"messages": CHAT, "sources": [SOURCE], "text": "user: When? assistant: At 9 pm."},
        {"messages": CHAT[:1], "document": SOURCE, "answer": SAID},
    ],
)
def test_the_response_and_its_source_are_found(row):
    (example,) = read_responses([row])
    assert (example.question, example.context, example.response) == ("When?", SOURCE, SAID)


@pytest.mark.parametrize(
    ("more", "message", "columns"),
    [
        ({"context": SOURCE, "answer": "8 pm", "output": SAID}, "'answer' or 'output'", {"response": "output"}),
        (
            {"context": SOURCE, "answer": "8 pm", "gpt4_answer": SAID},
            "'answer' or 'gpt4_answer'",
            {"response": "gpt4_answer"},
        ),
        ({"source": "hours.txt", "text": SOURCE, "response": SAID}, "'source' or 'text'", {"context": "text"}),
        (
            {"source": "A guide to our pool", "article": SOURCE, "response": SAID},
            "'source' or 'article'",
            {"context": "article"},
        ),
        (
            {"context": "Be kind.", "documents": [SOURCE], "response": SAID},
            "'context' or 'documents'",
            {"context": "documents"},
        ),
        (
            {"source": "Our hours.pdf", "page": SOURCE, "response": SAID},
            "'source' holds names.*'page'",
            {"context": "page"},
        ),
        ({"context": SOURCE, "said": SAID}, "no responses to check.*'said'", {"response": "said"}),
    ],
)
def test_columns_that_could_be_either_are_refused_until_one_is_named(more, message, columns):
    rows = [{"question": "When?", **more}]
    with pytest.raises(MechuqError, match=message):
        read_responses(rows)
    with warnings.catch_warnings(action="ignore"):  # of the other column
        (example,) = read_responses(rows, columns=columns)
    assert (example.context, example.response) == (SOURCE, SAID)


def test_where_a_chat_came_from_is_not_its_source():
    assert read_responses([{"messages": CHAT, "source": "web app"}])[0].context is None


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.jsonl", "a.json"])
@pytest.mark.parametrize("source", ["article", "document", "text", "context"])
def test_a_table_of_summaries_is_read_as_in_python(tmp_path, name, source):
    table, path = pd.DataFrame({source: [SOURCE], "summary": [SAID]}), tmp_path / name
    write = {
        "a.csv": table.to_csv,
        "a.xlsx": table.to_excel,
        "a.jsonl": lambda path: table.to_json(path, orient="records", lines=True),
        "a.json": lambda path: path.write_text(json.dumps(table.to_dict("list"))),
    }
    write[name](path)
    (example,), alone = read_responses(path), lone_response(None, SAID, SOURCE)
    assert (example.question, example.context, example.response) == (alone.question, SOURCE, SAID)


def test_a_folder_is_read_without_the_scores_that_were_written_into_it(tmp_path):
    row = {"id": "a", "question": "When?", "answer": SAID, "risk": "low", "context": SOURCE}
    (tmp_path / "monday.jsonl").write_text(json.dumps(row))
    before = read_responses(tmp_path)
    checked = {"id": "a", "risk": 0.9, "question": "When?", "answer": SAID, "warnings": [], "error": None}
    (tmp_path / "checked.jsonl").write_text(json.dumps(checked))
    pd.DataFrame([checked]).to_csv(tmp_path / "checked.csv", index=False)
    assert read_responses(tmp_path) == before and len(before) == 1


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"context": "a.pdf", "text": "It opens.", "response": "Yes."}, "'context' holds names such as 'a.pdf'"),
        ({"source": r"C:\docs\a", "response": "Yes."}, "'source' holds names"),
        ({"context": "It opens.", "context_2": "It shuts.", "response": "Yes."}, "'context' or 'context_2'"),
        ({"context": "It opens.", "answer": "Yes.", "gpt4": "No."}, "'answer' or 'gpt4'"),
        ({"context": "It opens.", "answer": "Yes.", "hypothesis": "No."}, "'answer' or 'hypothesis'"),
        ({"context": "It opens.", "answer": 9, "pred": 10}, "'answer' or 'pred'"),
        ({"context": "It opens.", "response": "", "output": "No."}, "'response' is blank in every row"),
    ],
)
def test_neither_a_reference_nor_a_file_name_nor_half_a_source_is_checked(columns, message):
    with pytest.raises(MechuqError, match=message):
        read_responses([{"question": "When?", **columns}])
