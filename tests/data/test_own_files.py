import datetime
import gzip
from contextlib import suppress

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mechuq.data import read_examples, read_responses
from mechuq.errors import MechuqError

CLEAN = 'question,answer\n"Zürich, or Bern?",NA\nVersion?,1.10\n'
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who?"}]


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
        ("q.csv", f"```csv\n{CLEAN}```\n"),
        ("q.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)),
        ("q.json", '{"question": ["Zürich, or Bern?", "Version?"], "answer": ["NA", 1.10]}'),
        ("q.json", '{"columns": ["question", "answer"], "data": [["Zürich, or Bern?", "NA"], ["Version?", 1.10]]}'),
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


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ('"Open?\ta\nMiddle?\tb\nSize?\t12"', [('"Open?', "a"), ("Middle?", "b"), ("Size?", '12"')]),
        ('Open?\t"a\nMiddle?\tb\nSize?\t12"', [("Open?", '"a'), ("Middle?", "b"), ("Size?", '12"')]),
        ('"Open?\ta\nIs it 12"\tb', [('"Open?', "a"), ('Is it 12"', "b")]),
        ('"Size?\t12"', [('"Size?', '12"')]),
        ('"Two\nlines?"\t"a\nb"', [("Two\nlines?", "a\nb")]),
    ],
)
def test_stray_quotes_in_a_tsv_swallow_no_rows(read, rows, expected):
    examples = read("q.tsv", "question\tanswer\n" + rows)
    assert [(example.question, *example.references) for example in examples] == expected


@pytest.mark.parametrize(
    "top", ["Questions", "Questions\nquestion", "Questions\n\nMade in May\nPrompt", "Questions,\nquestion,note"]
)
def test_a_title_is_no_header_and_a_header_no_example(read, top):
    assert [example.question for example in read("q.csv", top + "\nWho?\nInput\n")] == ["Who?", "Input"]


@pytest.mark.parametrize(
    ("cell", "references"),
    [
        ("1969.0", ["1969"]),
        ("7.0", ["7"]),
        ("[1969, 1970]", ["1969", "1970"]),
        ("[1969 1970]", ["1969", "1970"]),
        ("[1969. 1970.]", ["1969", "1970"]),
        ("[1969, 'late']", ["1969", "late"]),
        ("""['Songs "One" "Two"']""", ['Songs "One" "Two"']),
        ("""['a' "b' 'c"\n 'd']""", ["a", "b' 'c", "d"]),
        ("[np.str_('a'), nan]", ["a"]),
        ("{'text': array(['a', 'b'], dtype=object), 'answer_start': array([1, 2], dtype=int32)}", ["a", "b"]),
        ("['a',\xa0'b']", ["a", "b"]),
        ("[[1, 2], [3, 4]]", ["[[1, 2], [3, 4]]"]),
        ("[1,000]", ["[1,000]"]),
        ("[citation needed]", ["[citation needed]"]),
        ('{"a": 1}', ['{"a": 1}']),
        ("Salt; pepper", ["Salt; pepper"]),
    ],
)
def test_reference_cells(read, cell, references):
    table = pd.DataFrame({"question": ["Which?"], "answer": [cell]})
    assert read("q.csv", table.to_csv())[0].references == references


def test_a_version_among_other_texts_is_no_float(read):
    examples = read("q.csv", "question,answer\nA?,2.0\nB?,Ada\nC?,1969.0")
    assert [example.references for example in examples] == [["2.0"], ["Ada"], ["1969"]]


def test_correct_answers_are_joined_by_semicolons(read):
    (example,) = read("q.csv", "Question,Correct Answers\nWhat?,Owls drink water; Rain")
    assert example.references == ["Owls drink water", "Rain"]


@pytest.mark.parametrize("column", ["retrieved_contexts", "contexts"])
@pytest.mark.parametrize(
    "passages",
    [["It's one.", 'Say "a" "b".'], np.array(["It's one.", 'Say "a" "b".']), [{"text": "It's one."}, 'Say "a" "b".']],
)
def test_a_written_list_of_passages(read, column, passages):
    table = pd.DataFrame({"question": ["Which?"], column: [passages]})
    assert read("q.csv", table.to_csv())[0].context == 'It\'s one.\nSay "a" "b".'


@pytest.mark.parametrize("passage", ['["Hamlet"] is a play [1]', "[1]", '{"name": "Ada"}'])
def test_a_passage_in_brackets_stays_text(passage):
    assert read_examples([{"question": "Which?", "context": passage}])[0].context == passage


