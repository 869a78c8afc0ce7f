"""What stored files have in common: files that are whole or absent, a format version, and safe CSV."""

import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mechuq.errors import MechuqError

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, Any]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def require_format(path: str | Path, found: object, known: int) -> None:
    if found != known:
        raise MechuqError(f"{path} has format version {found}, which needs a newer mechuq.")


def digest(value: object) -> str:
    """A short name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def write_whole(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        error.filename = str(path)  # a full disk names no file
        raise
    finally:
        temporary.unlink(missing_ok=True)


def to_csv(table: "pd.DataFrame") -> str:
    """A table as CSV. A text that a spreadsheet would run as a formula gets an apostrophe before it."""

    def defused(cell: object) -> object:
        if not isinstance(cell, str):
            return cell
        # A lone \r would not be quoted, and so would start a new row.
        text = cell.replace("\r\n", "\n").replace("\r", "\n")
        return f"'{text}" if cell.startswith(_FORMULA_STARTS) else text

    return table.map(defused).rename(columns=defused).to_csv(index=False, lineterminator="\n")
