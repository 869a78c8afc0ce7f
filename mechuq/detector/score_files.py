"""Files of scores, and the work that leads to one. Nothing that a user wrote, or that was scored before, is lost."""

import hashlib
import io
import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import regex
from tqdm.auto import tqdm

from mechuq.data import Example
from mechuq.drawing.pages import marked_answers, write_page
from mechuq.errors import MechuqError
from mechuq.methods.source import Source
from mechuq.storing import Row, digest, to_csv, write_whole

CHECK_COLUMNS = ("id", "risk", "spans", "sentences", "question", "answer", "method", "warnings", "error")
SCORE_COLUMNS = ("id", "question", "answer", "risk", "keep", "quadrant", "warnings", "error")
_MOST_ON_A_PAGE = 1000
_OPENS_A_JOURNAL = regex.compile(rb'\r?\n\["[0-9a-f]{16}", \{')

# From examples to the index and the record of each, in any order. That of a failure also says if it is `final`.
Scoring = Callable[[list[Example]], Iterable[tuple[int, Row]]]


class Journal:
    """The records of a file that is being scored, each on a line that is added as soon as it is known.

    A line that was cut short is ignored. A failure is not written down, and so is tried again.

    Attributes:
        is_final: False once an example has met an error that another try might not, such as a lack of memory.
    """

    def __init__(self, path: str | Path | None) -> None:
        self.path = Path(path).expanduser() if path else None
        if self.path and self.path.is_dir():
            self.path /= "scores.unfinished"
        content = self.path.read_bytes() if self.path and self.path.exists() else b""
        if not _OPENS_A_JOURNAL.match(content, partial=True):
            raise MechuqError(f"{self.path} was not written by mechuq, and is where it keeps its work: move that file.")
        self.is_final = True
        self._records: dict[str, Row] = {}
        for line in content.splitlines():
            with suppress(ValueError):
                key, record = json.loads(line)
                self._records[key] = record

    @classmethod
    def at(cls, work: "str | Path | Journal | None") -> "Journal":
        return work if isinstance(work, Journal) else cls(work)

    def fill(
        self, detector: str, examples: Sequence[Example], setup: Any, scoring: Scoring, progress: bool
    ) -> list[Row]:
        """A record for each example. Work is reused only if the digest `detector` and all the `setup` are the same."""
        keys = [digest([detector, setup, vars(example) | {"id": None, "dataset": None}]) for example in examples]
        waiting = [*{key: one for key, one in zip(keys, examples, strict=True) if key not in self._records}.items()]
        found, failed = scoring([example for _, example in waiting]), 0
        with tqdm(found, total=len(waiting), unit="answer", smoothing=0.05, disable=not (progress and waiting)) as bar:
            for index, record in bar:
                self._add(waiting[index][0], record)
                if record["error"]:
                    bar.set_postfix(failed=(failed := failed + 1), refresh=False)
        return [self._records[key] | {"id": example.id} for key, example in zip(keys, examples, strict=True)]

    def _add(self, key: str, record: Row) -> None:
        self.is_final &= record.pop("final", True)
        self._records[key] = record
        if self.path and not record["error"]:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(f"\n{json.dumps([key, record])}")


class ScoreFile:
    """Where a command writes its scores: as JSON lines if the name ends in `.jsonl`, and otherwise as CSV.

    Earlier scores there are replaced only if they are as they were written, which a hidden file of checksums tells.
    """

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path, self.columns = path.expanduser(), columns
        self._is_jsonl = self.path.suffix.lower() == ".jsonl"
        self._checksums = self.path.with_name(f".{self.path.name}.sha256")
        self._earlier()
        self.journal = Journal(self.path.with_name(f"{self.path.name}.unfinished"))

    def write(self, records: Sequence[Row]) -> None:
        """The work so far is then deleted, unless another try might give more answers a risk."""
        failures = [record["error"] for record in records if record["error"]]
        if not any(map(_has_risk, records)):
            raise MechuqError(" ".join([f"No answer got a risk, so {self.path} was not written.", *failures[:1]]))
        text = "".join(f"{json.dumps(record)}\n" for record in records) if self._is_jsonl else _as_csv(records)
        earlier = self._earlier()
        had_a_risk = {(row["id"], row["question"]) for row in self._parsed(earlier) if _has_risk(row)}
        for row in self._parsed(text):
            if not _has_risk(row) and (row["id"], row["question"]) in had_a_risk:
                raise MechuqError(
                    f"{self.path} was not replaced, since it has a risk for {row['id']!r}, which has none now: "
                    f"try again, or move that file. {row['error']}"
                )
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # With the earlier checksum too, a command that is killed between the two writes can be run again.
        write_whole(self._checksums, f"{_checksum(earlier.encode())}\n{_checksum(text.encode())}\n".encode())
        write_whole(self.path, text.encode())
        if self.journal.path and self.journal.is_final:
            self.journal.path.unlink(missing_ok=True)

    def _earlier(self) -> str:
        if not self.path.exists():
            return ""
        content = self.path.read_bytes()
        is_unchanged = self._checksums.exists() and _checksum(content) in self._checksums.read_text().split()
        if not (is_unchanged and self._parsed(content.decode())[0].keys() <= {*self.columns}):
            raise MechuqError(
                f"{self.path} was not written by this command, or was changed since, and would be replaced: "
                "move it, or choose another file."
            )
        return content.decode()

    def _parsed(self, text: str) -> list[Row]:
        if self._is_jsonl or not text:
            return [json.loads(line) for line in text.split("\n") if line]
        return pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False).to_dict("records")


def write_checked_page(path: Path, records: Sequence[Row], examples: Sequence[Example], note: str) -> None:
    """The page of `mechuq check`, with the riskiest answers first."""
    shown = sorted(zip(records, examples, strict=True), key=lambda pair: -(pair[0]["risk"] or 0))[:_MOST_ON_A_PAGE]
    marked, title = sum(bool(record["spans"]) for record in records), f"Checked answers: {examples[0].dataset}"
    counts = f"{marked:,} of {len(records):,} answers have marked words. The riskiest come first."
    if len(shown) < len(records):
        counts += f" This page has the first {len(shown):,}, and the file of scores has all."
    sources = [Source.of(example).text if record["risk"] else "" for record, example in shown]
    write_page(path, title, marked_answers([record for record, _ in shown], sources, title, [counts, note]))


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _has_risk(row: Row) -> bool:
    return row["risk"] not in (None, "")


def _as_csv(records: Sequence[Row]) -> str:
    """Warnings are joined, and the other lists are JSON."""

    def cell(name: str, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        return " ".join(value) if name == "warnings" else json.dumps(value, ensure_ascii=False)

    return to_csv(pd.DataFrame([{name: cell(name, value) for name, value in row.items()} for row in records]))
