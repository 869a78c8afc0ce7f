"""Write TriviaQA questions of which the study's model knows about half, for the trial of DUD's two directions.

It knows a fifth of all the questions, so this needs far fewer traces to compare right answers with wrong ones. They
are chosen by the published labels of the run on TriviaQA.
"""

from itertools import chain
from pathlib import Path

import pandas as pd
import typer

import mechuq

HALF_KNOWN = "triviaqa/half-known.jsonl"
SCORES = Path(__file__).parents[1] / "figures/numbers/scores.parquet"


def main(data: Path) -> None:
    by_id = {one.id: one for one in mechuq.read_examples(data / "triviaqa/unfiltered-dev.dpr.subset.tsv")}
    labels = pd.read_parquet(SCORES).query("run == 'triviaqa'").drop_duplicates("id")
    known, unknown = (sorted(labels.loc[labels["correct"] == is_right, "id"]) for is_right in (True, False))
    chosen = [by_id[name] for name in chain.from_iterable(zip(known, unknown, strict=False))]
    rows = [{"question": one.question, "answers": one.references} for one in chosen]
    pd.DataFrame(rows).to_json(data / HALF_KNOWN, orient="records", lines=True)


if __name__ == "__main__":
    typer.run(main)
