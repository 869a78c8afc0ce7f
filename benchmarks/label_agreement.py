"""How often each label rule agrees with people, on EVOUNA and NQ301, and what each part of `match` is worth.

A hash of the question splits all the sets alike. `match` was developed on one half, and the other is held out.
"""

import hashlib
import json
import random
import re
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Annotated
from unittest.mock import patch

import numpy as np
import pandas as pd
import typer

from mechuq import labels
from mechuq.labels.words import words_of

WITHOUT_A_MODEL = ["match", "rouge_l", "rouge_l:0.3", "f1", "exact_match", "numeric"]
SYSTEMS = ["fid", "gpt35", "chatgpt", "gpt4", "newbing"]
RESAMPLES = 2000
# Each part of `match`: its function, and what that returns when it is switched off.
PARTS = {
    "partial mentions": ("match.partial_mentions", ()),
    "paraphrases": ("mentions._is_paraphrased", False),
    "replaced words": ("mentions._replaced", ()),
    "dates": ("match.dates_in", []),
    "spacing": ("mentions._respaced", ()),
    "adjectives": ("match.adjective_mentions", ()),
    "lookalikes": ("match._Reading._means_something_else", False),
    "repeating the question": ("match._Reading._repeats_question", False),
    "the question's options": ("match._other_options", []),
    "denials": ("match.is_denied", False),
    "guesses": ("match.is_hedged", False),
}


def key_of(question):
    return " ".join(re.findall(r"\w+", question.lower()))


def half_of(question):
    return "held-out" if hashlib.sha256(key_of(question).encode()).digest()[0] % 2 else "development"


def read_evouna(data, name="NQ"):
    records = json.loads((data / "evouna" / f"{name}.json").read_text(encoding="utf-8"))
    rows = [
        (record["question"], record["golden_answer"].split("/"), record[f"answer_{system}"], record[f"judge_{system}"])
        for record in records
        if not record["improper"]
        for system in SYSTEMS
        if record[f"answer_{system}"] is not None
    ]
    return table_of(rows)


def read_nq301(data):
    lines = (data / "nq_open" / "NQ-open.dev.jsonl").read_text(encoding="utf-8").splitlines()
    references = {key_of(record["question"]): record["answer"] for record in map(json.loads, lines)}
    judged = pd.read_csv(data / "nq301" / "NQ301_human.tsv", sep="\t", dtype=str, keep_default_na=False)
    rows = [
        (question, references[key_of(question)], answer, verdict == "Yes")
        for question, answer, verdict in judged[["Question", "Model answer", "Acceptable?"]].to_numpy()
    ]
    return table_of(rows)


def read_sets(data):
    names = [name for name in ("NQ", "TQ") if (data / "evouna" / f"{name}.json").exists()]
    return {f"EVOUNA-{name}": read_evouna(data, name) for name in names} | {"NQ301": read_nq301(data)}


def table_of(rows):
    table = pd.DataFrame(rows, columns=["question", "references", "answer", "people"])
    return table.astype({"answer": str, "people": bool}).assign(half=table["question"].map(half_of))


def some_questions(table, count):
    questions = sorted(set(table["question"]))
    return table[table["question"].isin(random.Random(0).sample(questions, min(count, len(questions))))]


def accuracy_and_kappa(counts):
    """From counts [..., 4]: both say wrong, only the rule says right, only people say right, both say right."""
    neither, only_rule, only_people, both = np.moveaxis(counts / counts.sum(-1, keepdims=True), -1, 0)
    by_chance = (both + only_rule) * (both + only_people) + (neither + only_rule) * (neither + only_people)
    return neither + both, (neither + both - by_chance) / (1 - by_chance)


def judged(table, rule, model=None):
    said = labels.judge(rule, list(table["answer"]), list(table["references"]), list(table["question"]), model)
    return np.array(said, dtype=bool)


def agreement(table, said):
    """The intervals are 95%, from resampling whole questions."""
    cells = 2 * table["people"].to_numpy() + said
    by_question = pd.DataFrame(np.eye(4)[cells]).groupby(table["question"].to_numpy()).sum().to_numpy()
    draws = np.random.default_rng(0).integers(len(by_question), size=(RESAMPLES, len(by_question)))
    accuracies, kappas = accuracy_and_kappa(by_question[draws].sum(1))
    counts = by_question.sum(0)
    accuracy, kappa = accuracy_and_kappa(counts)
    return {
        "questions": len(by_question),
        "answers": len(table),
        "accuracy": "{:.1%} ({:.1%} to {:.1%})".format(accuracy, *np.percentile(accuracies, [2.5, 97.5])),
        "kappa": "{:.2f} ({:.2f} to {:.2f})".format(kappa, *np.percentile(kappas, [2.5, 97.5])),
        "wrongly accepted": int(counts[1]),
        "wrongly rejected": int(counts[2]),
    }


def without(table, parts):
    with ExitStack() as patches:
        for function, nothing in map(PARTS.get, parts):
            patches.enter_context(patch(f"mechuq.labels.{function}", lambda *_, nothing=nothing: nothing))
        return judged(table, "match")


def ablations(table):
    """For each part, the labels that it mends and those that it spoils, and the agreement without it."""
    read = cache(words_of)  # which takes most of the time
    with patch("mechuq.labels.match.words_of", read), patch("mechuq.labels.mentions.words_of", read):
        is_right = judged(table, "match") == table["people"]
        for name, parts in ({name: [name] for name in PARTS} | {"all of these": PARTS}).items():
            said = without(table, parts)
            was_right = said == table["people"]
            changes = {"mends": (is_right & ~was_right).sum(), "spoils": (was_right & ~is_right).sum()}
            yield {"without": name} | changes | agreement(table, said)


def main(
    data: Annotated[Path, typer.Argument(help="The folder that holds evouna/, nq301/ and nq_open/.")],
    rule: list[str] = WITHOUT_A_MODEL,
    half: list[str] = ["held-out", "development"],  # noqa: B006
    model: Annotated[str | None, typer.Option(help="The helper model of bertscore or nli.")] = None,
    questions: Annotated[int | None, typer.Option(help="Take a seeded sample of this many from each half.")] = None,
    ablate: Annotated[bool, typer.Option(help="Switch off each part of match in turn.")] = False,
):
    rows = []
    for name, table in read_sets(data).items():
        for part in half:
            some = some_questions(table[table["half"] == part], questions or len(table))
            by_rule = ({"rule": each} | agreement(some, judged(some, each, model)) for each in rule)
            rows += [{"set": name, "half": part} | row for row in (ablations(some) if ablate else by_rule)]
    print(pd.DataFrame(rows).to_string(index=False))


if __name__ == "__main__":
    typer.run(main)
