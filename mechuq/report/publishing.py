"""A folder that can be published: every figure and table, with the numbers behind them and no text of a dataset.

README.md                 the figures with their captions
*.svg, tables/            drawn by `redraw`, from these alone:
numbers/contents.json     the format version, and each item's name, title, caption and kind of figure
numbers/<item>.parquet    what the item shows
numbers/<run>-scores.parquet   each example's id, labels, scores and out-of-fold risks
"""

import json
import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from mechuq.errors import MechuqError, require_choice
from mechuq.evaluation import evaluate
from mechuq.evaluation.comparison import as_runs, run_names
from mechuq.evaluation.examples import score_table
from mechuq.report import export, files
from mechuq.report.contents import FIGURES, Item, overall_items, run_items, run_slugs
from mechuq.store import Run
from mechuq.storing import require_format

FORMAT_VERSION = 1
_CONTENTS = "contents.json"


def publish(
    runs: Run | Iterable[Run], out: str | Path, formats: Sequence[str] = ("svg",), transfer: Iterable[Run] | None = None
) -> None:
    """Store the numbers behind every figure and table of the runs' report in `out`, and draw them there.

    Questions, answers and tokens are left out, so the folder can be shared whatever a dataset's licence.
    """
    found, folder = as_runs(runs), Path(out).expanduser()
    export.require_formats(formats)
    files.require_free(folder, ["README.md"])
    metrics = Item("metrics", "Metrics", "Every run and method.", lambda: evaluate(found, progress=False))
    sections = [("", "All runs", [metrics, *overall_items(found, transfer)])]
    tables, contents = {}, []
    for run, name, slug in zip(found, run_names(found), run_slugs(found), strict=True):
        title = ". ".join(filter(None, [f"{name}: {run.model}", run.unfinished()]))
        sections.append((f"{slug}-", title, list(run_items(run))))
        tables[f"{slug}-scores"] = score_table(run)
    for prefix, section, items in sections:
        for item in items:
            with suppress(MechuqError), warnings.catch_warnings(action="ignore"):  # the report says what and why
                table, name = _without_text(item.make()), prefix + item.name
                if item.figure:
                    FIGURES[item.figure](table)
                tables[stem := name + "-figure" * bool(item.figure)] = table
                about = {"section": section, "title": item.title, "caption": item.caption, "figure": item.figure}
                contents.append({"name": name, "numbers": f"{stem}.parquet", **about})

    with files.claim(folder / "numbers", [_CONTENTS, *(f"{stem}.parquet" for stem in tables)]):
        for stem, table in tables.items():
            table.to_parquet(folder / "numbers" / f"{stem}.parquet", index=False, compression="zstd")
        listing = {"format_version": FORMAT_VERSION, "items": contents}
        (folder / "numbers" / _CONTENTS).write_text(json.dumps(listing, indent=1) + "\n", encoding="utf-8")
    redraw(folder, formats)


def _without_text(table: pd.DataFrame) -> pd.DataFrame:
    if "question" not in table:
        return table
    return table.assign(question="example " + table["id"], token="#" + (table.groupby("id").cumcount() + 1).astype(str))


def redraw(folder: str | Path, formats: Sequence[str] = ("svg",)) -> None:
    """Draw a published folder's figures and tables again from its numbers. It needs no model and no run."""
    folder = Path(folder).expanduser()
    export.require_formats(formats)
    items = _contents(folder)
    figures: dict[str, go.Figure] = {}
    written = {"README.md": _gallery(items, formats).encode()}
    for item in items:
        table = _read(folder / "numbers" / item["numbers"])
        if item["figure"]:
            figures |= {f"{item['name']}.{kind}": FIGURES[item["figure"]](table) for kind in formats}
        else:
            written[f"tables/{item['name']}.csv"] = export.to_csv(table).encode()
            written[f"tables/{item['name']}.tex"] = export.to_latex(table).encode()
    written |= _images(figures)  # first, so that a failure leaves the old figures in place
    with files.claim(folder, written):
        for name, content in written.items():
            (folder / name).write_bytes(content)


def _contents(folder: Path) -> list[dict[str, Any]]:
    path = folder / "numbers" / _CONTENTS
    try:
        listing = json.loads(path.read_bytes())
        require_format(folder, listing["format_version"], FORMAT_VERSION)
        for item in listing["items"]:
            require_choice("kind of figure", item["figure"] or "ranking", FIGURES)
            if not all(re.fullmatch(r"[\w-]+(\.parquet)?", item[key]) for key in ("name", "numbers")):
                raise MechuqError(f"{path} names a file outside its folder.")
    except (OSError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise MechuqError(f"{path} is missing or damaged: `mechuq study --figures {folder}` writes it.") from error
    return listing["items"]


def _read(path: Path) -> pd.DataFrame:
    try:
        return pd.read_parquet(path)
    except (OSError, ValueError) as error:
        raise MechuqError(f"{path} is missing or damaged.") from error


def _images(figures: dict[str, go.Figure]) -> dict[str, bytes]:
    if not figures:
        return {}
    with TemporaryDirectory() as scratch:
        if problem := export.try_images({Path(scratch, name): figure for name, figure in figures.items()}):
            raise MechuqError(f"The numbers are stored, but {problem}")
        return {name: Path(scratch, name).read_bytes() for name in figures}


def _gallery(items: Sequence[dict[str, Any]], formats: Sequence[str]) -> str:
    def text(words: str) -> str:
        return re.sub(r"[\\`*_<>\[\]|$&~]", lambda found: f"&#{ord(found[0])};", " ".join(words.split()))

    shown = next((kind for kind in ("svg", "png") if kind in formats), None)
    lines = [
        "# Figures and tables",
        "`mechuq redraw` makes this folder from `numbers/`, which has no text of a dataset.",
    ]
    for section in dict.fromkeys(item["section"] for item in items):
        lines.append(f"## {text(section)}")
        for item in (item for item in items if item["section"] == section):
            name, about = item["name"], f"**{text(item['title'])}.** {text(item['caption'])}"
            if not item["figure"]:
                lines.append(f"{about} [CSV](tables/{name}.csv), [LaTeX](tables/{name}.tex)")
            elif shown:
                lines += [about, f"![{text(item['title'])}]({name}.{shown})"]
    return "\n\n".join(lines) + "\n"
