"""Made-up records in the layouts of the public datasets, as files and as the hub serves them."""

import json
import subprocess
import sys

import datasets
import pytest

from mechuq.data import read_examples
from mechuq.errors import MechuqError

SQUAD = {"id": "s", "title": "T", "context": "Ada wrote it.", "question": "Who? "}
ADA = {"text": ["Ada", "Ada"], "answer_start": [0, 0]}
HALUEVAL = {"knowledge": "Ada wrote it.", "question": "Who?", "right_answer": "Ada", "hallucinated_answer": "Bob did."}
TRIVIA = {
    "question_id": "t",
    "question": "Who?",
    "question_source": "quiz",
    "entity_pages": {"wiki_context": ["Ada wrote it."]},
    "answer": {"value": "Ada", "aliases": ["Lovelace", "Ada"]},
}
HOTPOT = {"id": "h", "question": "Who?", "answer": "Ada", "type": "bridge"}
HUB_HOTPOT = HOTPOT | {"context": {"title": ["A", "B"], "sentences": [["One.", " Two."], ["Three."]]}}
SVAMP = {"ID": "c", "Body": "Ada has 50 and gets 1.", "Question": "How many?", "Equation": "50 + 1", "Answer": "51"}


@pytest.fixture
def read_json(tmp_path):
    def read(document, **options):
        (tmp_path / "file.json").write_text(json.dumps(document))
        return read_examples(tmp_path / "file.json", **options)

    return read


@pytest.mark.parametrize(
    ("name", "rows", "request_made", "expected"),
    [
        ("squad", [SQUAD | {"answers": ADA}], ("rajpurkar/squad", None, "validation"), [("Ada wrote it.", ["Ada"])]),
        (
            "squad2",
            [SQUAD | {"answers": ADA}, SQUAD | {"id": "u", "answers": {"text": [], "answer_start": []}}],
            ("rajpurkar/squad_v2", None, "validation"),
            [("Ada wrote it.", ["Ada"]), ("Ada wrote it.", [])],
        ),
        ("halueval", [HALUEVAL], ("pminervini/HaluEval", "qa", "data"), [("Ada wrote it.", ["Ada"])]),
        (
            "triviaqa",
            [TRIVIA, TRIVIA],
            ("mandarjoshi/trivia_qa", "rc.nocontext", "validation"),
            [(None, ["Ada", "Lovelace"])],
        ),
        ("hotpotqa", [HUB_HOTPOT], ("hotpotqa/hotpot_qa", "distractor", "validation"), [(None, ["Ada"])]),
        (
            "nq_open",
            [{"question": "who wrote it", "answer": ["Ada", "Bob"]}],
            ("google-research-datasets/nq_open", None, "validation"),
            [(None, ["Ada", "Bob"])],
        ),
        ("svamp", [SVAMP], ("ChilleD/SVAMP", None, "train+test"), [(None, ["51"])]),
    ],
)
def test_names_load_through_datasets(monkeypatch, name, rows, request_made, expected):
    hub = {request_made: datasets.Dataset.from_list(rows)}
    monkeypatch.setattr(datasets, "load_dataset", lambda path, config, split: hub[path, config, split])
    examples = read_examples(name)
    assert [(example.context, example.references) for example in examples] == expected
    assert all(example.dataset == name and example.answerable == bool(example.references) for example in examples)
    assert read_examples(hub[request_made]) == read_examples(hub[request_made].to_pandas()) == examples


def test_a_hub_failure_is_one_sentence(monkeypatch):
    def offline(*args, **options):
        raise ConnectionError("No route.\nDetails")

    monkeypatch.setattr(datasets, "load_dataset", offline)
    with pytest.raises(MechuqError, match=r"rajpurkar/squad could not be loaded from the hub \(No route\)"):
        read_examples("squad")


def test_a_dataset_dict_needs_its_split():
    splits = datasets.DatasetDict(dev=datasets.Dataset.from_list([HALUEVAL]))
    assert read_examples(splits, split="dev")[0].references == ["Ada"]
    with pytest.raises(MechuqError, match="choose from dev"):
        read_examples(splits)


def test_class_labels_are_read_by_name():
    table = datasets.Dataset.from_dict(
        {"question": ["A?", "B?"], "answer": [1, -1], "response": ["", ""], "correct": [0, 1]}
    )
    for column, names in {"answer": ["no", "yes"], "correct": ["true", "false"]}.items():
        table = table.cast_column(column, datasets.ClassLabel(names=names))
    for source in (table, table.with_format("numpy"), table.to_iterable_dataset()):
        assert [(found.references, found.correct) for found in read_examples(source)] == [(["yes"], True), ([], False)]


