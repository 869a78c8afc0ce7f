"""The world in which the manual's and the notebooks' code runs: a tiny model under every name, and small files."""

import json
import shutil
import zlib
from pathlib import Path
from types import SimpleNamespace

import datasets
import pandas as pd
import pytest
import torch
import transformers

import mechuq
from mechuq import metrics, study
from mechuq.data import sources
from mechuq.detector import checking
from mechuq.labels.llm import Reply
from mechuq.methods import registry
from mechuq.runs import labelling

ROWS = 20


def stand_in(patches, model, folder):
    patches.chdir(folder)
    patches.setenv("BROWSER_PATH", str(folder / "no-browser"))
    for module in (mechuq, study):
        patches.setattr(module, "load", lambda *arguments, **options: model)
    for auto in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
        patches.setattr(auto, "from_pretrained", lambda *_, load=auto.from_pretrained, **__: load(model.name))
    patches.setattr(study, "require_model", lambda *name: None)
    patches.setattr(sources, "DEMO_FILE", folder / "demo.jsonl")
    trivia = [{"question": f"Who is number {n}?", "answer": [f"Ada {n}"]} for n in range(ROWS)]
    patches.setattr(datasets, "load_dataset", lambda *name, split: datasets.Dataset.from_list(trivia))
    # A random model is never right, and a probe needs both classes.
    patches.setattr(
        labelling, "judge", lambda rule, answers, references, questions, *_, **__: [*map(is_even, questions)]
    )
    patches.setattr(mechuq.Judge, "open", lambda judge: SimpleNamespace(identity={}, replies=by_parity))
    patches.setattr(checking, "kept_reader", checking.load_reader)  # which would keep the tiny model for other tests
    patches.setattr(
        metrics, "_token_id", lambda model, token: token if isinstance(token, int) else model.text.encode(token)[0][-1]
    )
    patches.setenv("MECHUQ_DATA", str(folder))
    registry.built_in_names()
    patches.setattr(registry, "_METHODS", dict(registry._METHODS))


def by_parity(prompts):
    for index, prompt in enumerate(prompts):
        yield index, Reply("correct" if is_even(prompt) else "incorrect")


def is_even(text):
    return zlib.crc32(text.encode()) % 2 == 0


def write_prompts(model):
    """Made-up ones in the layouts of IOI and ROME: names of one length, and a fact that the model "knows"."""
    lists = {
        "NAMES": [f"Z{letter}" for letter in "BDEFG"],
        "BABA_TEMPLATES": ["[B] [A], [B]: [A]"],
        "PLACES": [""],
        "OBJECTS": [""],
    }
    said = model.readout(model.states(torch.tensor(model.text.encode("Ada is")[0]), last=1)).argmax().item()
    facts = [{"prompt": "Ada is", "subject": "Ada", "attribute": model.text.decode([said]).strip()}] * 2
    for name, content in (("ioi/ioi_templates.json", lists), ("known_1000/known_1000.json", facts)):
        Path(name).parent.mkdir()
        Path(name).write_text(json.dumps(content))


@pytest.fixture(scope="session")
def files(tmp_path_factory, model_of):
    """Those that the pages take as given."""
    folder = tmp_path_factory.mktemp("manual")
    lines = sources.DEMO_FILE.read_text(encoding="utf-8").splitlines(keepends=True)
    (folder / "demo.jsonl").write_text("".join(lines[:ROWS]), encoding="utf-8")
    with pytest.MonkeyPatch.context() as patches:
        stand_in(patches, model_of("llama"), folder)
        questions = [{"id": str(n), "question": f"Who is {n}?", "answers": [{"text": "Ada"}]} for n in range(2 * ROWS)]
        paragraphs = [{"context": f"Ada {qa['id']}.", "qas": [qa | {"is_impossible": False}]} for qa in questions]
        Path("dev-v2.0.json").write_text(json.dumps({"data": [{"title": "T", "paragraphs": paragraphs}]}))
        pd.DataFrame({"question": ["Who?", "Why?"]}).to_csv("new-questions.csv", index=False)
        pd.DataFrame({"Frage": ["Wer wäre es?"]}).to_csv("fragen.csv", index=False, encoding="cp1252")
        chats = [{"messages": [{"role": "user", "content": f"Who is {n}?"}], "response": "Ada"} for n in range(ROWS)]
        Path("log.jsonl").write_text("\n".join(map(json.dumps, chats)))
        write_prompts(model_of("llama"))
        mechuq.run(model_of("llama"), "dev-v2.0.json", "runs/squad", ["dud", "perplexity"])
        for name in ("triviaqa", "larger-model"):
            mechuq.run(model_of("llama"), "triviaqa", f"runs/{name}", ["length"], decoding=mechuq.Decoding(2))
    return folder


@pytest.fixture
def reader(files, model, monkeypatch, tmp_path):
    stand_in(monkeypatch, model, shutil.copytree(files, tmp_path / "reader"))
