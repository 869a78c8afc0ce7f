"""A detector on disk: `detector.json`, whose arrays lie in `weights.safetensors`. Nothing is pickled.

Two files cannot be replaced at once, so saving takes three steps, and the folder loads after any of them:

1. The new weights are written under a hidden name, made from their checksum.
2. The description is replaced. It holds that checksum, so the folder is now the new detector.
3. The new weights take the place of the old.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from mechuq.errors import MechuqError
from mechuq.storing import digest, require_format, write_whole

FORMAT_VERSION = 1
DESCRIPTION, WEIGHTS = "detector.json", "weights.safetensors"
_ARRAY = "$array"
_WAITING = ".weights.{}.safetensors"
_LEFT_BY_A_KILL = (_WAITING.format("*"), f".{_WAITING.format('*')}.*.tmp", f".{DESCRIPTION}.*.tmp")


def require_free(folder: Path) -> None:
    """Refuse to write among files that mechuq did not make."""
    if (folder / DESCRIPTION).exists():
        _description(folder)
    elif folder.is_file() or any(folder.glob("[!.]*")):
        raise MechuqError(f"{folder} is not empty and is not a detector: choose another place.")


def write(folder: Path, content: dict[str, Any]) -> None:
    require_free(folder)
    plain, weights = _packed(content)
    sha256 = hashlib.sha256(weights).hexdigest()
    description = {"format_version": FORMAT_VERSION, "weights_sha256": sha256, **plain}
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(waiting := folder / _WAITING.format(sha256), weights)
    write_whole(folder / DESCRIPTION, json.dumps(description, indent=2).encode())
    waiting.replace(folder / WEIGHTS)
    for pattern in _LEFT_BY_A_KILL:
        for path in folder.glob(pattern):
            path.unlink()


def read(folder: Path) -> dict[str, Any]:
    description = _description(folder)
    for path in (folder / WEIGHTS, *folder.glob(_WAITING.format("*"))):
        if path.is_file() and hashlib.sha256(weights := path.read_bytes()).hexdigest() == description["weights_sha256"]:
            return _unpacked(description, weights)
    raise MechuqError(f"{folder / WEIGHTS} is missing, damaged or from another detector.")


def checksum(content: dict[str, Any]) -> str:
    plain, weights = _packed(content)
    return digest([plain, hashlib.sha256(weights).hexdigest()])


def as_saved(content: dict[str, Any]) -> dict[str, Any]:
    """What `read` would give back."""
    return _unpacked(*_packed(content))


def _packed(content: dict[str, Any]) -> tuple[dict[str, Any], bytes]:
    arrays: dict[str, np.ndarray] = {}

    def set_aside(value: object) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
            raise MechuqError(f"Only numbers, texts and arrays of numbers are saved, not this {type(value).__name__}.")
        arrays[key := str(len(arrays))] = np.array(value, order="C")
        return {_ARRAY: key}

    # JSON has no NaN, which stands for a metric that could not be computed.
    plain = json.loads(json.dumps(content, default=set_aside), parse_constant=lambda constant: None)
    return plain, safetensors.numpy.save(arrays)


def _unpacked(plain: dict[str, Any], weights: bytes) -> dict[str, Any]:
    arrays = safetensors.numpy.load(weights)
    return json.loads(json.dumps(plain), object_hook=lambda part: arrays.get(part.get(_ARRAY, ""), part))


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
