"""A run folder on disk: a manifest, and shards that are added and stay as they are, unless results are discarded.

    manifest.json            the format version, model, data, settings, shots and methods
    answers/*.parquet        a row per example
    results/*.parquet        a row per example and method
    results/*.safetensors    the arrays of the rows in the Parquet file of the same name
    prepared/*.safetensors   the arrays that methods prepared, such as a tuned lens, each named by its content
    labels/*.parquet         labels added afterwards

Every file is written under a temporary name and renamed, so a killed process leaves no half of one.
"""

import hashlib
import json
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from mechuq.data import Example
from mechuq.errors import MechuqError
from mechuq.runs.shards import holding
from mechuq.runs.upgrade import FIRST_FIELDS, upgrade
from mechuq.storing import Row, require_format, write_whole

# Any change to these tables but an optional column needs a new version, and a migration.
FORMAT_VERSION = 1

ANSWERS = pa.schema(
    {
        "id": pa.string(),
        "position": pa.int64(),  # in the data
        "question": pa.string(),
        "context": pa.string(),
        "references": pa.list_(pa.string()),
        "group": pa.string(),
        "response": pa.string(),
        "messages": pa.string(),  # JSON
        "correct": pa.bool_(),  # a label that came with the data
        "answerable": pa.bool_(),
        "dataset": pa.string(),
        "label_rule": pa.string(),
        "answer": pa.string(),
        "answer_ids": pa.list_(pa.int64()),
        "tokens": pa.list_(pa.string()),
        "log_probs": pa.list_(pa.float32()),
        "entropy": pa.list_(pa.float32()),
        "truncated": pa.bool_(),
        "prompt_seconds": pa.float64(),
        "answer_seconds": pa.float64(),
        "error": pa.string(),
        # A file may lack any of the columns from here on.
        "shortened": pa.bool_(),  # its context, in the prompt
        "task": pa.string(),
        "choices": pa.list_(pa.string()),
        "wrong_references": pa.list_(pa.string()),
        "solution": pa.string(),
        "tools": pa.string(),  # JSON
        "templated": pa.bool_(),
        "samples": pa.list_(pa.string()),
        "choice_probs": pa.list_(pa.float32()),
        "spans": pa.list_(pa.list_(pa.int64())),
        "writer": pa.string(),
        "response_lead": pa.string(),
    }
)

RESULTS = pa.schema(
    {
        "id": pa.string(),
        "method": pa.string(),
        "score": pa.float64(),
        "seconds": pa.float64(),
        "notes": pa.string(),  # JSON
        "arrays": pa.list_(pa.string()),  # names; the key in the safetensors file is "<row>/<name>"
        "error": pa.string(),
        "final": pa.bool_(),  # false for an error that another try might not meet
    }
)

LABELS = pa.schema(
    {
        "id": pa.string(),
        "correct": pa.bool_(),
        # A file may lack these two.
        "grade": pa.float64(),  # before the threshold
        "judge_reply": pa.string(),
    }
)

_LATER_DEFAULTS = {key: value for key, value in vars(Example("", "")).items() if key not in FIRST_FIELDS}
MANIFEST = "manifest.json"
PREPARED, _ARRAY = "prepared", "$prepared"
_PREPARED_FILES = f"{PREPARED}/{'[0-9a-f]' * 16}.safetensors"
_OWN_FILES = (
    "results/[0-9]*-*.*", "answers/[0-9]*-*.*", "*s/.*.tmp", _PREPARED_FILES,
    f"{PREPARED}/.*.tmp", f".{MANIFEST}.*.tmp", MANIFEST, ".[cm]*.lock",
)  # fmt: skip


def example_to_json(example: Example) -> dict[str, Any]:
    """Without the later fields that are at their defaults, so that a new field changes no stored digest."""
    unset = [key for key, default in _LATER_DEFAULTS.items() if getattr(example, key) == default]
    return {key: value for key, value in vars(example).items() if key not in (*unset, "response_lead")}


def example_to_row(example: Example) -> dict[str, Any]:
    tools = None if example.tools is None else json.dumps(example.tools)
    return vars(example) | {"messages": json.dumps(example.messages), "tools": tools}


