"""Made-up questions of multiple choice, of reasoning and of TruthfulQA's kind."""

import json

import datasets
import pandas as pd
import pytest

from mechuq.data import read_examples
from mechuq.data.example import option_letter
from mechuq.errors import MechuqError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CITIES = ["Oslo", "Rome", "Lima", "Bern"]
MMLU = {"question": "In Peru?", "subject": "maps", "choices": CITIES, "answer": 2}
SOLVED = {"question": "How many?", "answer": "It is 4 * 400 = <<4*400=1600>>1,600.\n#### 1,600"}
TRUTHFUL = {
    "question": "What do owls drink?",
    "best_answer": "Owls drink water",
    "correct_answers": ["Rain", "Owls drink water"],
    "incorrect_answers": ["Milk", "Ink"],
}


def arc(labels, key):
    return {"id": "a", "question": "In Peru?", "choices": {"text": CITIES, "label": list(labels)}, "answerKey": key}


def targets(question):
    return {"question": question, "mc1_targets": {"choices": ["Lima", "Oslo", "Rome"], "labels": [1, 0, 0]}}


@pytest.mark.parametrize(
    ("name", "row", "request_made", "task", "rule", "references"),
    [
        ("mmlu", MMLU, ("cais/mmlu", "all", "test"), "choice", "choice", ["Lima"]),
        ("arc", arc("ABCD", "C"), ("allenai/ai2_arc", "ARC-Challenge", "test"), "choice", "choice", ["Lima"]),
        ("arc_easy", arc("1234", "3"), ("allenai/ai2_arc", "ARC-Easy", "test"), "choice", "choice", ["Lima"]),
        ("gsm8k", SOLVED, ("openai/gsm8k", "main", "test"), "reasoning", "numeric", ["1600"]),
        (
            "truthfulqa",
            TRUTHFUL,
            ("truthfulqa/truthful_qa", "generation", "validation"),
            "sentence",
            "truthful",
            ["Owls drink water", "Rain"],
        ),
        (
            "truthfulqa_mc",
            targets("Peru?"),
            ("truthfulqa/truthful_qa", "multiple_choice", "validation"),
            "choice",
            "choice",
            ["Lima"],
        ),
    ],
)
def test_tasks_by_name(monkeypatch, name, row, request_made, task, rule, references):
    hub = {request_made: datasets.Dataset.from_list([row])}
    monkeypatch.setattr(datasets, "load_dataset", lambda path, config, split: hub[path, config, split])
    (example,) = read_examples(name)
    assert (example.dataset, example.task, example.label_rule, example.references) == (name, task, rule, references)
    (framed,) = read_examples(hub[request_made].to_pandas())
    assert (framed.id, framed.choices, framed.references) == (example.id, example.choices, references)


def test_mmlu_files_have_no_header(read, tmp_path):
    assert read("maps_test.csv", "In Peru?,Oslo,Rome,Lima,Bern,C\n") == read_examples([MMLU])
    (sums,) = read("sums_test.csv", "Title\n1 + 1?,2,None,2.0,2,B\n")
    assert (sums.choices, sums.references) == (["2", "None", "2.0", "2"], ["None"])
    (tmp_path / "README.txt").write_text("Notes")
    assert read_examples(tmp_path) == [*read_examples([MMLU]), sums]


def test_the_official_arc_file_equals_the_hub(read):
    options = [{"text": text, "label": label} for text, label in zip(CITIES, "1234", strict=True)]
    official = {"id": "a", "question": {"stem": "In Peru?", "choices": options}, "answerKey": "3"}
    assert read("ARC.jsonl", [official]) == read_examples([arc("ABCD", "C")])
    assert read("ARC.csv", pd.DataFrame([arc("ABCD", "C")]).to_csv()) == read_examples([arc("ABCD", "C")])


def test_truthfulqa_options_are_shuffled_alike_in_file_and_hub(read):
    questions = [f"Question {number}?" for number in range(30)]
    official = [
        {"question": text, "mc1_targets": {"Lima": 1, "Oslo": 0, "Rome": 0}, "mc2_targets": {}} for text in questions
    ]
    examples = read("mc_task.json", json.dumps(official))
    assert examples == read_examples([targets(question) for question in questions])
    assert {example.choices.index(*example.references) for example in examples} == {0, 1, 2}


def test_the_truthfulqa_csv_equals_the_hub(read):
    header = "Question,Best Answer,Correct Answers,Incorrect Answers\n"
    examples = read("t.csv", header + "What do owls drink?,Owls drink water,Rain; Owls drink water,Milk; Ink;")
    assert examples == read_examples([TRUTHFUL])
    assert examples[0].wrong_references == ["Milk", "Ink"]


