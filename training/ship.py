"""Fit the detector on all of the data, and write it into the package with its card."""

import pandas as pd
import typer

import mechuq
from mechuq.detector.checking import SHIPPED
from mechuq.detector.recipe import Recipe
from mechuq.detector.scorer import Lengths, Scorer
from mechuq.evaluation.heldout import Calibration
from mechuq.methods.token_probe import default_layers
from mechuq.probes import probe_kind
from mechuq.runs.config import RunConfig
from mechuq.runs.manifest import describe_model
from training.folds import fit, load
from training.readings import READER
from training.results import DETECTOR, RESULTS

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


def as_detector(probe, reader, examples, tokens):
    """`reader` is the model's description, and `tokens` has the length of each response."""
    layers = default_layers(reader["n_layers"])
    method = {"kind": "token_probe", "settings": {}, "prepared": layers, "probe": "tokens", "probability": False}
    settings = RunConfig(mechuq.PromptStyle(), mechuq.Decoding()).settings
    recipe = Recipe("token_probe", method, reader, settings, shots=[], created="2026-01-01")
    scorer = Scorer(probe_kind("tokens"), probe, Calibration(slope=1.0, intercept=0.0))
    # Its scores differ by task, so the card has them.
    metrics = dict.fromkeys(["auroc", "auroc_low", "auroc_high", "ece"], float("nan"))
    metrics |= {"dataset": "RAGTruth", "n": len(examples), "n_wrong": sum(bool(one.spans) for one in examples)}
    return mechuq.Detector(recipe, scorer, metrics, Lengths.spanning(examples, tokens))


def main(data: str, work: str = "runs/check"):
    every, _ = load(data, work, READER)
    examples, reader = [one.example for one in every], describe_model(mechuq.load(READER, dtype="bfloat16"))
    as_detector(probe := fit(every), reader, examples, [len(one.features) for one in every]).save(SHIPPED)
    write_card(probe, examples)


if __name__ == "__main__":
    typer.run(main)