def example_from_row(row: dict[str, Any]) -> Example:
    values = {field.name: row[field.name] for field in fields(Example) if row.get(field.name) is not None}
    return Example(**values | {key: json.loads(values[key]) for key in ("messages", "tools") if key in values})


def named_arrays(content: Any, keep: Callable[[str, bytes], object] | None = None) -> Any:
    """As JSON holds it, with a name for each array. `keep` is given that name, and the array's file."""

    def name_of(array: object) -> dict[str, str]:
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            raise MechuqError(
                f"What a method prepares is stored, so it is made of numbers, texts, lists and NumPy arrays of "
                f"numbers, and takes no {type(array).__name__}."
            )
        name = _name_of(file := safetensors.numpy.save({"array": np.array(array, order="C")}))
        if keep:
            keep(name, file)
        return {_ARRAY: name}

    return json.loads(json.dumps(content, default=name_of))


def _name_of(file: bytes) -> str:
    return hashlib.sha256(file).hexdigest()[:16]


class Folder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    @property
    def exists(self) -> bool:
        return (self.path / MANIFEST).is_file()

    def require_ours(self) -> None:
        """Refuse to write among files that mechuq did not make."""
        # Before the manifest is looked for, since another shard may be starting the run. Prepared arrays precede it.
        occupied = self.path.is_file() or any(path.name != PREPARED for path in self.path.glob("[!.]*"))
        if self.exists:
            self.manifest()
        elif occupied:
            raise MechuqError(f"{self.path} is not empty and is not a run folder: choose another place.")

    def manifest(self) -> dict[str, Any]:
        if not self.exists:
            raise MechuqError(f"{self.path} is not a run folder: it has no {MANIFEST}.")
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            version, _ = manifest["format_version"], manifest["run_id"]
        except (ValueError, KeyError, TypeError) as error:
            raise MechuqError(f"{self.path / MANIFEST} is damaged, or is not the manifest of a run.") from error
        require_format(self.path, version, FORMAT_VERSION)
        return upgrade(manifest)

    @contextmanager
    def editing(self, create: Callable[[], dict[str, Any]] | None = None) -> Iterator[dict[str, Any]]:
        """The manifest, to change while no other process can. `create` gives its content if there is none yet."""
        with holding(self.path / ".manifest.lock"):
            if create and not self.exists:
                manifest = upgrade({"format_version": FORMAT_VERSION, "run_id": uuid.uuid4().hex, **create()})
            else:
                manifest = self.manifest()
            yield manifest
            # Every shard comes here, and Windows cannot replace a file that another process is reading.
            if not self.exists or manifest != self.manifest():
                write_whole(self.path / MANIFEST, json.dumps(manifest, indent=2).encode())

    def remove(self) -> None:
        """Delete the run, and leave any other file."""
        for path in [path for pattern in _OWN_FILES for path in self.path.glob(pattern)]:
            path.unlink()
        for folder in (self.path / "answers", self.path / "results", self.path / PREPARED, self.path):
            with suppress(OSError):
                folder.rmdir()

    def add_prepared(self, prepared: Any) -> Any:
        """Store the arrays in what a method has prepared, and give the rest, for the manifest."""
        return named_arrays(prepared, lambda name, file: write_whole(self._prepared_path(name), file))

    def with_prepared(self, stored: Any) -> Any:
        """A part of the manifest, with the arrays that it names."""

        def read(part: dict[str, Any]) -> Any:
            if _ARRAY not in part:
                return part
            path = self._prepared_path(part[_ARRAY])
            if not path.is_file() or _name_of(file := path.read_bytes()) != part[_ARRAY]:
                raise MechuqError(f"{path} is missing or damaged: run its method again, with the option recompute.")
            return safetensors.numpy.load(file)["array"]

        return json.loads(json.dumps(stored), object_hook=read)

    def prune_prepared(self, manifest: Mapping[str, Any]) -> None:
        """Delete the arrays that no method names any longer."""
        named = json.dumps(manifest["methods"])
        for path in self.path.glob(_PREPARED_FILES):
            if path.stem not in named:
                path.unlink()

    def _prepared_path(self, name: str) -> Path:
        return self.path / PREPARED / f"{Path(name).name}.safetensors"

    def add_answers(self, rows: list[Row]) -> None:
        if rows:
            self.write_table(self.path / "answers" / f"{_shard_name()}.parquet", pa.Table.from_pylist(rows, ANSWERS))

    def add_results(self, rows: list[Row]) -> None:
        """Each row's `arrays` maps names to arrays. The Parquet file comes last: without it, a shard does not count."""
        if not rows:
            return
        path = self.path / "results" / f"{_shard_name()}.parquet"
        arrays = {f"{index}/{name}": array for index, row in enumerate(rows) for name, array in row["arrays"].items()}
        if arrays:
            write_whole(path.with_suffix(".safetensors"), safetensors.numpy.save(arrays, {"shard": path.stem}))
        self.write_table(path, pa.Table.from_pylist([row | {"arrays": list(row["arrays"])} for row in rows], RESULTS))

    def discard_results(self, method: str) -> None:
        """The method's rows become blank, and keep their places, by which the other rows find their arrays."""
        for path, table in self.tables("results"):
            if method in table["method"].to_pylist():
                rows: list[Row] = [{} if row["method"] == method else row for row in table.to_pylist()]
                self.write_table(path, pa.Table.from_pylist(rows, RESULTS))

    def write_table(self, path: Path, table: pa.Table) -> None:
        buffer = pa.BufferOutputStream()
        stamped = table.replace_schema_metadata({"run_id": self.manifest()["run_id"]})
        pq.write_table(stamped, buffer, write_page_checksum=True)
        write_whole(path, buffer.getvalue().to_pybytes())

    def tables(self, part: str, columns: list[str] | None = None) -> Iterator[tuple[Path, pa.Table]]:
        run_id = self.manifest()["run_id"]
        for path in sorted((self.path / part).glob("[!.]*.parquet")):
            yield path, _read_table(path, run_id, columns)

    def read_table(self, path: Path) -> pa.Table:
        return _read_table(path, self.manifest()["run_id"], None)

    def answers(self, columns: list[str] | None = None) -> dict[str, Row]:
        """By id. The first answer stands, and replaces earlier failures."""
        found: dict[str, Row] = {}
        for _, table in self.tables("answers", columns and ["id", "error", *columns]):
            for row in table.to_pylist():
                if row["id"] not in found or found[row["id"]]["error"]:
                    found[row["id"]] = row
        return found

    def results(self) -> dict[str, dict[str, Row]]:
        """By method and id. Each row also says where its arrays are."""
        found: dict[str, dict[str, Row]] = defaultdict(dict)
        for path, table in self.tables("results"):
            for index, row in enumerate(table.to_pylist()):
                if row["method"] is None:  # discarded
                    continue
                earlier = found[row["method"]].get(row["id"])
                if earlier is None or not earlier["final"]:
                    found[row["method"]][row["id"]] = row | {"shard": path, "row": index}
        return found

    def arrays(self, rows: Iterable[Row], name: str) -> Mapping[str, np.ndarray]:
        """One array of each result that has it, by id."""
        by_shard = defaultdict(list)
        for row in rows:
            if name in row["arrays"]:
                by_shard[row["shard"]].append(row)
        found: dict[str, np.ndarray] = {}
        for shard, members in by_shard.items():
            path = shard.with_suffix(".safetensors")
            advice = f"delete it and {shard.name}, and running again will redo their part"
            try:
                with safe_open(path, framework="numpy") as file:
                    if (file.metadata() or {}).get("shard") != shard.stem:
                        raise MechuqError(f"{path} does not belong to this run: {advice}.")
                    found |= {row["id"]: file.get_tensor(f"{row['row']}/{name}") for row in members}
            except (SafetensorError, OSError) as error:
                raise MechuqError(f"{path} is missing or damaged: {advice}.") from error
        return found


def _read_table(path: Path, run_id: str, columns: list[str] | None) -> pa.Table:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            if (file.schema_arrow.metadata or {}).get(b"run_id") != run_id.encode():
                raise MechuqError(f"{path} does not belong to this run: move it away.")
            return file.read(columns)
    except (pa.ArrowException, OSError) as error:
        raise MechuqError(f"{path} is damaged: delete it, and running again will redo its part.") from error


def _shard_name() -> str:
    return f"{time.time_ns()}-{uuid.uuid4().hex[:8]}"
