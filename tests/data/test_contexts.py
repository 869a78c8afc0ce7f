"""A context is read whole, and alike from a file and from Python."""

import json
from types import SimpleNamespace

import pandas as pd
import pytest

from mechuq.data import lone_example, read_examples
from mechuq.errors import MechuqError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LAMP = {"title": "Lamp", "text": "A desk lamp.", "price_dollars": 129}
SALE = {"item": "tea", "price": 5}
LONG = "The pool on Harbour Street shuts at eight on every day of the week."


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        (LAMP, json.dumps(LAMP)),
        ([LAMP, "More."], json.dumps(LAMP) + "\nMore."),
        ({"text": None, "content": "It shuts at 8."}, "It shuts at 8."),
        ({"text": "One.", "content": "Two."}, '{"text": "One.", "content": "Two."}'),
        ({"text": "A mug", "metadata": {"price": 4}}, '{"text": "A mug", "metadata": {"price": 4}}'),
        ({"title": "Cup final", "score": "3-1"}, '{"title": "Cup final", "score": "3-1"}'),
        ({"content": {"open": True}}, '{"content": {"open": true}}'),
        ([5, 5, 7], "[5, 5, 7]"),
        (["won", "won", "lost"], "won\nwon\nlost"),
        ([LONG, LONG], LONG),
        ([{"title": "Pool", "text": "Open.", "doc_id": 3, "score": 0.5, "price": None}], "Pool: Open."),
        ([{"page_content": "Open.", "metadata": {"source": "a.pdf", "page": 2}, "type": "Document"}], "Open."),
    ],
)
def test_a_context_is_read_whole_wherever_it_comes_from(read, context, expected):
    row = {"question": "What?", "context": context}
    assert lone_example("What?", context).context == expected
    assert read_examples([row])[0].context == expected
    assert read("q.jsonl", [row])[0].context == expected
    assert read("q.csv", pd.DataFrame([row | {"context": json.dumps(context)}]).to_csv())[0].context == expected


def test_data_keeps_its_repeated_records_and_its_rows(read):
    for context, expected in [([SALE, SALE], f"{json.dumps(SALE)}\n" * 2), ([[1, 2], [1, 2]], "[1, 2]\n" * 2)]:
        assert read("q.jsonl", [{"question": "What?", "context": context}])[0].context == expected.strip()
        assert lone_example("What?", context).context == expected.strip()


def test_a_context_in_python_may_be_a_table_or_a_librarys_documents():
    assert lone_example("What?", pd.DataFrame([SALE])).context == '[{"item":"tea","price":5}]'
    assert lone_example("What?", iter([SimpleNamespace(page_content="One."), "Two."])).context == "One.\nTwo."
    with pytest.raises(MechuqError, match="A context is a text"):
        lone_example("What?", object())


def test_a_tools_records_are_read_whole():
    found = [LAMP, {"type": "book", "pages": 90}]
    (example,) = read_examples(
        [{"messages": [{"role": "user", "content": "What?"}, {"role": "tool", "content": found}]}]
    )
    assert example.messages[1]["content"] == "\n".join(map(json.dumps, found))


@pytest.mark.parametrize("asked", [{"question": "When?"}, {"messages": [{"role": "user", "content": "When?"}]}])
def test_documents_are_the_context(asked):
    (example,) = read_examples([asked | {"context": None, "documents": [{"title": "Pool", "text": "At 8."}]}])
    assert example.context == "Pool: At 8."


@pytest.mark.parametrize("documents", [3, ["doc_1", "doc_2"], ["Annual report.pdf"], "https://example.org/a"])
def test_the_names_or_number_of_documents_are_no_context(documents):
    with pytest.warns(UserWarning, match="Not read: 'documents'"):
        assert read_examples([{"question": "When?", "documents": documents}])[0].context is None


@pytest.mark.parametrize(
    "field", [{"order_id": 55}, {"score": 4}, {"score": "3-1"}, {"distance": "5 km"}, {"rank": "major"}]
)
def test_a_fact_is_not_taken_for_a_retrievers_note(read, field):
    record = {"text": "It is so.", **field}
    (example,) = read("q.jsonl", [{"question": "What?", "context": record}])
    assert example.context == lone_example("What?", record).context == json.dumps(record)


def test_a_row_of_a_table_keeps_its_names():
    row = pd.DataFrame({"name": ["Lamp"], "price": [129]}).iloc[0]
    assert lone_example("What?", row).context == '{"name": "Lamp", "price": 129}'
    assert lone_example("What?", pd.Series(["One.", "Two."])).context == "One.\nTwo."
