"""The world in which the manual's and the notebooks' code runs: a tiny model under every name, and small files."""

import json
import shutil
import zlib
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import datasets
import pandas as pd
import pytest
import torch
import transformers

import mechuq
from mechuq.data.sources import DEMO_FILE
from mechuq.detector.readers import kept_reader
from mechuq.labels.llm import Reply
from tests import shipped, tiny
from tests.manual.pages import quoted_texts
from tests.standins import quick_statistics, replace

ROWS = 20
DEMO = DEMO_FILE.read_text(encoding="utf-8").splitlines(keepends=True)[:ROWS]
NAMES = ["Ada", "Bob", "Eve", "Ida", "Tom"]
STUDIED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a study looks for its files before it loads it


@contextmanager
def standing_in(model, folder):
    def load(*arguments, **options):
        return model

    def judge(rule, answers, references, questions, *arguments, **options):
        """A random model is never right, and a probe needs both classes."""
        return [is_even(question) for question in questions]

    def replies(prompts):
        yield from enumerate(Reply("correct" if is_even(prompt) else "incorrect") for prompt in prompts)

    trivia = [{"question": f"Who is number {n}?", "answer": [f"Ada {n}"]} for n in range(ROWS)]
    with pytest.MonkeyPatch.context() as patches:
        patches.chdir(folder)
        patches.setenv("BROWSER_PATH", str(folder / "no-browser"))
        patches.setenv("MECHUQ_DATA", str(folder))
        quick_statistics(patches)
        replace(patches, mechuq.load, load)
        patches.setitem(vars(mechuq), "load", load)
        replace(patches, mechuq.labels.judge, judge, outside="mechuq.labels")
        replace(patches, DEMO_FILE, folder / "demo.jsonl")
        replace(patches, kept_reader, kept_reader.__wrapped__)  # which would keep the tiny model for other tests
        patches.setattr(mechuq.Judge, "open", lambda judge: SimpleNamespace(identity={}, replies=replies))
        patches.setattr(datasets, "load_dataset", lambda *name, split: datasets.Dataset.from_list(trivia))
        for auto in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
            patches.setattr(auto, "from_pretrained", lambda *_, load=auto.from_pretrained, **__: load(model.name))
        yield


def is_even(text):
    return zlib.crc32(text.encode()) % 2 == 0


@pytest.fixture(scope="session")
def worded_model(tmp_path_factory):
    """Each word that the manual quotes is one token, as it is for a real model. So prompts are short too."""
    folder = tmp_path_factory.mktemp("worded")
    texts = [*quoted_texts(), *DEMO, " ".join(["So", *NAMES]), mechuq.PromptStyle().instruction or ""]
    tokenizer = tiny.tokenizer().train_new_from_iterator(texts, vocab_size=10_000, show_progress=False)
    tokenizer.save_pretrained(folder)
    tiny.hf_model(vocab_size=len(tokenizer)).save_pretrained(folder)
    return mechuq.load(folder, "cpu")


def write_prompts(model):
    """Made-up ones in the layouts of IOI and ROME: names of one token, and a fact that the model "knows"."""
    lists = {"NAMES": NAMES, "BABA_TEMPLATES": ["So [B] [A], [B]: [A]"], "PLACES": [""], "OBJECTS": [""]}
    said = model.readout(model.states(torch.tensor(model.text.encode("Ada is")[0]), last=1)).argmax().item()
    facts = [{"prompt": "Ada is", "subject": "Ada", "attribute": model.text.decode([said]).strip()}] * 2
    for name, content in (("ioi/ioi_templates.json", lists), ("known_1000/known_1000.json", facts)):
        Path(name).parent.mkdir()
        Path(name).write_text(json.dumps(content))


def write_conflicts(model):
    """In the layout of Ortu et al.'s: the model "knows" half of the facts, and goes with half of those passages."""

    def said(text):
        return model.text.decode([model.readout(model.states(torch.tensor(encode(text)), last=1)).argmax().item()])

    def encode(text):
        return model.tokenizer.encode(text, add_special_tokens=False)

    rows = []
    for n, subject in enumerate(f"{first} {second}" for first in NAMES for second in NAMES):
        base, prompt = f"{subject} is", f"Redefine: {subject} is Bob. {subject} is"
        fact, stated = (said(base), said(prompt) if n % 4 else " Bob") if n % 2 == 0 else (" Ada", said(base))
        row = {"prompt": prompt, "base_prompt": base, "target_true": fact, "target_new": stated}
        rows.append(row | {"subject": subject + fact * (n % 6 == 0)})
    for folder in ("comp_mech", "squad"):
        Path(folder).mkdir()
    pd.DataFrame(rows).to_json("comp_mech/gpt2_prompts.jsonl.gz", orient="records", lines=True)
    Path("squad/xquad.en.json").write_text(json.dumps({"data": [{"paragraphs": [{"context": " ".join(NAMES)}]}]}))


@pytest.fixture(scope="session")
def files(tmp_path_factory, worded_model):
    """Those that the pages take as given."""
    folder = tmp_path_factory.mktemp("manual")
    (folder / "demo.jsonl").write_text("".join(DEMO), encoding="utf-8")
    shutil.copytree(worded_model.name, folder / STUDIED_MODEL)
    with standing_in(worded_model, folder):
        questions = [{"id": str(n), "question": f"Who is {n}?", "answers": [{"text": "Ada"}]} for n in range(2 * ROWS)]
        paragraphs = [{"context": f"Ada {qa['id']}.", "qas": [qa | {"is_impossible": False}]} for qa in questions]
        Path("dev-v2.0.json").write_text(json.dumps({"data": [{"title": "T", "paragraphs": paragraphs}]}))
        pd.DataFrame({"question": ["Who?", "Why?"]}).to_csv("new-questions.csv", index=False)
        pd.DataFrame({"Frage": ["Wer wäre es?"]}).to_csv("fragen.csv", index=False, encoding="cp1252")
        chats = [[{"role": "user", "content": f"Who is {n}?"}] for n in range(ROWS)]
        log = [{"messages": chat, "context": f"Ada is {n}.", "response": "Ada"} for n, chat in enumerate(chats)]
        Path("log.jsonl").write_text("\n".join(map(json.dumps, log)))
        write_prompts(worded_model)
        write_conflicts(worded_model)
        short = {"decoding": mechuq.Decoding(4), "progress": False}
        mechuq.run(worded_model, "dev-v2.0.json", "runs/squad", ["dud", "perplexity"], **short)
        mechuq.run(worded_model, "triviaqa", "runs/triviaqa", ["length"], **short)
        shutil.copytree("runs/triviaqa", "runs/larger-model")
    return folder


@pytest.fixture
def reader(files, worded_model, command, tmp_path, tiny_shipped, monkeypatch):
    """A reader of the manual, in a folder of their own, which `command` would otherwise leave."""
    shipped.stand_in(monkeypatch, tmp_path / "shipped", *tiny_shipped[:2])
    with standing_in(worded_model, shutil.copytree(files, tmp_path / "reader")):
        yield
