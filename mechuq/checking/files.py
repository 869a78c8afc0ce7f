"""The files of `mechuq check`: scores as JSONL or CSV, the page, and the work so far."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd

from mechuq.data import Example
from mechuq.drawing.pages import write_page
from mechuq.errors import MechuqError, require_choice
from mechuq.grounding import Source
from mechuq.plots import marked_answers
from mechuq.report.export import to_csv
from mechuq.storing import Row, write_whole

KEYS = ("id", "risk", "spans", "sentences", "question", "answer", "method", "warnings", "error")
MOST_ON_A_PAGE = 1000


class Journal:
    """Records by a key, each on a line that is added as soon as it is known.

    A line that was cut short is ignored. So is a failure, such as a lack of memory, which is then tried again.
    """

    def __init__(self, path: Path | None) -> None:
        self.path, self.records = path, dict[str, Row]()
        for line in path.read_bytes().splitlines() if path and path.exists() else ():
            with suppress(ValueError):
                key, record = json.loads(line)
                if not record["error"]:
                    self.records[key] = record

    def add(self, records: Iterable[tuple[str, Row]]) -> None:
        self.records |= (new := dict(records))
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.writelines(f"\n{json.dumps(pair)}" for pair in new.items())


def require_ours(out: Path) -> None:
    """Earlier scores are replaced, but not once something has been added to them."""
    require_choice("type of file for the scores", out.suffix.lower(), (".jsonl", ".csv"))
    if not out.exists():
        return
    with out.open("rb") as file, suppress(ValueError, TypeError):
        first = file.readline().decode().strip()
        if tuple(first.split(",") if out.suffix.lower() == ".csv" else json.loads(first)) == KEYS:
            return
    raise MechuqError(f"{out} was not written by `mechuq check`, and would be replaced: choose another file.")


def write_scores(out: Path, records: Sequence[Row]) -> None:
    """In a CSV file, the lists are JSON."""
    if out.suffix.lower() == ".csv":
        table = pd.DataFrame(records, columns=KEYS)
        for name in ("spans", "sentences"):
            table[name] = [json.dumps(items, ensure_ascii=False) for items in table[name]]
        text = to_csv(table.assign(warnings=table["warnings"].str.join(" ")))
    else:
        text = "".join(f"{json.dumps(record)}\n" for record in records)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_whole(out, text.encode())


def write_marked_page(path: Path, records: Sequence[Row], examples: Sequence[Example], notes: Sequence[str]) -> None:
    """Riskiest first. Scores that are not calibrated cannot be ranked among risks, so they follow those."""
    pairs = sorted(
        zip(records, examples, strict=True),
        key=lambda pair: (pair[0]["risk"] is None, pair[0]["method"] == "likelihood", -(pair[0]["risk"] or 0)),
    )
    marked = sum(bool(record["spans"]) for record in records)
    counts = f"{marked:,} of {len(records):,} answers have marked words. The riskiest come first."
    if len(pairs) > MOST_ON_A_PAGE:
        counts += f" This page has the first {MOST_ON_A_PAGE:,}, and the file of scores has all."
    shown, title = pairs[:MOST_ON_A_PAGE], f"Checked answers: {examples[0].dataset}"
    sources = [Source.of(example).text for _, example in shown]
    write_page(path, title, marked_answers([record for record, _ in shown], sources, title, [counts, *notes]))
