"""Fit the detector on all of the data, score it on held-out sources, and write it into the package with its card."""

from collections import Counter
from dataclasses import replace

import pandas as pd
import typer

from mechuq.detector.entailment import NLI_MODEL, Entailer
from mechuq.detector.nli_probe import SHIPPED
from training.folds import fit, load
from training.readings import WORK, every_item
from training.results import DETECTOR, RESULTS, held_out
from training.sets import DATA_TO_TEXT, QA, SUMMARIES

ABOUT = "The detector was trained on {:,} English responses: answers from passages, summaries, and texts about data."
CARD = """# The detector of `mechuq.check`

A token probe on [{model}](https://huggingface.co/{model}) (Laurer et al.; MIT licence).
It holds {weights:,} numbers, and no text. `make detector DATA=<folder>` trains it again, and writes this card.

## Training data

| Responses | From | Labelled by |
|---|---|---|
| {RAGTruth:,} | RAGTruth (Niu et al., 2024; MIT) | People |
| {SummEdits:,} | SummEdits (Laban et al., 2023; Apache 2.0) | People. Spans are the edited words |
| {DeFacto:,} | DeFacto (Liu et al., 2023; MIT) | People. Spans are the words that they corrected |
| {Quintd:,} | Quintd (Kasner and Dušek, 2024; MIT) | People |
| {D2T-Eval:,} | D2T-Eval (Kasner et al., 2025; MIT) | People |
| {Edits:,} | Edits of RAGTruth, and of XQuAD (Artetxe et al., 2020; CC BY-SA 4.0) | The rule that made each |

Many of these are in their sets' test splits, so **do not score this detector on those**.

## Scores

Out of fold by source, on the two thirds of the sources that had no part in the design, with 95% intervals. QA is
RAGTruth's sources that were not chosen for having an error. Each domain of SummEdits was scored by a probe that saw
none of it.

{table}

## Limits

- English only, with responses from models of 2023 and 2024.
- Risks are calibrated to how often those erred, over all the sets together. They are too high for a system that
  rarely errs.
- It judges support by the source, and not truth. A true statement that the source lacks counts as unsupported.
- It judges each sentence alone, against a few sentences of the source. So it misses errors of counting, and can mark a
  sentence that sums up many.
"""


def scores():
    table = pd.read_csv(RESULTS / "held-out.csv", index_col=["method", "task"]).loc[DETECTOR]
    lines = ["| Task | Responses (with a span) | Response AUROC | Sentence AUROC | Character F1 |", "|---" * 5 + "|"]
    for task, row in table.loc[[QA, SUMMARIES, DATA_TO_TEXT, "SummEdits", "DeFacto", "Quintd", "D2T-Eval"]].iterrows():
        cells = [
            f"{row[name]:.2f} ({row[f'{name}_low']:.2f} to {row[f'{name}_high']:.2f})"
            for name in ("response_auroc", "sentence_auroc", "character_f1")
        ]
        lines.append(f"| {task} | {row['n']:,.0f} ({row['wrong']:,.0f}) | {' | '.join(cells)} |")
    return "\n".join(lines)


def write_card(detector, cases):
    probe = detector.probe
    weights = sum(map(len, (probe.ridge_, probe.token_, probe.sentence_, probe.answer_, detector.contradiction)))
    counts = Counter(case.item.dataset for case in cases)
    card = CARD.format(model=NLI_MODEL, table=scores(), weights=weights, **counts)
    (SHIPPED / "README.md").write_text(card, encoding="utf-8")


def trained(cases, entailer, name=NLI_MODEL):
    return replace(fit(cases), nli_model=name, fingerprint=entailer.fingerprint, about=ABOUT.format(len(cases)))


def main(data: str, work: str = WORK):
    cases = load(every_item(data), work)
    (detector := trained(cases, Entailer(NLI_MODEL))).save(SHIPPED)
    held_out(cases)
    write_card(detector, cases)


if __name__ == "__main__":
    typer.run(main)
