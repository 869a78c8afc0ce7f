"""The results of a run's methods, in the order of its examples, with `fused` put together from its parts."""

import copy
import json
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd

from mechuq.errors import MechuqError
from mechuq.methods import fused
from mechuq.methods.config import MethodConfig
from mechuq.probes import reads_sequences
from mechuq.runs.folder import Folder, Row


class Results:
    """`rows` has each method's stored rows by id, and `answers` a row for each example."""

    def __init__(
        self, folder: Folder, methods: dict[str, MethodConfig], rows: dict[str, dict[str, Row]], answers: Sequence[Row]
    ) -> None:
        self.folder, self.methods, self._rows, self._answers = folder, methods, rows, answers
        self._frames: dict[str, pd.DataFrame] = {}
        self._derived: dict[str, fused.Fusion] = {}
        for config in [config for config in methods.values() if config.is_derived]:
            self._derive(config)

    def frame(self, method: str) -> pd.DataFrame:
        if method not in self._frames:
            self._frames[method] = self._frame(method)
        return self._frames[method].copy()

    def has_array(self, method: str, name: str) -> bool:
        return any(name in row["arrays"] for row in self._by_id(method).values())

    def arrays(self, method: str, name: str) -> list[np.ndarray | None]:
        if not self.has_array(method, name):
            raise MechuqError(f"The method {method} has stored no {name} in {self.folder.path}.")
        if method in self._derived:
            return self._derived[method].features(self.arrays)
        found = self.folder.arrays(self._by_id(method).values(), name)
        return [found.get(row["id"]) for row in self._answers]

    def features(self, method: str) -> np.ndarray:
        arrays = self.arrays(method, "features")
        if reads_sequences(self.methods[method].probe):
            return as_sequences(arrays)
        shapes = {array.shape for array in arrays if array is not None}
        if len(shapes) > 1:
            raise MechuqError(f"The features of {method} differ in shape between examples: {sorted(shapes)[:3]}.")
        missing = np.full(shapes.pop(), np.nan, dtype=np.float32)
        return np.stack([missing if array is None else array for array in arrays])

    def with_fused(self, parts: Sequence[str] | None, name: str) -> "Results":
        if name in self.methods and name not in self._derived:
            raise MechuqError(f"{self.folder.path} already holds a method named {name}: choose another name.")
        other = Results(
            self.folder, self.methods | {name: fused.of_parts(name, parts)}, copy.copy(self._rows), self._answers
        )
        other._derived = self._derived | other._derived
        return other

    def _by_id(self, method: str) -> dict[str, Row]:
        if method not in self.methods:
            held = ", ".join(self.methods) or "none"
            raise MechuqError(f"{self.folder.path} has no method {method!r}: it has {held}.")
        return self._rows[method]

    def _frame(self, method: str) -> pd.DataFrame:
        by_id = self._by_id(method)
        rows = [by_id.get(answer["id"]) for answer in self._answers]
        frame = pd.DataFrame([row or {} for row in rows], pd.RangeIndex(len(rows)), ["score", "seconds", "error"])
        notes = pd.DataFrame([json.loads(row["notes"]) if row and row["notes"] else {} for row in rows])
        tried = np.array([row is not None for row in rows], dtype=bool)
        scored = frame["score"].notna()
        # A method that gives features for some answers cannot be judged on a bare score for the others.
        if self.has_array(method, "features"):
            scored = [row is not None and "features" in row["arrays"] for row in rows]
        frame = frame.astype({"score": float, "seconds": float}).assign(tried=tried, scored=np.array(scored, bool))
        notes = notes.rename(columns=lambda name: f"{name}_note" if name in frame else name)
        return pd.concat([frame, notes], axis=1)

    def _derive(self, config: MethodConfig) -> None:
        complete = [name for name in complete_methods(self._rows, self._answers) if name in self.methods]
        n_layers = self.folder.manifest()["model"]["n_layers"]
        self._derived[config.name] = found = fused.Fusion(
            config, self.methods, complete, self._rows, self._answers, n_layers
        )
        self.methods[config.name], self._rows[config.name] = found.config, found.rows


def complete_methods(results: Mapping[str, Mapping[str, Row]], answers: Collection[Row]) -> list[str]:
    """The methods that have scored nearly all of a run's answers."""
    answered = sum(not row["error"] for row in answers)
    scored = {name: sum(not row["error"] for row in rows.values()) for name, rows in results.items()}
    return [name for name, count in scored.items() if is_nearly_all(count, answered)]


def is_nearly_all(count: int, total: int) -> bool:
    """An interrupted run leaves one answer short of some methods, which is no reason to set them apart."""
    return total - count <= max(1, total // 50)


def as_sequences(arrays: Sequence[np.ndarray | None]) -> np.ndarray:
    return np.fromiter(arrays, dtype=object, count=len(arrays))
