"""A result as one safetensors file, with all but its tensors as JSON in the metadata. Nothing is pickled."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mechuq.errors import MechuqError
from mechuq.storing import write_whole


class TensorFile(NamedTuple):
    """One kind of such file. `key` names its metadata, and `holds` is what a message calls it."""

    key: str
    holds: str

    def save(self, path: str | Path, values: dict[str, Any]) -> None:
        """It replaces only a file of its own kind, and so never a model's weights."""
        if (path := Path(path).expanduser()).is_dir():
            raise MechuqError(f"{path} is a folder: {self.holds} is one file.")
        if path.exists():
            self._description(path, "so it is not replaced")
        tensors = {name: value.contiguous().clone() for name, value in values.items() if isinstance(value, Tensor)}
        plain = {name: value for name, value in values.items() if name not in tensors}
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, safetensors.torch.save(tensors, {self.key: json.dumps(plain, default=asdict)}))

    def load(self, path: str | Path) -> dict[str, Any]:
        description = self._description(path := Path(path).expanduser(), "or is missing or damaged")
        return description | safetensors.torch.load(path.read_bytes())

    def _description(self, path: Path, otherwise: str) -> dict[str, Any]:
        try:
            with safe_open(path, "pt") as file:
                return json.loads(file.metadata()[self.key])
        except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
            raise MechuqError(f"{path} is not {self.holds}, {otherwise}.") from error
