"""A bad row gets its error, and the rest are read."""

import json
from dataclasses import asdict, replace

import pytest

from mechuq.data import choose_shots, read_examples
from mechuq.data.sources import read_file
from mechuq.errors import MechuqError

JSONL = '{"question": "A?", "answer": "a"}\n%s\n{"question": "B?", "answer": "b"}'
CSV = "question,answer\nA?,a\n%s\nB?,b"


@pytest.mark.parametrize(
    ("name", "table", "row", "error"),
    [
        ("q.jsonl", JSONL, '{"question": "Cut sh', "Line 2 is not valid JSON"),
        ("q.jsonl", JSONL, "[" * 100_000, "Line 2 is nested too deeply"),
        ("q.jsonl", JSONL, '"Who?"', "not a record"),
        ("q.jsonl", JSONL, '{"answer": "c"}', "Record 2 has no question"),
        ("q.jsonl", JSONL, '{"question": "Nice \\ud83d"}', "half of a character"),
        ("q.jsonl", JSONL, '{"question": "C?", "choices": ["x", "y"], "answer": "z"}', "none of the 2 options"),
        ("q.csv", CSV, "x" * 2_000_001 + ",c", "limit is 2,000,000"),
        ("q.csv", CSV, "C?," + "x" * 20_001, "reference answer of 20,001"),
        ("q.csv", CSV, "Oslo, or Bern?,Bern", "Line 3 has more cells"),
        ("q.csv", CSV, '"Hamlet" is by?,Him', "Line 3 has a double quote"),
    ],
    ids=lambda value: value[:20],
)
def test_one_bad_row_spoils_no_other(read, name, table, row, error):
    with pytest.warns(UserWarning, match=f"1 of the 3 rows.*{error}"):
        first, bad, last = read(name, table % row)
    assert [first, last] == read(name, table % "")
    assert error in bad.error
    assert bad.id and len(json.dumps(asdict(bad), ensure_ascii=False).encode()) < 2000


def test_a_bad_first_line_or_record_hides_no_layout(read):
    good = [{"ID": key, "Body": "Ada has 2.", "Question": "How many?", "Equation": "2", "Answer": 2} for key in "abc"]
    lines = ["{oops", json.dumps({"ID": "d", "Question": "How many?"}), *map(json.dumps, good)]
    with pytest.warns(UserWarning, match="2 of the 5 rows.*Line 1 is not valid JSON"):
        examples = read("sums.jsonl", "\n".join(lines))
    assert examples[2:] == read_examples(good)
    assert (examples[1].id, examples[1].error) == ("d", "Record 2 lacks the field 'body'.")


def test_a_bad_row_never_takes_a_good_ones_id():
    with pytest.warns(UserWarning):
        bad, good = read_examples([{"id": "a", "question": ""}, {"id": "a", "question": "Who?"}])
    assert (bad.id, good.id) == ("a-2", "a")


def test_mostly_bad_rows_refuse_the_file(read):
    with pytest.raises(MechuqError, match=r"Record 2 has no question\. In all, 2 of the 3 rows are bad"):
        read("q.csv", "question,answer\nA?,a\n,b\n,c")


def test_a_bad_row_is_never_a_shot():
    first, second = read_examples([{"question": "A?", "answer": "a"}, {"question": "B?", "answer": "b"}])
    assert choose_shots([replace(first, error="Too long."), second], 1, seed=0, first=True) == [second]


def test_a_file_of_labels_is_still_read_whole_or_not_at_all(tmp_path):
    (tmp_path / "labels.csv").write_text("id,correct\na,1\nb,1,0\nc,0")
    with pytest.raises(MechuqError, match="Line 3 has more cells"):
        read_file(tmp_path / "labels.csv", "utf-8", ["id", "correct"])