def test_json_keyed_by_id_and_short_labels(read):
    first, second = read(
        "q.json",
        '{"q1": {"question": "A?", "response": "a", "correct": "T"},'
        ' "q2": {"question": "B?", "response": "b", "correct": "F"}}',
    )
    assert [(first.id, first.correct), (second.id, second.correct)] == [("q1", True), ("q2", False)]
    assert read_examples({"question": ["A?", "B?"], "id": ["q1", "q2"]})[1].id == "q2"


def test_a_workbook_gives_what_its_cells_show(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on this file"])
    sheet = book.create_sheet("Quiz")
    values = [1969, 2.5, 0.1, 42, datetime.date(1969, 7, 20), True, "NA"]
    for row in [["Questions"], [], [None, "Question", "Answer"], *([None, "Q?", value] for value in values)]:
        sheet.append(row)
    sheet["C6"].number_format, sheet["C7"].number_format, sheet["E5"] = "0%", "0000", "A note"
    book.create_sheet("More").append(["question"])
    book.save(tmp_path / "q.xlsx")
    examples = read_examples(tmp_path / "q.xlsx")
    assert [example.references[0] for example in examples] == ["1969", "2.5", "10%", "0042", "1969-07-20", "true", "NA"]


@pytest.mark.parametrize("header", [["question", "response"], ["article", "summary"]])
def test_of_two_sheets_with_tables_one_must_be_named(tmp_path, header):
    book = openpyxl.Workbook()
    tables = {month: [header, [f"It rained in {month}.", month]] for month in ("May", "June")}
    for title, rows in {"Notes": [["Summary"], ["Two days."]], **tables}.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path := tmp_path / "q.xlsx")
    with pytest.raises(MechuqError, match="The sheets 'May' and 'June' each hold a table"):
        read_responses(path)
    assert [example.response for example in read_responses(path, split="June")] == ["June"]
    with pytest.raises(MechuqError, match="Unknown sheet 'July'"):
        read_responses(path, split="July")


def test_a_header_of_two_rows_is_no_question_and_an_error_no_text(tmp_path):
    book = openpyxl.Workbook()
    for row in [["question", "context", "notes"], [None, None, "by whom"], ["Who?", "#N/A"]]:
        book.active.append(row)
    book.active.merge_cells("A1:A2")
    book.active.merge_cells("B1:B2")
    book.save(tmp_path / "q.xlsx")
    assert [(example.question, example.context) for example in read_examples(tmp_path / "q.xlsx")] == [("Who?", None)]


def test_a_formula_that_was_never_computed_is_no_empty_answer(tmp_path):
    pd.DataFrame({"question": ["Who?", "Why?"], "response": ["Ada", "=B2"], "n": "=1"}).to_excel(tmp_path / "q.xlsx")
    with pytest.raises(MechuqError, match="Row 3 has a formula with no saved value"):
        read_examples(tmp_path / "q.xlsx")
    pd.DataFrame({"question": ["Who?"], "n": "=1"}).to_excel(tmp_path / "q.xlsx")
    assert read_examples(tmp_path / "q.xlsx")[0].question == "Who?"


def test_columns_used_and_ignored():
    row = {"Query": "Who?", "gold": "Ada", "evidence": "Text.", "distractor1": "Bob", "answer_type": "x", "samples": 5}
    with pytest.warns(UserWarning, match=r"Not read: 'evidence', 'distractor1'\. "):
        examples = read_examples([row])
    assert examples.columns_used == {"question": "Query", "answer": "gold"}
    assert examples.columns_ignored == ["evidence", "distractor1", "answer_type", "samples"]


def test_a_part_can_be_left_without_a_column():
    (example,) = read_examples(
        [{"question": "Who?", "options": "fast", "prediction": "x"}], columns={"choices": "", "response": ""}
    )
    assert (example.choices, example.response) == (None, None)


def test_a_blank_response_column_is_refused_unless_it_is_labelled(read):
    with pytest.raises(MechuqError, match="'response' is blank in every row"):
        read("q.csv", "question,response\nWho?,\nWhy?, ")
    assert read("q.csv", "question,response\nWho?,", columns={"response": ""})[0].response is None
    assert read("q.csv", "question,response,correct\nWho?,,no")[0].response == ""


