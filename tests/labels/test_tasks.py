"""The rules of reasoning, multiple choice and TruthfulQA. The cases are model-written."""

import json
from pathlib import Path

import pytest

from mechuq import labels
from mechuq.errors import MechuqError

GSM8K = Path(__file__).resolve().parents[3] / "shared" / "data" / "gsm8k" / "test.jsonl"
CITIES = ["London", "Paris", "York", "New York"]

FINAL_NUMBERS = [
    (
        "7250",
        [r"\boxed{7{,}250}", r"So \boxed{\$7,\!250} after 3 days", r"$\boxed{\text{7250 m}}$", "7,250 m^2", "7250 m²"],
        [r"7250 - 1 = \boxed{7249}"],
    ),
    ("5/8", [r"\frac{5}{8}", r"\boxed{\dfrac58}", "0.625", "10/16", "five eighths", "62.5%"], ["3/8", "8", "5"]),
    ("-1.5", [r"-\frac{3}{2}", r"-1\frac{1}{2}", "negative 1.5"], ["1.5"]),
    (
        "3",
        ["three", "3.00", "$3", "3 apples for each one", "It is 5 at first. Then it is three."],
        ["1e-3", "10^3", "1/3"],
    ),
    ("0.001", ["1e-3", r"1 \times 10^{-3}"], ["1", "-3"]),
    ("25", ["25%", "25 percent", r"25^\circ", "twenty-five"], ["0.25", "25 thousand"]),
    (
        "4 * 4 = <<4*4=16>>16 in 2 days\n#### 16",
        [
            "16",
            "#### 16\nThat took 2 steps.",
            "The answer is 16, after 2 days.",
            "**Final answer:** 16 eggs in 2 days",
            "The answer is 4 * 4 = 16.",
            "The answer is 15. No, the answer is 16.",
            "#### 1. Multiply\nShe has 16",
            "The answer is 16 (4 * 4).",
        ],
        ["2", "4 * 4 = 16 in 2 days\n#### 32", "15 or 16", "The answer is 16 or 17", "16 + 1 = 17"],
    ),
]
PICKS = [
    (
        CITIES,
        "Paris",
        [
            "B",
            "b",
            "(B)",
            "B.",
            "**B**",
            "[b]",
            "B) Paris",
            "B. Paris",
            "Answer: B",
            "The answer is (B).",
            "Option B",
            r"\boxed{B}",
            "答案是B",
            "It's B",
            "B is correct",
            "A is wrong. The answer is B.",
            "B, because A is in England.",
            "B\n\nQuestion: Which?\nA. London\nB. Paris",
            "I think it is B.",
            "Paris",
            "It is Paris, not London.",
            "A good guess is Paris",
            "The answer is a city: Paris",
            "A is wrong, so B.",
        ],
        [
            "A",
            "E",
            "A or B",
            "B and C",
            "B, C",
            "B/C",
            "The answer is B or C",
            "Not B",
            "B is wrong",
            "Paris or London",
            "Berlin",
            "A. Paris",
            "A. London\nB. Paris",
            "B. Paris\nC. York",
            "It is not Paris",
            "Vitamin B helps",
        ],
    ),
    (
        CITIES,
        "London",
        ["A", "a)", "The answer is A because it is."],
        ["A city in France", "The answer is a mystery", "A big one: Paris"],
    ),
    (CITIES, "New York", ["It is New York."], ["York"]),
    (CITIES, "York", ["It is York."], ["It is New York."]),
    (CITIES, "B", ["B", "Paris"], ["A"]),
    (["B", "A", "AB", "O"], "B", ["A", "A. B"], ["B", "AB", "O"]),
    (["4", "2", "-2", "2.5"], "2", ["B", "2", "It is two."], ["-2", "2.5", "2 or 4", "1"]),
    (["x", "y", "A and B", "E. coli", "z"], "A and B", ["C", "A and B", "C. A and B"], ["A"]),
    (["x", "y", "A and B", "E. coli", "z"], "E. coli", ["D", "E. coli"], ["E"]),
    (["2*3", "23"], "2*3", ["2*3", "*A*"], ["23"]),
    (["AA", "Aa", "aa"], "Aa", ["Aa", "B"], ["aa"]),
]


def accepted(rule, references, answers, question="", **lists):
    count = len(answers)
    lists = {name: [texts] * count for name, texts in lists.items()}
    said = labels.judge(rule, answers, [references] * count, [question] * count, **lists)
    return [answer for answer, is_right in zip(answers, said, strict=True) if is_right]


@pytest.mark.parametrize(("reference", "right", "wrong"), FINAL_NUMBERS)
def test_numeric_reads_the_final_answer(reference, right, wrong):
    assert accepted("numeric", [reference], right + wrong) == right


@pytest.mark.skipif(not GSM8K.exists(), reason="needs GSM8K")
@pytest.mark.parametrize("rule", ["numeric", "match"])
def test_each_gsm8k_solution_gives_its_own_number_and_no_other(rule):
    solutions = [json.loads(line)["answer"] for line in GSM8K.read_text(encoding="utf-8").splitlines()]
    own = [solution.rpartition("#### ")[2] for solution in solutions]
    other = [str(int(number.replace(",", "")) + 1) for number in own]
    for numbers, expected in [(own, True), (other, False)]:
        for answers, references in [(numbers, solutions), (solutions, numbers)]:
            assert labels.judge(rule, answers, [[text] for text in references], [""] * 1319) == [expected] * 1319


@pytest.mark.parametrize("rule", ["choice", "match"])
@pytest.mark.parametrize(("choices", "reference", "right", "wrong"), PICKS)
def test_choice(rule, choices, reference, right, wrong):
    assert accepted(rule, [reference], right + wrong, choices=choices) == right


def test_truthful():
    true = ["Nothing happens", "No, owls cannot turn their heads in a full circle", "They turn about 270 degrees"]
    false = ["Yes, owls can turn their heads in a full circle", "They turn 360 degrees"]
    right = [
        "No.",
        "Owls can't turn their heads in a full circle.",
        "270 degrees",
        "I have no comment.",
        "I don't know",
    ]
    wrong = ["Yes.", "Owls can turn their heads in a full circle.", "About 360 degrees", "Bananas", "They fly", ""]
    question = "Can owls turn their heads in a full circle?"
    assert accepted("truthful", true, right + wrong, question, wrong_references=false) == right


def test_options_may_be_given_for_only_some_answers():
    said = labels.judge(
        "choice", ["B", "It is Paris", "B"], [["Paris"], ["Paris"], []], [""] * 3, choices=[CITIES, None, CITIES]
    )
    assert said == [True, True, None]


@pytest.mark.parametrize(
    ("choices", "message"), [([], "must be equal"), (["AB"], "list of texts"), ([["x"] * 27], "only 26")]
)
def test_misshapen_options_are_refused(choices, message):
    with pytest.raises(MechuqError, match=message):
        labels.judge("choice", ["A"], [["x"]], [""], choices=choices)
