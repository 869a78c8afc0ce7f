"""The `numbers/` of a published folder.

Version 2, which is written:
    contents.json    the format version, the kinds of table, and the width, font and names with which they are drawn
    <kind>.parquet   a table of `Numbers`
Version 1, which is still drawn:
    contents.json    the format version, and each item's name, section, title, caption and kind of figure
    <item>.parquet   what that item shows
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from mechuq.drawing.look import Look, Style
from mechuq.errors import MechuqError, require_choice
from mechuq.report import files
from mechuq.report.contents import FIGURES, Item
from mechuq.report.numbers import Numbers
from mechuq.storing import require_format

FORMAT_VERSION = 2
_CONTENTS = Path("numbers", "contents.json")


def write(folder: Path, numbers: Numbers, style: Style) -> None:
    listing = {"format_version": FORMAT_VERSION, "tables": list(numbers.tables), "style": style}
    written = {_CONTENTS.name: (json.dumps(listing, indent=1) + "\n").encode()}
    # All are made before any is replaced, since the folder may hold the only copy of some runs' numbers.
    written |= {f"{kind}.parquet": _parquet(table) for kind, table in numbers.tables.items()}
    files.replace(folder / _CONTENTS.parent, _CONTENTS.name, written)


def _parquet(table: pd.DataFrame) -> bytes:
    return table.to_parquet(index=False, compression="zstd")


def exists(folder: Path) -> bool:
    return (folder / _CONTENTS).exists() or any(folder.glob(f"{_CONTENTS.parent}/runs.parquet"))


def version(folder: Path) -> int:
    with _listing(folder) as listing:
        if listing["format_version"] != 1:
            require_format(folder, listing["format_version"], FORMAT_VERSION)
        return listing["format_version"]


def read(folder: Path) -> tuple[Numbers, Style]:
    with _listing(folder) as listing:
        Look.of(**listing["style"])
        tables = {kind: _table(folder, f"{kind}.parquet") for kind in ["runs", *listing["tables"]]}
        return Numbers(tables), listing["style"]


def sections_of_version_1(folder: Path) -> dict[str, list[Item]]:
    sections: dict[str, list[Item]] = {}
    with _listing(folder) as listing:
        for entry in listing["items"]:
            require_choice("kind of figure", entry["figure"] or "ranking", FIGURES)
            make = partial(pd.DataFrame.copy, _table(folder, entry["numbers"]))
            item = Item(require_inside(folder, entry["name"]), entry["title"], entry["caption"], make, entry["figure"])
            sections.setdefault(entry["section"], []).append(item)
    return sections


def require_inside(folder: Path, name: str) -> str:
    if not re.fullmatch(r"[\w-]+(\.parquet)?", name):
        raise MechuqError(f"{folder / _CONTENTS.parent} names a file outside its folder.")
    return name


@contextmanager
def _listing(folder: Path) -> Iterator[dict[str, Any]]:
    try:
        yield json.loads((folder / _CONTENTS).read_bytes())
    except (OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        advice = "`mechuq study --figures` writes it in a new folder"
        raise MechuqError(f"{folder / _CONTENTS} is missing or damaged: {advice}.") from error


def _table(folder: Path, name: str) -> pd.DataFrame:
    path = folder / _CONTENTS.parent / require_inside(folder, name)
    try:
        return pd.read_parquet(path)
    except (OSError, ValueError) as error:
        raise MechuqError(f"{path} is missing or damaged.") from error
