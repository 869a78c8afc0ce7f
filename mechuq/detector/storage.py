"""A detector on disk: `detector.json`, whose arrays lie in `weights.safetensors`. Nothing is pickled."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from mechuq.errors import MechuqError
from mechuq.storing import require_format, write_whole

FORMAT_VERSION = 1
DESCRIPTION, WEIGHTS = "detector.json", "weights.safetensors"
_ARRAY = "$array"


def require_free(folder: Path) -> None:
    """Refuse to write among files that mechuq did not make."""
    if (folder / DESCRIPTION).exists():
        _description(folder)
    elif folder.is_file() or any(folder.glob("[!.]*")):
        raise MechuqError(f"{folder} is not empty and is not a detector: choose another place.")


def write(folder: Path, content: dict[str, Any]) -> None:
    require_free(folder)
    arrays: dict[str, np.ndarray] = {}

    def set_aside(value: np.ndarray | np.generic) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        arrays[key := str(len(arrays))] = np.array(value, order="C")
        return {_ARRAY: key}

    # JSON has no NaN, which stands for a metric that could not be computed.
    plain = json.loads(json.dumps(content, default=set_aside), parse_constant=lambda constant: None)
    weights = safetensors.numpy.save(arrays)
    description = {"format_version": FORMAT_VERSION, "weights_sha256": hashlib.sha256(weights).hexdigest(), **plain}
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder / DESCRIPTION, json.dumps(description, indent=2).encode())
    write_whole(folder / WEIGHTS, weights)


def read(folder: Path) -> dict[str, Any]:
    checksum = _description(folder)["weights_sha256"]
    weights = (folder / WEIGHTS).read_bytes() if (folder / WEIGHTS).is_file() else b""
    if hashlib.sha256(weights).hexdigest() != checksum:
        raise MechuqError(f"{folder / WEIGHTS} is missing, damaged or from another detector.")
    arrays = safetensors.numpy.load(weights)
    return json.loads(
        (folder / DESCRIPTION).read_bytes(), object_hook=lambda part: arrays.get(part.get(_ARRAY, ""), part)
    )


def _description(folder: Path) -> dict[str, Any]:
    path = folder / DESCRIPTION
    if not path.is_file():
        raise MechuqError(f"{folder} is not a detector: it has no {DESCRIPTION}.")
    try:
        description = json.loads(path.read_bytes())
        version, _ = description["format_version"], description["weights_sha256"]
    except (ValueError, KeyError, TypeError) as error:
        raise MechuqError(f"{path} is damaged, or does not describe a detector.") from error
    require_format(folder, version, FORMAT_VERSION)
    return description
