"""Answers with their unsupported words marked. A click on a sentence shows its evidence."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from mechuq.drawing.pages import render

Record = Mapping[str, Any]  # as `Verdict.to_dict` gives it
MOST_SOURCE_CHARACTERS = 20_000


class Segment(NamedTuple):
    """Characters that are shown alike: in one sentence, and in one span if they have a `risk`."""

    text: str
    risk: float | None


def marked_answers(
    records: Sequence[Record], sources: Sequence[str], heading: str = "", notes: Sequence[str] = ()
) -> str:
    """HTML of checked answers, each beside its source. Of a long source, only the evidence is shown."""
    answers = [
        {**record, "pieces": _answer(record), "source": _source(record, source)}
        if record.get("risk") is not None
        else record
        for record, source in zip(records, sources, strict=True)
    ]
    return render(Path(__file__).with_name("marked.html"), answers=answers, heading=heading, notes=notes)


def _answer(record: Record) -> list[tuple[Record | None, list[Segment]]]:
    """Each sentence, and each gap between two, with its segments."""
    text, by_start = record["answer"], {sentence["start"]: sentence for sentence in record["sentences"]}

    def segments(start: int, end: int) -> list[Segment]:
        inner = {edge for span in record["spans"] for edge in (span["start"], span["end"]) if start < edge < end}
        return [Segment(text[a:b], _risk_at(record, a)) for a, b in pairwise(sorted({start, end, *inner}))]

    edges = sorted({0, len(text), *by_start, *(sentence["end"] for sentence in record["sentences"])})
    return [(by_start.get(start), segments(start, end)) for start, end in pairwise(edges)]


def _risk_at(record: Record, character: int) -> float | None:
    return next((span["risk"] for span in record["spans"] if span["start"] <= character < span["end"]), None)


def _source(record: Record, source: str) -> list[tuple[int | None, str]]:
    """Parts of the source, each with its start if it is some sentence's evidence."""
    cited = {one["evidence"]["start"]: one["evidence"]["end"] for one in record["sentences"] if one["evidence"]}
    edges, is_whole = sorted({0, len(source), *cited, *cited.values()}), len(source) <= MOST_SOURCE_CHARACTERS
    return [
        (start, source[start:end]) if start in cited else (None, source[start:end] if is_whole else " […] ")
        for start, end in pairwise(edges)
    ]
