"""A reader's view of RAGTruth, kept on disk source by source, so that probes can be tried with no model."""

from collections import defaultdict
from dataclasses import fields
from pathlib import Path

import numpy as np
import typer
from tqdm import tqdm

import mechuq
from mechuq.data import seed_for
from mechuq.data.benchmarks import DESCRIBE, SUMMARISE
from mechuq.engine.projection import fixed_weights
from mechuq.methods.contrast import Contrast, contrast, response_ids
from mechuq.methods.source import Source
from mechuq.methods.token_probe import default_layers

READER, SMALLER = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


def is_development(example):
    """A third of the sources, on which the design was chosen. They train the probe, and are in no reported score."""
    return seed_for(0, "development", example.group) % 3 == 0


def task_of(example):
    return {SUMMARISE: "Summaries", DESCRIBE: "Data-to-text"}.get(example.question, "QA")


def by_source(data):
    sources = defaultdict(list)
    for example in mechuq.read_examples(data):
        sources[example.group].append(example)
    return sorted(sources.values(), key=lambda examples: (not is_development(examples[0]), examples[0].group))


def folder_of(work, reader):
    return Path(work) / reader.rpartition("/")[2]


def stored(folder, examples):
    """The tokens and the `Contrast` of each response to one source."""
    with np.load(folder / f"{examples[0].group}.npz") as arrays:
        return [
            (arrays[f"{e.id}/tokens"].tolist(), Contrast(*(arrays[f"{e.id}/{f.name}"] for f in fields(Contrast))))
            for e in examples
        ]


def main(data: str, work: str = "runs/check", reader: str = READER, dtype: str = "bfloat16", development: bool = False):
    """Read DATA, or only its development sources. It resumes."""
    model, folder = mechuq.load(reader, dtype=dtype), folder_of(work, reader)
    folder.mkdir(parents=True, exist_ok=True)
    layers = default_layers(model.n_layers)
    wanted = [examples for examples in by_source(data) if is_development(examples[0]) or not development]
    with fixed_weights():
        for examples in tqdm([some for some in wanted if not (folder / f"{some[0].group}.npz").exists()]):
            ids, arrays = [response_ids(model, example.response) for example in examples], {}
            for example, own, found in zip(
                examples, ids, contrast(model, Source.of(examples[0]), ids, layers), strict=True
            ):
                arrays[f"{example.id}/tokens"] = model.text.pieces(own.tolist())
                arrays |= {f"{example.id}/{name}": _halved(value) for name, value in vars(found).items()}
            np.savez(folder / "unfinished.npz", **arrays)
            (folder / "unfinished.npz").replace(folder / f"{examples[0].group}.npz")


def _halved(value):
    return value.astype(np.float16) if np.asarray(value).dtype == np.float32 else value


if __name__ == "__main__":
    typer.run(main)