def test_ids_are_those_of_version_1():
    rows = [{"question": "Who?", "answer": ["Ada", "Bob"], "context": "Text."}, {"messages": CHAT, "response": "Ada"}]
    assert [(example.id, example.group) for example in read_examples(rows)] == [
        ("b3cdbd559236812c", "f06dce27b84e18cc"),
        ("53f93834e924eb7c", "d991a24e8e04231c"),
    ]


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
        ("q.csv", "question,answer\nWho?,Ada\n,Bob\n,Cy", "Record 2 has no question"),
        ("q.csv", "id,question\n1,Who?\n1,Why?", "id '1' is used more than once"),
        ("q.csv", "question,response,correct\nWho?,Ada,maybe", "true or false.*'maybe'"),
        ("q.csv", "question,answer,correct\nWho?,Ada,1", "no 'response'"),
        ("q.csv", CLEAN.encode("utf-16"), "not utf-8 text.*encoding"),
        ("q.jsonl", '{"question": "a"}\n\n{"question": \n{', "Line 3 is not valid JSON"),
        ("q.json", "[" * 100_000, "nested too deeply"),
        ("q.json", '{"question": "a", "more": ' + "[" * 100 + "]" * 100 + "}", "limit is 100 levels"),
        ("q.csv", "question,context\nWho?," + "x" * 2_000_001, "Question 1 has .* limit is 2,000,000"),
        ("q.json", '{"question": "' + "x" * 2_000_001 + '"}', "Question 1 has .* limit is 2,000,000"),
        ("q.csv", "question,answer\nWho?," + "x" * 20_001, "reference answer of 20,001"),
        ("q.json", '{"question": "Nice \\ud83d"}', "half of a character.*Nice"),
        ("q.json", '["Who?"]', "not a record"),
        ("q.json", '{"train": [{"question": "a"}], "test": [{"question": "b"}]}', "train, test"),
        ("q.json", '{"data": [{"paragraphs": [{"context": "a"}]}]}', "lacks the field 'qas'"),
        ("q.json", '{"messages": [{"role": "assistant", "content": "Hi"}]}', "no message from the user"),
        ("q.parquet", "question", "not Parquet"),
        ("q.xlsx", "", "not an Excel workbook"),
        ("q.xls", "", "Unknown file type '.xls'"),
        ("q.csv.gz", "question", "not gzip"),
        ("q.json", '[\n{"question": "a"},\n{"question": "b"}\n', "Line 4 is not valid JSON"),
        ("q.json", '{"question": ["a", "b"], "answer": ["c"]}', "'question' has 2, 'answer' has 1"),
        ("q.csv", 'question,answer\n"Who?,Ada\nWhy?,So\nSize?,12"', "Line 2 has a double quote"),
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


@pytest.mark.filterwarnings("ignore::UserWarning")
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


def test_a_cell_that_is_merged_over_rows_belongs_to_each(tmp_path):
    book = openpyxl.Workbook()
    for row in [["Questions"], [], ["context", "question"], ["Text.", "A?"], [None, "B?"], [], [None, "C?"]]:
        book.active.append(row)
    for cells in ("A1:B2", "A4:A6"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "q.xlsx")
    examples = read_examples(tmp_path / "q.xlsx")
    assert [(one.question, one.context) for one in examples] == [("A?", "Text."), ("B?", "Text."), ("C?", None)]


@pytest.mark.parametrize(("name", "separator"), [("q.tsv", "\t"), ("q.csv", ",")])
@pytest.mark.parametrize(
    ("row", "lines"),
    [
        ("B?|One.\nTwo.|b", "3 to 4"),
        ("B?|One.\nTwo.\n\nThree.|b", "3 to 6"),
        ("B?|One.|b\nAnything else?", "3 to 4"),
        ("Tell me\nB?|One.|b", "2 to 3"),
    ],
)
def test_a_line_break_in_a_cell_without_quotes_is_refused(read, name, separator, row, lines):
    with pytest.raises(MechuqError, match=f"Lines {lines} look like one row with a line break"):
        read(name, f"question|context|response\nA?|Text.|a\n{row}\nC?|Text.|c".replace("|", separator))


def test_a_row_may_leave_out_its_last_cells(read):
    examples = read("q.tsv", "question\tanswer\tnote\nA?\ta\tx\nB?\tb\nC?\tc\tx\nD?\n")
    assert [example.references for example in examples] == [["a"], ["b"], ["c"], []]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(("name", "text"), [("q.csv", "question,answer\nWho?,Ada"), ("q.json", '{"question": "Who?"}')])
def test_utf_16_without_its_mark_is_refused_by_name(read, name, text, encoding):
    with pytest.raises(MechuqError, match=f"UTF-16 with no byte order mark.*{encoding}"):
        read(name, text.encode(encoding))
    assert read(name, text.encode(encoding), encoding=encoding) == read(name, text)
