"""A run folder, opened for analysis. Nothing here needs the language model."""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from mechuq.data import Example
from mechuq.errors import MechuqError
from mechuq.methods.config import MethodConfig
from mechuq.methods.fused import describe_parts
from mechuq.runs.folder import ANSWERS, Folder, example_from_row
from mechuq.runs.labelling import label_columns
from mechuq.runs.results import Results

T = TypeVar("T")
_FOR_ANALYSES = (
    "folder",
    "has_array",
    "of_kind",
    "first_of_kind",
    "labelled_only",
    "remember",
)  # not for tab completion
_LEFT_OUT = {
    "shot": "as shots",
    "with_shot": "for sharing a {leaves} with a shot",
    "unanswerable": "as unanswerable",
    "limit": "by the limit",
}


class Run:
    """The answers and results in a run folder, as they were when it was opened.

    Attributes:
        label: The rule or stored label behind `table.correct`. None stands for each example's own.
        device: Where a rule's helper model runs. None stands for CUDA if there is one.
    """

    def __init__(self, path: str | Path, label: str | None = None, device: str | None = None) -> None:
        self.folder, self.device = Folder(path), device
        self.manifest = self.folder.manifest()
        self.label: str | None = label or self.manifest["label"]
        results = self.folder.results()  # before the answers, which a process at work saves first
        self._rows = sorted(self.folder.answers().values(), key=lambda row: row["position"])
        methods = {name: MethodConfig.from_json(name, entry) for name, entry in self.manifest["methods"].items()}
        self._results = Results(self.folder, methods, results, self._rows)
        self._analyses: dict[Any, Any] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in _FOR_ANALYSES]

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

    @property
    def methods(self) -> dict[str, MethodConfig]:
        return self._results.methods

    @cached_property
    def answers(self) -> pd.DataFrame:
        """A row per example, in the data's order, with all that is stored of it.

        That is the example's fields, and `answer`, `answer_ids`, `tokens`, `log_probs`, `entropy` and `choice_probs`.
        `correct` is the label, as in `table`, and `given_correct` one that came with the data. Under a judge's
        labels there is also `judge_reply`, and under graded ones `grade`.
        """
        stored = pd.DataFrame(self._rows, columns=ANSWERS.names)
        labels = label_columns(self.folder, self.stored_labels(), self._rows, self.label, self.device)
        return stored.assign(shortened=stored["shortened"].eq(True), given_correct=stored["correct"], **labels)

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row per example, with a column for each plain score. `confidence` is the mean token probability."""
        table = self.answers[["id", "group", "question", "answer", "correct", "references"]].assign(
            confidence=[np.exp(row["log_probs"]).mean() if row["log_probs"] else 0.0 for row in self._rows],
            empty=[row["answer"] == "" for row in self._rows],
            truncated=[bool(row["truncated"]) for row in self._rows],
            error=self.answers["error"],
        )
        scores = {name: self.results(name)["score"] for name in self.methods}
        return table.assign(**{name: score for name, score in scores.items() if score.notna().any()})

    def examples(self) -> list[Example]:
        """The examples with this run's answers as their `response`, for another model to score."""
        return [example_from_row(row | {"response": row["answer"]}) for row in self._rows if not row["error"]]

    def summary(self) -> str:
        """What the folder holds and lacks, the columns that were read, and the failures of each kind."""
        correct = self.table["correct"].dropna()
        lines = [
            f"{self.path} holds {len(self)} examples; {correct.sum()} of {len(correct)} labelled answers are right."
        ]
        if acting := self.manifest["model"]["interventions"]:
            lines.append(f"Acting on the model: {', '.join(acting)}.")
        lines += filter(None, [self.unfinished(), *self.left_out(), *self._columns(), *self.fusions()])
        if shortened := self.answers["shortened"].sum():
            lines.append(f"{shortened} had their context shortened.")
        errors = {"Answering": self.table["error"], **{name: self.results(name)["error"] for name in self.methods}}
        for name, column in errors.items():
            if len(reasons := column.dropna()):
                lines.append(f"{name} failed on {len(reasons)}, first with: {reasons.iloc[0]}")
        return "\n".join(lines)

    def unfinished(self) -> str | None:
        """A sentence with "40 of 80" in it, if shards or an interruption have left work undone."""
        planned = self.manifest["planned"]
        if len(self) < planned["examples"]:
            return f"This run is unfinished: it holds {len(self)} of {planned['examples']} examples."
        unanswered, behind = self.answers["error"].notna(), []
        for name, count in planned["methods"].items():
            if name in self.methods and (done := (self.results(name)["tried"] | unanswered).sum()) < count:
                behind.append(f"{name} has done {done} of {count} examples")
        return f"This run is unfinished: {', '.join(behind)}." if behind else None

    def left_out(self) -> list[str]:
        """Sentences that count the rows of the data that the run does not take, by reason."""
        counts, leaves = self.manifest["left_out"], self.manifest["shots_leave_with"]
        lines = []
        if reasons := [f"{counts[key]} {why.format(leaves=leaves)}" for key, why in _LEFT_OUT.items() if key in counts]:
            rows = self.manifest["data"]["count"]
            lines.append(f"Of the data's {rows} rows, {sum(counts.values())} are left out: {', '.join(reasons)}.")
        if leaves != "group" and (kept := self.answers["group"].isin([shot.group for shot in self.shots]).sum()):
            lines.append(
                f"{kept} examples share a group with a shot, and are too many to leave out: "
                "if a shot could give away their answers, use no shots."
            )
        return lines

    def _columns(self) -> list[str]:
        columns, lines = self.manifest["columns"], []
        if used := [name if name == role else f"{name} as {role}" for role, name in columns.get("used", {}).items()]:
            lines.append(f"Columns used: {', '.join(used)}.")
        if ignored := columns.get("ignored"):
            lines.append(f"Columns ignored: {', '.join(ignored)}.")
        return lines

    def results(self, method: str) -> pd.DataFrame:
        """In the table's order: the method's `score`, `seconds`, `error` and notes; if it was `tried` and `scored`."""
        return self._results.frame(method)

    def has_array(self, method: str, name: str = "features") -> bool:
        return self._results.has_array(method, name)

    def arrays(self, method: str, name: str) -> list[np.ndarray | None]:
        """One of a method's stored arrays for every example, in the table's order. None where it has none."""
        return self._results.arrays(method, name)

    def features(self, method: str) -> np.ndarray:
        """An array [N, ...] in the table's order, with NaN where the method has no result.

        Sequences, such as `flue`'s, come as an object array of [tokens, measures] arrays.
        """
        return self._results.features(method)

    def of_kind(self, *kinds: str) -> list[str]:
        """The names under which the run holds these methods, in the order of `kinds`."""
        return [name for kind in kinds for name, stored in self.methods.items() if stored.kind == kind]

    def first_of_kind(self, kinds: Sequence[str], name: str | None = None) -> str:
        """The method named, if it is of one of these kinds. Without a name, the first that is."""
        names = self.of_kind(*kinds)
        if not names or name not in (None, *names):
            raise MechuqError(f"{self.path} has no results of {kinds[0]}{f' named {name}' if name else ''}.")
        return name or names[0]

    def with_fused(self, parts: Sequence[str] | None = None, name: str = "fused") -> "Run":
        """The same run with `fused` among its methods: of these parts, or of the best that it holds."""
        return self._but(_results=self._results.with_fused(parts, name), _analyses={})

    def fusions(self) -> list[str]:
        """A sentence for each use of `fused`, which names its parts."""
        return describe_parts(self.methods.values())

    def stored_labels(self) -> list[str]:
        return list(self.manifest["labels"])

    def relabel(self, label: str) -> "Run":
        """The same run under another rule, such as "rouge_l:0.3", or under a label stored by `add_label`."""
        other = self._but("answers", "table", label=label)
        _ = other.answers  # refuses an unknown label now
        return other

    def labelled_only(self, rows: np.ndarray) -> "Run":
        """The same run, with the labels of all other rows hidden."""
        correct = self.table["correct"].astype("boolean").where(rows)
        return self._but(answers=self.answers.assign(correct=correct), table=self.table.assign(correct=correct))

    def reopen(self, label: str | None) -> "Run":
        """The folder as it is now, with what `with_fused` has added."""
        other = Run(self.path, label, self.device)
        for name in [name for name in self.methods if name not in other.methods]:
            other = other.with_fused(self.methods[name].settings["parts"], name)
        return other

    def remember(self, key: Hashable, analyse: Callable[[], T]) -> T:
        """Keep the result of an analysis for as long as this object, under the labels that it has now."""
        full_key = (key, self.table["correct"].astype(float).to_numpy().tobytes())
        if full_key not in self._analyses:
            self._analyses[full_key] = analyse()
        return self._analyses[full_key]

    def _but(self, *forgotten: str, **changed: Any) -> "Run":
        """A copy with some attributes changed, and without the cached ones that depend on them."""
        other = copy.copy(self)
        other.__dict__ = {name: value for name, value in vars(self).items() if name not in forgotten} | changed
        return other


def open_run(path: str | Path, label: str | None = None, device: str | None = None) -> Run:
    """Open a run folder, with the labels that it was made with or with others. A rule's model runs on `device`."""
    return Run(path, label, device)
