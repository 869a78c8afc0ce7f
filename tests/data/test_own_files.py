from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mechuq.data import read_examples
from mechuq.errors import MechuqError

CLEAN = 'question,answer\n"Zürich, or Bern?",NA\nVersion?,1.10\n'
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who?"}]


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_examples(tmp_path / name, **options)

    return write_and_read


def test_texts_stay_as_written(read):
    examples = read("mine.csv", "id,question,answer\n007,a,NA\n7,b,null\n7.0,c,1.10\nNA,d,0042\n")
    assert [example.id for example in examples] == ["007", "7", "7.0", "NA"]
    assert [example.references for example in examples] == [["NA"], ["null"], ["1.10"], ["0042"]]
    assert examples[0].dataset == "mine"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("q.csv", "QUESTION ; Ground Truth\nZürich, or Bern?; NA \nVersion?;1.10"),
        ("q.csv", "Questions\nMade in May, by us\n\n" + CLEAN + ",\n\n"),
        ("q.csv", "sep=|\nquestion|answer||\nZürich, or Bern?|NA||\nquestion|answer||\nVersion?|1.10"),
        ("q.csv", ',question,answer\n0, "Zürich, or Bern?",NA\n1,Version?,1.10\n'),
        ("q.csv", CLEAN.replace("\n", "\r")),
        ("q.csv", CLEAN.replace("Version", '\ufeff"question","answer"\nVersion')),
        ("q.tsv", "answer\tquestion\nNA\tZürich, or Bern?\n1.10\tVersion?\n"),
        ("q.jsonl", '{"question": "Zürich, or Bern?", "answer": "NA"}\n\n{"Question": "Version?", "answer": 1.10}'),
        (
            "q.json",
            '{"rows": [{"query": "Zürich, or Bern?", "answers": ["NA"]}, {"query": "Version?", "answers": [1.10]}]}',
        ),
    ],
)
def test_files_as_people_save_them(read, name, content):
    assert read(name, content) == read("q.csv", CLEAN)


def test_a_tsv_may_be_quoted_or_not(read):
    plain = read("q.tsv", 'question\tanswer\n"Hamlet" is by?\tHim\n"Open quote?\t12\n')
    assert [example.question for example in plain] == ['"Hamlet" is by?', '"Open quote?']
    quoted = 'question\tanswer\r\n"""Hamlet"" is by?"\tHim\r\n"""Open quote?"\t12\r\n'
    assert read("q.txt", quoted.encode("utf-16"), encoding="utf-16") == plain
    with pytest.raises(MechuqError, match="Line 4 has a double quote"):
        read("q.tsv", quoted + '"Cut sho')


def test_encoding_and_column_options(read):
    german = CLEAN.replace("question,answer", "Frage,Antwort").encode("cp1252")
    assert read("q.csv", german, encoding="cp1252", columns={"question": "frage", "answers": "Antwort"}) == read(
        "q.csv", CLEAN
    )


def test_what_pandas_writes_reads_the_same(tmp_path):
    frame = pd.DataFrame(
        {
            "question": ["Who?", "Why?"],
            "answers": [np.array(["Ada", "O'Neil"]), np.array([], dtype=str)],
            "response": ["Ada", None],
            "correct": [True, None],
            "group": [1, None],
            "messages": [CHAT, None],
        }
    )
    first, second = examples = read_examples(frame)
    assert (first.references, first.correct, first.group, first.messages) == (["Ada", "O'Neil"], True, "1", CHAT)
    assert (second.references, second.response, second.correct, second.messages) == ([], "", None, None)
    frame.to_parquet(tmp_path / "data.parquet")
    assert read_examples(tmp_path / "data.parquet") == examples
    frame.astype({"group": "Int64"}).to_json(tmp_path / "data.json")
    assert read_examples(tmp_path / "data.json") == examples
    frame.astype({"group": "Int64"}).to_csv(tmp_path / "data.csv")
    assert read_examples(tmp_path / "data.csv") == examples


def test_a_chat_gives_the_question_and_a_passage_the_group():
    chat, first, second = read_examples(
        [{"messages": CHAT}, {"question": "A?", "context": "Text."}, {"question": "B?", "context": ["Text."]}]
    )
    assert (chat.question, chat.response, chat.references) == ("Who?", None, [])
    assert first.group == second.group != chat.group


def test_made_ids_survive_reordering_and_repeats():
    rows = [{"question": "A?", "answer": answer} for answer in ["x", "y", "x"]]
    ids = [example.id for example in read_examples(rows)]
    assert len(set(ids)) == 3
    assert [example.id for example in read_examples(rows[1::-1])] == ids[1::-1]


