"""EVOUNA, whose short answers five other systems wrote with no passage: does a fitted detector beat the likelihood?

The reader's own answers are the stored development set of TriviaQA, from `benchmarks.combined.features`.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import typer

import mechuq
from benchmarks.combined import designs
from benchmarks.label_agreement import SYSTEMS, read_evouna, some_questions
from mechuq.evaluation.intervals import interval, resample
from mechuq.evaluation.metrics import auroc
from mechuq.probes import CombinedProbe
from training.results import save

READER = "HuggingFaceTB/SmolLM2-360M-Instruct"
COLUMNS = ["score", "all answers", "within one system", "lead over perplexity", "lead within one system"]
LIKELIHOODS = ["perplexity", "sequence_probability", "least_likely_token"]


def examples(data, questions):
    table = read_evouna(data)
    table = table[table.groupby("question")["answer"].transform("size") == len(SYSTEMS)]
    table = pd.concat(some_questions(half, questions) for _, half in table.groupby("half"))
    for number, row in enumerate(table.itertuples()):
        name = f"{row.half}/{SYSTEMS[number % len(SYSTEMS)]}/{number}"
        yield mechuq.Example(name, f"{row.question.rstrip('?')}?", response=row.answer, correct=row.people)


def scores(run, wrong, half, system):
    features, prepared = run.features("combined"), run.methods["combined"].prepared
    learns = half == "development"

    def fitted(X, y):
        probe = CombinedProbe(prepared["starts"], prepared["variances"], prepared["has_offset"])
        return probe.fit(X, y).decision_function(features)

    own = designs.load("triviaqa-360M")
    unseen = {name: fitted(features[rows := learns & (system != name)], wrong[rows]) for name in SYSTEMS}
    return {name: run.table[name].to_numpy() for name in LIKELIHOODS} | {
        "length": run.table["length"].to_numpy(),
        "fitted on the reader's own answers": fitted(designs.features_of(own), [one["wrong"] for one in own]),
        "fitted on EVOUNA's other systems": np.choose([SYSTEMS.index(name) for name in system], [*unseen.values()]),
        "fitted on EVOUNA": fitted(features[learns], wrong[learns]),
    }


def main(data: Path, questions: int = 250, work: Path = Path("runs/evouna")):
    """DATA is the folder that holds evouna/. Each half of the questions gives so many."""
    model, methods = lambda: mechuq.load(READER, dtype="bfloat16"), ["combined", "length", *LIKELIHOODS]
    run = mechuq.run(model, list(examples(data, questions)), work, methods, shots=0)
    wrong, (half, system, _) = (
        ~run.table["correct"].to_numpy(bool),
        run.table["id"].str.split("/", expand=True).T.values,
    )
    found, test = scores(run, wrong, half, system), np.flatnonzero(half == "held-out")

    def aurocs(rows, score):
        by_system = [rows[system[rows] == name] for name in SYSTEMS]
        return np.array(
            [auroc(wrong[rows], score[rows]), np.mean([auroc(wrong[own], score[own]) for own in by_system])]
        )

    def cells(statistic, form):
        spread = resample(lambda rows: statistic(test[rows]), run.table["group"].to_numpy()[test], seed=0)
        ranges = zip(statistic(test), map(interval, spread.T), strict=True)
        return ["{0:{3}} ({1:{3}} to {2:{3}})".format(value, *bounds, form) for value, bounds in ranges]

    def row(name):
        own = cells(lambda rows: aurocs(rows, found[name]), ".2f")
        leads = cells(lambda rows: aurocs(rows, found[name]) - aurocs(rows, found["perplexity"]), "+.3f")
        return dict(zip(COLUMNS, [name, *own, *leads], strict=True))

    save(table := pd.DataFrame(map(row, found)), "evouna")
    print(f"{wrong[test].sum()} of {len(test)} held-out answers are wrong.\n{table.to_string()}")


if __name__ == "__main__":
    typer.run(main)
