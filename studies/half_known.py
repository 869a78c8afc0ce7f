"""Write TriviaQA questions for the trial of DUD's directions, of which half were answered rightly in the study's run.

The model knows a fifth of all the questions, so these need fewer traces to compare right answers with wrong ones.
Other shots change its answers, so less than half are right again.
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
