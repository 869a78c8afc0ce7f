"""Fit the detector on all of the data, and write it into the package with its card."""

import pandas as pd
import typer

import mechuq
from mechuq.checking.trained import SHIPPED, Trained
from mechuq.detector.scorer import Scorer
from mechuq.evaluation.calibration import Calibration
from mechuq.grounding import default_layers
from mechuq.probes import probe_kind
from mechuq.runs.describing import describe_model
from training.folds import fit, load
from training.readings import READER
from training.results import DETECTOR, RESULTS

ABOUT = "The detector was trained on {:,} English responses in RAGTruth: QA, summaries and data-to-text."
CARD = """# The detector of `mechuq.check`

A token probe on [{reader}](https://huggingface.co/{reader}), read in bfloat16.
It holds {weights:,} numbers, and no text.
`make detector DATA=<RAGTruth>` trains it again, and writes this card.

## Training data

{responses:,} responses of six models to {sources} sources, from RAGTruth (Niu et al., ACL 2024; MIT licence), whose
annotators marked the spans that a source contradicts or does not support. Most of these sources are in RAGTruth's test
split, so **do not score this detector on that split**.

## Scores

Out of fold by source, on the two thirds of the sources that had no part in the design, with 95% intervals.

{table}

## Limits

- English, and three tasks: answers from web passages, summaries of news, and overviews of businesses from JSON.
- The responses are from models of 2023, and have 100 to 200 words. Risks are calibrated to how often
  those erred, over all three tasks together. On data-to-text, an answer's risk is least well calibrated.
- It judges support by the source, and not truth. A true statement that the source lacks counts as unsupported.
- It can miss a contradiction that is made of the source's own words.
"""


def scores():
    table = pd.read_csv(RESULTS / "held-out.csv", index_col="method").loc[DETECTOR]
    lines = ["| Task | Responses (with a span) | Response AUROC | Sentence AUROC | Character F1 |", "|---" * 5 + "|"]
    for row in table.to_dict("records"):
        cells = [
            f"{row[name]:.2f} ({row[f'{name}_low']:.2f} to {row[f'{name}_high']:.2f})"
            for name in ("response_auroc", "sentence_auroc", "character_f1")
        ]
        lines.append(f"| {row['task']} | {row['n']} ({row['wrong']}) | {' | '.join(cells)} |")
    return "\n".join(lines)


def write_card(probe, examples):
    weights = sum(len(part) for part in (probe.ridge_, probe.token_, probe.sentence_, probe.answer_))
    counts = {"responses": len(examples), "sources": len({one.group for one in examples}), "weights": weights}
    (SHIPPED / "README.md").write_text(CARD.format(reader=READER, table=scores(), **counts))


def main(data: str, work: str = "runs/check"):
    every, _ = load(data, work, READER)
    model, probe = mechuq.load(READER, dtype="bfloat16"), fit(every)
    scorer = Scorer(probe_kind("tokens"), probe, Calibration(slope=1.0, intercept=0.0))
    Trained(describe_model(model), default_layers(model.n_layers), scorer, ABOUT.format(len(every))).save(SHIPPED)
    write_card(probe, [one.example for one in every])


if __name__ == "__main__":
    typer.run(main)
