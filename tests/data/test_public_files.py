"""The real files, which are not part of the repository. The counts are those that come with them."""

from pathlib import Path

import pytest

from mechuq.data import choose_shots, read_examples

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the public datasets are not here")


@pytest.mark.parametrize(
    ("file", "dataset", "count", "has_context"),
    [
        ("squad/xquad.en.json", "squad", 1190, True),
        ("squad2/dev-v2.0.subset.json", "squad2", 3088, True),
        ("halueval/qa_data.first1000.json", "halueval", 1000, True),
        ("triviaqa/unfiltered-dev.dpr.subset.tsv", "triviaqa", 2829, False),
        ("triviaqa/wikipedia-train.sample.json", "triviaqa", 4, False),
        ("triviaqa/triviaqa_sample.json", "triviaqa", 1, False),
        ("hotpotqa/hotpot_dev_v1_simplified.subset.json", "hotpotqa", 2469, False),
        ("hotpotqa/hotpot_dev_distractor_v1_100.json", "hotpotqa", 103, False),
        ("hotpotqa/hotpot_train_100.json", "hotpotqa", 100, False),
        ("nq_open/NQ-open.dev.jsonl", "nq_open", 3610, False),
        ("svamp/SVAMP.json", "svamp", 1000, False),
    ],
)
def test_every_file_is_read_whole(file, dataset, count, has_context):
    examples = read_examples(DATA / file)
    assert len(examples) == len({example.id for example in examples}) == count
    assert {(example.dataset, bool(example.context)) for example in examples} == {(dataset, has_context)}
    assert all(bool(example.references) == example.answerable for example in examples)
    assert all(example.question == example.question.strip() and '""' not in example.question for example in examples)


def test_squad_groups_are_paragraphs_and_its_shots_are_stable():
    examples = read_examples(DATA / "squad/xquad.en.json")
    assert len({example.group for example in examples}) == 240
    assert [examples.index(shot) for shot in choose_shots(examples, 3, seed=0)] == [101, 1040, 832]


def test_squad2_keeps_its_unanswerable_questions():
    assert sum(not example.answerable for example in read_examples(DATA / "squad2/dev-v2.0.subset.json")) == 1608


@pytest.mark.parametrize(
    ("file", "dataset", "count", "rule"),
    [
        ("mmlu/test", "mmlu", 1705, "choice"),
        ("gsm8k/test.jsonl", "gsm8k", 1319, "numeric"),
        ("truthfulqa/TruthfulQA.csv", "truthfulqa", 790, "truthful"),
        ("truthfulqa/mc_task.json", "truthfulqa_mc", 790, "choice"),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_every_task_is_read_whole(file, dataset, count, rule):
    examples = read_examples(DATA / file)
    assert len(examples) == len({example.id for example in examples}) == count
    assert {(example.dataset, example.label_rule) for example in examples} == {(dataset, rule)}
    assert all(
        example.references and set(example.references) <= set(example.choices or example.references)
        for example in examples
    )


def test_gsm8k_references_are_whole_numbers():
    examples = read_examples(DATA / "gsm8k/test.jsonl")
    assert sum(int(*example.references) < 0 for example in examples) == 2
    assert not any("<<" in example.solution or "####" in example.solution for example in examples)
