"""Write TriviaQA questions of which the study's model knows about half, for the trial of DUD's two directions.

It knows a fifth of all the questions, so this needs far fewer traces to compare right answers with wrong ones. None
of them is among the first 1,000 of the seeded sample, which the other runs use.
"""

from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import typer

import mechuq
from mechuq.runs.start import plan_run

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
STUDIED, ASKED = 1000, 320


def main(data: Path) -> None:
    if (out := data / "triviaqa/half-known.jsonl").exists():
        return
    with TemporaryDirectory() as scratch:
        examples = mechuq.read_examples(data / "triviaqa/unfiltered-dev.dpr.subset.tsv")
        unstudied = plan_run(None, examples, Path(scratch, "plan"), ["length"]).pool[STUDIED:]
        run = mechuq.run(mechuq.load(MODEL, dtype="float32"), unstudied, Path(scratch, "run"), ["length"], limit=ASKED)
        table = run.table()
    by_id = {example.id: example for example in unstudied}
    known, unknown = (table.loc[table["correct"] == is_right, "id"] for is_right in (True, False))
    chosen = [by_id[name] for name in chain.from_iterable(zip(known, unknown, strict=False))]
    rows = [{"question": one.question, "answers": list(one.references)} for one in chosen]
    pd.DataFrame(rows).to_json(out, orient="records", lines=True)


if __name__ == "__main__":
    typer.run(main)