def test_a_long_passage_fits_in_a_cell(read):
    assert len(read("q.csv", "question,context\nWho?," + "x" * 200_000)[0].context) == 200_000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.csv", "", "no questions"),
        ("q.csv", "question,answer\n", "no questions"),
        ("q.csv", "Frage;Antwort\nWer?;Ada", "columns found are 'Frage', 'Antwort'"),
        ("q.csv", "question,answer,gold\nWho?,a,b", "could be in 'answer' or 'gold'.*'question', 'answer', 'gold'"),
        ("q.csv", "question,answer,answer\nWho?,a,b", "Two columns are called 'answer'"),
        ("q.csv", "question,answer,Answer\nWho?,a,b", "both 'answer' and 'Answer'"),
        ("q.csv", "question,answer\nZürich, or Bern?,Bern", "Line 2 has more cells"),
        ("q.csv", 'question,answer\n"Who?,Ada\nWhy?,So', "Line 2 has a double quote"),
        ("q.csv", "question,answer\nWho?,Ada\n,Bob", "Record 2 has no question"),
        ("q.csv", "id,question\n1,Who?\n1,Why?", "id '1' is used more than once"),
        ("q.csv", "question,response,correct\nWho?,Ada,maybe", "true or false.*'maybe'"),
        ("q.csv", "question,answer,correct\nWho?,Ada,1", "no 'response'"),
        ("q.csv", CLEAN.encode("utf-16"), "not utf-8 text.*encoding"),
        ("q.jsonl", '{"question": "a"}\n\n{"question": ', "Line 3 is not valid JSON"),
        ("q.json", "[" * 100_000, "nested too deeply"),
        ("q.json", '{"question": "a", "more": ' + "[" * 100 + "]" * 100 + "}", "limit is 100 levels"),
        ("q.csv", "question,context\nWho?," + "x" * 2_000_001, "Line 2 has .* limit is 2,000,000"),
        ("q.json", '{"question": "' + "x" * 2_000_001 + '"}', "Question 1 has .* limit is 2,000,000"),
        ("q.csv", "question,answer\nWho?," + "x" * 20_001, "reference answer of 20,001"),
        ("q.json", '{"question": "Nice \\ud83d"}', "half of a character.*Nice"),
        ("q.json", '["Who?"]', "not a record"),
        ("q.json", '{"train": [{"question": "a"}], "test": [{"question": "b"}]}', "train, test"),
        ("q.json", '{"data": [{"paragraphs": [{"context": "a"}]}]}', "lacks the field 'qas'"),
        ("q.json", '{"messages": [{"role": "assistant", "content": "Hi"}]}', "end with the user's"),
        ("q.parquet", "question", "not Parquet"),
        ("q.xlsx", "", "Unknown file type '.xlsx'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_files_get_a_sentence(read, name, content, message):
    with pytest.raises(MechuqError, match=f"{name}: .*{message}"):
        read(name, content)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("missing.csv", {}, "missing.csv: This is neither a file nor the name"),
        ("bioasq", {}, "zenodo.org"),
        ("demo", {"context": True}, "no passages"),
        ("demo", {"pairs": True}, "Only HaluEval"),
        ("demo", {"split": "test"}, "Only a dataset from the hub"),
        ("demo", {"columns": {"question": "Frage"}}, "no column 'Frage'"),
        ("demo", {"columns": {"qestion": "question"}}, "Unknown kind of column 'qestion'"),
        (3, {}, "not int"),
    ],
)
def test_bad_requests_get_a_sentence(source, options, message):
    with pytest.raises(MechuqError, match=message):
        read_examples(source, **options)


KEYS = st.sampled_from(["question", "answer", "answers", "context", "id", "type", "body", "messages", "text"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text("a['\",] ", max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=3,
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.dictionaries(KEYS, VALUES, max_size=3), max_size=2))
def test_any_records_give_examples_or_a_clean_error(records):
    with suppress(MechuqError):
        assert all(
            example.id and example.question for example in read_examples([{"question": "a"} | r for r in records])
        )


PIECES = st.sampled_from(["question", "answer", "id", "a", *",;\t\"\n\r[]{}:'\0\ufeff", '"question"', "1", "null"])


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["csv", "tsv", "json", "jsonl"]), st.sampled_from(["", "question,answer\n"]), st.lists(PIECES))
def test_any_text_gives_examples_or_a_clean_error(tmp_path_factory, suffix, start, pieces):
    path = tmp_path_factory.getbasetemp() / f"any.{suffix}"
    path.write_bytes((start + "".join(pieces)).encode())
    with suppress(MechuqError):
        assert all(example.id and example.question for example in read_examples(path))