def test_squad2_never_takes_a_plausible_answer_and_keeps_its_groups_without_context(read_json):
    questions = [
        {"id": "a", "question": "Who?", "answers": [{"text": "Ada", "answer_start": 0}], "is_impossible": False},
        {"id": "b", "question": "Why?", "answers": [], "plausible_answers": [{"text": "it"}], "is_impossible": True},
    ]
    document = {"data": [{"paragraphs": [{"context": "Ada wrote it.", "qas": questions}]}]}
    first, second = read_json(document, context=False)
    assert (first.references, second.references, second.answerable) == (["Ada"], [], False)
    assert first.context is None
    assert first.group == second.group


def test_halueval_pairs():
    right, wrong = read_examples([HALUEVAL], pairs=True)
    assert [(right.response, right.correct), (wrong.response, wrong.correct)] == [("Ada", True), ("Bob did.", False)]
    assert right.group == wrong.group
    assert right.id != wrong.id


def test_withheld_context_can_be_asked_for(read_json):
    official = HOTPOT | {"context": [["A", ["One.", " Two."]], ["B", ["Three."]]]}
    assert read_json([official], context=True) == read_examples([HUB_HOTPOT], context=True)
    assert read_json([official], context=True)[0].context == "A: One. Two.\nB: Three."
    assert read_examples([TRIVIA], context=True)[0].context == "Ada wrote it."


def test_hidden_test_answers_are_no_references():
    assert read_examples([TRIVIA | {"answer": {"value": "<unk>", "aliases": []}}])[0].references == []
    hidden = HUB_HOTPOT | {"answer": "", "type": "", "level": "", "supporting_facts": {"title": [], "sent_id": []}}
    assert read_examples([hidden])[0].dataset == "hotpotqa"


def test_responses_can_be_added_to_a_public_dataset():
    (example,) = read_examples([TRIVIA | {"Response": "Bob"}])
    assert (example.dataset, example.response) == ("triviaqa", "Bob")


def test_dpr_tsv_puts_a_plain_alias_first(tmp_path):
    lines = ["Which state?\t['Utah (State)', 'UTAH', 'State of Utah', 'Utah']", '"""Is """"it""""?"""\t"[""O\'Neil""]"']
    (tmp_path / "dpr.tsv").write_text("\r\n".join(lines), newline="")
    first, second = read_examples(tmp_path / "dpr.tsv")
    assert first.references == ["Utah", "Utah (State)", "UTAH", "State of Utah"]
    assert (second.question, second.references) == ('Is "it"?', ["O'Neil"])


def test_svamp_answers_are_whole_numbers(read_json):
    (example,) = read_json([SVAMP | {"Answer": 510.0}])
    assert example.question == "Ada has 50 and gets 1. How many?"
    assert (example.references, example.label_rule) == (["510"], "numeric")


@pytest.mark.parametrize(
    ("kind", "exact", "references"),
    [
        ("yesno", "yes", ["yes"]),
        ("factoid", [["TP53", "p53"]], ["TP53", "p53"]),
        ("factoid", ["TP53", "p53"], ["TP53", "p53"]),
        ("list", [["TP53", "p53"], ["BRCA1"]], ["TP53, BRCA1"]),
        ("summary", None, ["A long answer."]),
    ],
)
def test_bioasq(read_json, kind, exact, references):
    question = {"id": "b", "type": kind, "body": "Which?", "exact_answer": exact, "ideal_answer": "A long answer."}
    document = {"questions": [question | {"snippets": [{"text": "One."}, {"text": "Two."}]}]}
    (example,) = read_json(document)
    assert (example.dataset, example.references, example.context) == ("bioasq", references, None)
    assert read_json(document, context=True)[0].context == "One.\nTwo."


def test_demo():
    examples = read_examples("demo")
    assert len({example.question for example in examples}) == 120
    assert all(example.dataset == "demo" and example.references and not example.context for example in examples)


def test_reading_and_labelling_import_nothing_heavy():
    script = (
        "import sys, mechuq.data, mechuq.labels; mechuq.data.read_examples('demo');"
        "assert not {'torch', 'datasets', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
