"""Is a sentence's evidence the one that people chose? DeFacto has their choice for each summary with an error.

The control is the source's sentence that shares the most content words with the summary.
"""

from pathlib import Path

import numpy as np
import typer
from tqdm import tqdm

from mechuq.detector.entailment import NLI_MODEL, Entailer
from mechuq.detector.support import Answer, cited, entailments
from mechuq.engine.projection import fixed_weights
from mechuq.evaluation.intervals import interval, resample
from mechuq.methods.source import Source, most_overlapping
from training.results import save
from training.sets import records_in, sample

_START = 40  # characters, by which a sentence is known in what people copied


def trial(entailer, record):
    source = Source(record["source"])
    answer = Answer.of(source, record["corrected"])
    places = [cited(answer, *entailments(entailer, [answer]))[0] or (0, 0)]
    places.append(source.sentences[most_overlapping(source, record["corrected"])])
    return [start < end and source.text[start:end][:_START] in record["evidence"] for start, end in places]


def main(data: str, summaries: int = 200):
    records = [
        one for one in records_in(Path(data) / "defacto" / "all.jsonl.gz") if one["has_error"] and one["evidence"]
    ]
    entailer, records = Entailer(NLI_MODEL), sample(records, summaries, lambda one: one["source_id"])
    with fixed_weights():
        ours, overlap = np.array([trial(entailer, record) for record in tqdm(records)], dtype=float).T
    table = []
    for name, values in {"evidence": ours, "word overlap": overlap, "difference": ours - overlap}.items():
        low, high = interval(resample(lambda some, values=values: values[some].mean(), range(len(values)), 0))
        table.append({"choice": name, "n": len(values), "agrees": values.mean(), "low": low, "high": high})
    save(table, "evidence")


if __name__ == "__main__":
    typer.run(main)
