"""What everything that mechuq stores has in common: files that are whole or absent, and a format version."""

import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

from mechuq.errors import MechuqError

Row = dict[str, Any]


def require_format(folder: Path, found: object, known: int) -> None:
    if found != known:
        raise MechuqError(f"{folder} has format version {found}, which needs a newer mechuq.")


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
