"""`check` on one answer, beside Hugging Face's pass over the same pairs, and a language model as the reader."""

from functools import partial

import pandas as pd
import typer

import mechuq
from benchmarks.timing import LARGER, hardware, side_by_side
from mechuq.detector.entailment import NLI_MODEL
from mechuq.detector.support import Answer
from mechuq.labels import CrossEncoder
from mechuq.methods.source import Source

FILES = {"QA": "ragtruth_qa", "Summary": "ragtruth_summary", "Data-to-text": "ragtruth_data2txt"}


def main(data: str, answers: int = 3):
    """On the first response to ANSWERS sources of each of RAGTruth's tasks, which lie in the folder DATA."""
    shipped, reader, plain = mechuq.Checker(), mechuq.Checker(LARGER), CrossEncoder(NLI_MODEL)
    for checker in (shipped, reader):
        checker.check("Who kept it?", "It was Anna.", "Anna kept it.")
    table = {}
    for task, name in FILES.items():
        firsts = {one.group: one for one in reversed(mechuq.read_examples(f"{data}/{name}.part.jsonl"))}
        table[task] = pd.concat(
            side_by_side(contenders(shipped, reader, plain, example), 1) for example in [*firsts.values()][:answers]
        ).mean()
    seconds = pd.DataFrame(table).T
    print(hardware(), seconds.round(1), seconds.div(seconds["check"], axis=0).round(1), sep="\n")


def contenders(shipped, reader, plain, example):
    asked = example.question, example.response, example.context
    pairs = [(" ".join(one.premise), one.text) for one in Answer.of(Source.of(example), example.response).claims]
    return {
        "check": partial(shipped.check, *asked),
        "Hugging Face, the same pairs": partial(plain.logits, pairs),
        "SmolLM2-360M as reader": partial(reader.check, *asked),
    }


if __name__ == "__main__":
    typer.run(main)