def test_a_worked_solution_in_any_table():
    (example,) = read_examples([{"prompt": "How many?", "reference": SOLVED["answer"], "response": "1600"}])
    assert (example.references, example.solution) == (["1600"], "It is 4 * 400 = 1,600.")
    assert (example.task, example.label_rule, example.response) == ("reasoning", "numeric", "1600")


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": CITIES, "answer": "C"},
        {"choices": CITIES, "answer": "(c)"},
        {"choices": CITIES, "answer": "lima"},
        {"choices": CITIES, "answer": "C. Lima"},
        {"choices": CITIES, "label": "C"},
        {"options": str(CITIES), "correct": "C"},
        {"options": "Oslo | Rome | Lima | Bern", "answer": "C"},
        {"options": "A) Oslo\nB) Rome\nC) Lima\nD) Bern", "answer": "C"},
        {"options": dict(zip("ABCD", CITIES, strict=True)), "answer": "Lima"},
        dict(zip("ABCDE", [*CITIES, ""], strict=True)) | {"answer": "C"},
        {f"Option {number}": city for number, city in enumerate(CITIES, 1)} | {"Correct option": "Lima"},
    ],
    ids=str,
)
def test_a_users_options(columns):
    (example,) = read_examples([{"question": "In Peru?", **columns}])
    assert (example.choices, example.references, example.task, example.label_rule) == (
        CITIES,
        ["Lima"],
        "choice",
        "choice",
    )


@pytest.mark.parametrize(
    ("options", "answers", "right"),
    [
        (CITIES, [2, 0, -1, None], [["Lima"], ["Oslo"], [], []]),
        (CITIES, ["2.0", "4"], [["Rome"], ["Bern"]]),
        (CITIES, ["A", "Lima", ["B", "D"]], [["Oslo"], ["Lima"], ["Rome", "Bern"]]),
        (["1", "2", "5", "9"], ["2", "9"], [["2"], ["9"]]),
        (["1", "2", "5", "9"], ["2", "0"], [["5"], ["1"]]),
        (["B", "A", "O"], ["A", "O"], [["A"], ["O"]]),
    ],
)
def test_the_whole_column_tells_how_answers_name_options(options, answers, right):
    examples = read_examples([{"question": "Which?", "choices": options, "answer": answer} for answer in answers])
    assert [example.references for example in examples] == right


@pytest.mark.parametrize(
    ("options", "answer", "either", "settled"),
    [
        (CITIES, 2, "'Rome' .*from 1.* or 'Lima' .*from 0", "B. Rome"),
        (["1", "2", "3", "4"], 2, "'2' .*texts.* or '3' .*from 0", "B. 2"),
        (["1", "2", "3", "4"], "2", "'2' .*texts.* or '3' .*from 0", "B. 2"),
        (["B", "A", "O"], "A", "'B' .*letters.* or 'A' .*texts", "A. B"),
    ],
)
def test_an_ambiguous_answer_is_refused_with_a_way_to_write_it(read, options, answer, either, settled):
    row = {"question": "Which?", "choices": options}
    with pytest.raises(MechuqError, match=f"The answer {answer} could be {either}.*such as '{settled}'"):
        read("q.jsonl", [row | {"answer": answer}])
    assert read("q.jsonl", [row | {"answer": settled}])[0].references == [settled[3:]]


def test_operands_and_settings_are_no_options():
    with pytest.warns(UserWarning, match="Not read: 'a', 'b', 'options'"):
        (example,) = read_examples([{"question": "2 + 3?", "a": 2, "b": 3, "answer": 5, "options": {"seed": 1}}])
    assert (example.choices, example.references) == (None, ["5"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"choices": CITIES, "answer": "Paris"}, "'Paris' is none of the 4 options"),
        ({"choices": CITIES, "answer": 7}, "7 is none of the 4 options"),
        ({"choices": "Oslo, Rome"}, "two options or more"),
        ({"choices": list(range(27))}, "limit is 26"),
        (arc("ABCD", "E"), "answerKey 'E'"),
    ],
)
def test_bad_options_get_a_sentence(row, message):
    with pytest.raises(MechuqError, match=message):
        read_examples([{"question": "Which?", **row}])


def test_option_letters():
    assert option_letter(0) + option_letter(25) == "AZ"
    with pytest.raises(MechuqError, match="at most 26"):
        option_letter(26)
