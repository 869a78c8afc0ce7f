"""The files in studies/, from end to end, with tiny stand-ins for their models and made-up records for their data."""

import json
from dataclasses import replace
from pathlib import Path

import datasets
import pandas as pd
import pytest

import mechuq
from mechuq import study
from mechuq.data.sources import HUB
from mechuq.labels import NLI_MODEL, SIMILARITY_MODEL, pretrained
from tests import tiny

STUDIES = Path(__file__).parents[2] / "studies"
FAMILIES = {"qwen": "qwen2", "gemma": "gemma2", "mistral": "mistral"}


def family(model):
    return next((FAMILIES[key] for key in FAMILIES if key in model.lower()), "llama")


def record(dataset, number):
    question, passage = f"Who {number}?", f"Ada {number}."
    squad = {"id": str(number), "title": "T", "context": passage, "question": question}
    squad["answers"] = {"text": ["Ada"], "answer_start": [0]}
    return {
        "squad": squad,
        "squad2": squad,
        "halueval": {"knowledge": passage, "question": question, "right_answer": "Ada", "hallucinated_answer": "Bob"},
        "triviaqa": {
            "question_id": str(number),
            "question": question,
            "question_source": "",
            "answer": {"value": "Ada", "aliases": []},
        },
        "hotpotqa": {"id": str(number), "question": question, "answer": "Ada", "type": "bridge"},
        "nq_open": {"question": question, "answer": ["Ada"]},
        "mmlu": {"question": question, "subject": "names", "choices": ["Ada", "Bob"], "answer": 0},
        "svamp": {"ID": str(number), "Body": passage, "Question": "How many?", "Equation": "1", "Answer": "1"},
        "bioasq": {"id": str(number), "type": "factoid", "body": question, "exact_answer": ["Ada"], "snippets": []},
    }[dataset]


@pytest.fixture
def stand_ins(monkeypatch, tmp_path, model_of):
    """Everything that would come from the hub."""
    names = {found.repository: name for name, found in HUB.items()}
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda path, config, split: datasets.Dataset.from_list([record(names[path], number) for number in range(5)]),
    )
    nli = tiny.save_helper(tmp_path / "nli", "neutral", "entailment", "contradiction")
    similarity = tiny.save_helper(tmp_path / "similarity", "score")
    helpers = {NLI_MODEL: nli, "microsoft/deberta-v2-xlarge-mnli": nli}
    helpers |= {SIMILARITY_MODEL: similarity, "cross-encoder/stsb-roberta-large": similarity}
    start = pretrained.Pretrained.__init__
    monkeypatch.setattr(
        pretrained.Pretrained,
        "__init__",
        lambda self, kind, name, *rest, **more: start(self, kind, helpers[name], *rest, **more),
    )
    monkeypatch.setattr("mechuq.labels.rules.bertscore", lambda pairs, *model: [0.0] * len(pairs))
    monkeypatch.setattr(study, "require_model", lambda *name: None)
    monkeypatch.setattr(
        study,
        "load",
        lambda name, **options: model_of(family(name)),
    )


def shrunk(entry):
    """With short answers, and made-up records in place of a file's."""
    if entry.data and entry.data not in HUB:
        path = Path(entry.data)
        records = [record(path.parent.name, number) for number in range(5)]
        path = path.with_suffix(".json")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"questions": records} if path.parent.name == "bioasq" else records))
        entry = replace(entry, data=str(path))
    return replace(entry, options={**entry.options, "max_new_tokens": 2, "limit": 1})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize(("name", "count"), [("replication", None), ("dud-paper", 20), ("flue-paper", 80)])
def test_a_study_runs_to_its_report(tmp_path, name, count):
    whole = mechuq.read_study(STUDIES / f"{name}.toml", tmp_path / "out", tmp_path)
    assert count in (None, len(whole.entries))  # the runs of the replication are checked against figures/
    # The other models would repeat the same work on the same stand-in.
    firsts = {(entry.data, entry.options.get("preset")): entry for entry in reversed(whole.entries) if entry.data}
    kept = [*firsts.values(), *{family(entry.model): entry for entry in whole.entries if entry.data}.values()]
    names = {entry.name for entry in kept}
    whole = replace(
        whole, entries=[shrunk(one) for one in whole.entries if one.name in names or one.answers_of in names]
    )
    runs = whole.run(progress=False)
    metrics = pd.read_csv(whole.report(runs, []).with_name("metrics.csv"))
    assert metrics["run"].nunique() == len(whole.entries)
    assert not metrics.loc[metrics["method"] != "verbalized", "failures"].any()
    assert (metrics.loc[metrics["method"] != "verbalized", "n"] == 1).all()
