"""The results of a run's methods, in the order of its examples, with `fused` put together from its parts."""

import copy
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mechuq.errors import MechuqError
from mechuq.methods import fusion
from mechuq.probes import reads_sequences
from mechuq.runs.folder import Folder, Row


@dataclass(frozen=True)
class StoredMethod:
    """A method as a run holds it. `kind` is its name in the table of methods, which the run's name may differ from."""

    kind: str
    settings: dict[str, Any]
    prepared: Any
    probe: str
    probability: bool = False

    @property
    def fuses(self) -> bool:
        return fusion.is_fusion(self.kind, self.probe)


class Results:
    """`rows` has each method's stored rows by id, and `answers` a row for each example."""

    def __init__(
        self, folder: Folder, methods: dict[str, StoredMethod], rows: dict[str, dict[str, Row]], answers: Sequence[Row]
    ) -> None:
        self.folder, self.methods, self._rows, self._answers = folder, methods, rows, answers
        self._frames: dict[str, pd.DataFrame] = {}
        self._derived: set[str] = set()
        for name, stored in methods.items():
            if stored.fuses and stored.prepared is None:  # a detector's own folder stores the features, and no parts
                self._fuse(name)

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
            return self._fused_features(method)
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
        added = StoredMethod(fusion.FUSED, {"parts": None if parts is None else list(parts)}, None, fusion.FUSED)
        other = Results(self.folder, self.methods | {name: added}, copy.copy(self._rows), self._answers)
        other._derived |= self._derived
        return other

    def unlimited_parts(self) -> list[str]:
        answered = sum(not row["error"] for row in self._answers)
        scored = {name: sum(not row["error"] for row in self._rows[name].values()) for name in self.methods}
        kinds = {name: stored.kind for name, stored in self.methods.items() if is_nearly_all(scored[name], answered)}
        return fusion.best_parts(kinds)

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

    def _fuse(self, name: str) -> None:
        kinds = {key: stored.kind for key, stored in self.methods.items()}
        if (parts := self.methods[name].settings.get("parts")) is None:
            parts = self.unlimited_parts() or fusion.best_parts(kinds)
        fusion.require_parts(parts, kinds)
        n_layers = self.folder.manifest()["model"]["n_layers"]
        layout = fusion.layout({part: asdict(self.methods[part]) for part in parts}, n_layers)
        self.methods[name] = replace(self.methods[name], prepared=layout)
        self._rows[name] = fusion.results(self._answers, {part: self._rows[part] for part in parts})
        self._derived.add(name)

    def _fused_features(self, method: str) -> list[np.ndarray | None]:
        parts = self.methods[method].prepared["parts"]
        kinds = [part["kind"] for part in parts]
        arrays = [self.arrays(part["name"], fusion.ARRAY_OF[part["kind"]]) for part in parts]
        return [
            fusion.features(row["log_probs"], row["entropy"], list(zip(kinds, own, strict=True))) if scored else None
            for row, scored, *own in zip(self._answers, self.frame(method)["scored"], *arrays, strict=True)
        ]


def is_nearly_all(count: int, total: int) -> bool:
    """An interrupted run leaves one answer short of some methods, which is no reason to set them apart."""
    return total - count <= max(1, total // 50)


def as_sequences(arrays: Sequence[np.ndarray | None]) -> np.ndarray:
    return np.fromiter(arrays, dtype=object, count=len(arrays))
