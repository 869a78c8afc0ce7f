"""A run folder, opened for analysis. Nothing here needs the language model."""

import copy
import json
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from mechuq.data import Example
from mechuq.errors import MechuqError
from mechuq.methods import fusion
from mechuq.probes import reads_sequences
from mechuq.store.folder import Folder
from mechuq.store.labelling import labels_of
from mechuq.store.schema import ANSWERS, example_from_row

T = TypeVar("T")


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


class Run:
    """The answers and results in a run folder, as they were when it was opened.

    Attributes:
        answers: A row per example, in the data's order, with all that is stored of it: the example's fields, and
            `answer`, `answer_ids`, `tokens`, `log_probs` and `entropy`.
        methods: By name.
        label: The rule or stored label behind `table.correct`. None stands for each example's own.
    """

    def __init__(self, path: str | Path, label: str | None = None) -> None:
        self.folder = Folder(path)
        self.manifest = self.folder.manifest()
        self.label: str | None = label or self.manifest["label"]
        self.methods = {name: StoredMethod(**entry) for name, entry in self.manifest["methods"].items()}
        self._results = self.folder.results()
        self._rows = sorted(self.folder.answers().values(), key=lambda row: row["position"])
        self.answers = pd.DataFrame(self._rows, columns=ANSWERS.names)
        self.answers["shortened"] = self.answers["shortened"].eq(True)
        self._frames: dict[str, pd.DataFrame] = {}
        self._analyses: dict[Any, Any] = {}
        self._derived: set[str] = set()
        for name, stored in self.methods.items():
            if stored.fuses and stored.prepared is None:  # a detector's own folder stores the features, and no parts
                self._fuse(name)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"<Run of {self.model} on {self.dataset}: {len(self)} examples, methods {', '.join(self.methods)}>"

    @property
    def path(self) -> Path:
        return self.folder.path

    @property
    def model(self) -> str:
        return self.manifest["model"]["name"]

    @property
    def dataset(self) -> str:
        return self.manifest["data"]["name"]

    @property
    def given_answers(self) -> bool:
        """Whether another system wrote the answers, so that the model is only a proxy."""
        return bool(self.answers["response"].notna().any())

    @property
    def n_layers(self) -> int:
        return self.manifest["model"]["n_layers"]

    @property
    def seed(self) -> int:
        return self.manifest["settings"]["seed"]

    @property
    def shots(self) -> list[Example]:
        return [Example(**shot) for shot in self.manifest["shots"]]

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row per example, with a column for each plain score. `confidence` is the mean token probability."""
        correct = pd.Series(labels_of(self.folder, self._rows, self.label), dtype="boolean")
        table = self.answers[["id", "group", "question", "answer"]].assign(
            correct=correct if correct.hasnans else correct.astype(bool),
            references=self.answers["references"],
            confidence=[np.exp(row["log_probs"]).mean() if row["log_probs"] else 0.0 for row in self._rows],
            empty=[row["answer"] == "" for row in self._rows],
            truncated=[bool(row["truncated"]) for row in self._rows],
            error=self.answers["error"],
        )
        scores = {name: self.results(name)["score"] for name in self.methods}
        return table.assign(**{name: score for name, score in scores.items() if score.notna().any()})

    def summary(self) -> str:
        """What the folder holds, with the number of failures of each kind and the first one's reason."""
        correct = self.table["correct"].dropna()
        lines = [
            f"{self.path} holds {len(self)} examples; {correct.sum()} of {len(correct)} labelled answers are right."
        ]
        lines += self.fusions()
        if shortened := self.answers["shortened"].sum():
            lines.append(f"{shortened} had their context shortened.")
        errors = {"Answering": self.table["error"], **{name: self.results(name)["error"] for name in self.methods}}
        for name, column in errors.items():
            if len(reasons := column.dropna()):
                lines.append(f"{name} failed on {len(reasons)}, first with: {reasons.iloc[0]}")
        return "\n".join(lines)

    def results(self, method: str) -> pd.DataFrame:
        """In the table's order: the method's `score`, `seconds`, `error` and notes; if it was `tried` and `scored`."""
        if method not in self._frames:
            self._frames[method] = self._results_frame(method)
        return self._frames[method].copy()

    def _results_frame(self, method: str) -> pd.DataFrame:
        stored = self._stored(method)
        rows = [stored.get(row["id"]) for row in self._rows]
        frame = pd.DataFrame(
            [row or {} for row in rows], columns=["score", "seconds", "error"], index=self.answers.index
        )
        notes = pd.DataFrame([json.loads(row["notes"]) if row and row["notes"] else {} for row in rows])
        tried = np.array([row is not None for row in rows], dtype=bool)
        # A method that gives features for some answers cannot be judged on a bare score for the others.
        trained = self.has_array(method)
        scored = (
            [row is not None and "features" in row["arrays"] for row in rows] if trained else frame["score"].notna()
        )
        frame = frame.astype({"score": float, "seconds": float}).assign(tried=tried, scored=np.array(scored, bool))
        return pd.concat([frame, notes.rename(columns=lambda name: name + "_note" * (name in frame))], axis=1)

    def has_array(self, method: str, name: str = "features") -> bool:
        return any(name in row["arrays"] for row in self._stored(method).values())

    def arrays(self, method: str, name: str) -> list[np.ndarray | None]:
        """One of a method's stored arrays for every example, in the table's order. None where it has none."""
        if not self.has_array(method, name):
            raise MechuqError(f"The method {method} has stored no {name} in {self.path}.")
        if method in self._derived:
            return self._fused_features(method)
        found = self.folder.arrays(self._stored(method).values(), name)
        return [found.get(row["id"]) for row in self._rows]

    def features(self, method: str) -> np.ndarray:
        """An array [N, ...] in the table's order, with NaN where the method has no result.

        Sequences, such as `flue`'s, come as an object array of [tokens, measures] arrays.
        """
        arrays = self.arrays(method, "features")
        shapes = {array.shape for array in arrays if array is not None}
        if reads_sequences(self.methods[method].probe):
            return as_sequences(arrays)
        if len(shapes) > 1:
            raise MechuqError(f"The features of {method} differ in shape between examples: {sorted(shapes)[:3]}.")
        missing = np.full(shapes.pop(), np.nan, dtype=np.float32)
        return np.stack([missing if array is None else array for array in arrays])

    def examples(self) -> list[Example]:
        """The examples with this run's answers as their `response`, for another model to score."""
        return [example_from_row(row | {"response": row["answer"]}) for row in self._rows if not row["error"]]

    def relabel(self, label: str) -> "Run":
        """The same run under another rule, such as "rouge_l:0.3", or under a label stored by `add_label`."""
        other = copy.copy(self)
        other.label = label
        other.__dict__.pop("table", None)
        _ = other.table  # refuses an unknown label now
        return other

    def labelled_only(self, rows: np.ndarray) -> "Run":
        """The same run, with the labels of all other rows hidden."""
        other = copy.copy(self)
        other.table = self.table.assign(correct=self.table["correct"].astype("boolean").where(rows))
        return other

    def with_fused(self, parts: Sequence[str] | None = None, name: str = fusion.FUSED) -> "Run":
        """The same run with `fused` among its methods: of these parts, or of the best that it holds."""
        if name in self.methods and name not in self._derived:
            raise MechuqError(f"{self.path} already holds a method named {name}: choose another name.")
        other, settings = copy.copy(self), {"parts": None if parts is None else list(parts)}
        other.methods = self.methods | {name: StoredMethod(fusion.FUSED, settings, None, fusion.FUSED)}
        other._results, other._derived = copy.copy(self._results), {*self._derived}
        other._frames, other._analyses = {}, {}
        other._fuse(name)
        return other

    def reopen(self, label: str | None) -> "Run":
        """The folder as it is now, with what `with_fused` has added."""
        other = Run(self.path, label)
        for name, stored in self.methods.items():
            if name not in other.methods:
                other = other.with_fused(stored.settings["parts"], name)
        return other

    def fusions(self) -> list[str]:
        """A sentence for each use of `fused`, which names its parts."""
        return [fusion.describe(name, stored.prepared) for name, stored in self.methods.items() if stored.fuses]

    def unlimited_parts(self) -> list[str]:
        """The best parts for `fused` among the methods that would not narrow it to a subset."""
        answered = sum(not row["error"] for row in self._rows)
        scored = {name: sum(not row["error"] for row in self._results[name].values()) for name in self.methods}
        kinds = {name: stored.kind for name, stored in self.methods.items() if is_nearly_all(scored[name], answered)}
        return fusion.best_parts(kinds)

    def _fuse(self, name: str) -> None:
        kinds = {key: stored.kind for key, stored in self.methods.items()}
        if (parts := self.methods[name].settings.get("parts")) is None:
            parts = self.unlimited_parts() or fusion.best_parts(kinds)
        fusion.require_parts(parts, kinds)
        layout = fusion.layout({part: asdict(self.methods[part]) for part in parts}, self.n_layers)
        self.methods[name] = replace(self.methods[name], prepared=layout)
        self._results[name] = fusion.results(self._rows, {part: self._results[part] for part in parts})
        self._derived.add(name)

    def _fused_features(self, method: str) -> list[np.ndarray | None]:
        parts = self.methods[method].prepared["parts"]
        kinds = [part["kind"] for part in parts]
        arrays = [self.arrays(part["name"], fusion.ARRAY_OF[part["kind"]]) for part in parts]
        return [
            fusion.features(row["log_probs"], row["entropy"], list(zip(kinds, own, strict=True))) if scored else None
            for row, scored, *own in zip(self._rows, self.results(method)["scored"], *arrays, strict=True)
        ]

    def remember(self, key: Hashable, analyse: Callable[[], T]) -> T:
        """Keep the result of an analysis for as long as this object, under the labels that it has now."""
        full_key = (key, self.table["correct"].astype(float).to_numpy().tobytes())
        if full_key not in self._analyses:
            self._analyses[full_key] = analyse()
        return self._analyses[full_key]

    def of_kind(self, *kinds: str) -> list[str]:
        """The names under which the run holds these methods, in the order of `kinds`."""
        return [name for kind in kinds for name, stored in self.methods.items() if stored.kind == kind]

    def first_of_kind(self, kinds: Sequence[str], name: str | None = None) -> str:
        """The method named, if it is of one of these kinds. Without a name, the first that is."""
        names = self.of_kind(*kinds)
        if not names or name not in (None, *names):
            raise MechuqError(f"{self.path} has no results of {kinds[0]}{f' named {name}' if name else ''}.")
        return name or names[0]

    def stored_labels(self) -> list[str]:
        return list(self.manifest.get("labels", {}))

    def _stored(self, method: str) -> dict[str, dict[str, Any]]:
        if method not in self.methods:
            raise MechuqError(f"{self.path} has no method {method!r}: it has {', '.join(self.methods) or 'none'}.")
        return self._results[method]


def is_nearly_all(count: int, total: int) -> bool:
    """An interrupted run leaves one answer short of some methods, which is no reason to set them apart."""
    return total - count <= max(1, total // 50)


def as_sequences(arrays: Sequence[np.ndarray | None]) -> np.ndarray:
    return np.fromiter(arrays, dtype=object, count=len(arrays))


def open_run(path: str | Path, label: str | None = None) -> Run:
    """Open a run folder, with the labels that it was made with or with others."""
    return Run(path, label)
