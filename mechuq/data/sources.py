"""From whatever is passed as data to its records: a file, a folder, a table in memory or a dataset on the hub.

JSON is a list of records, one record a line, records keyed by id, or columns as lists or as pandas writes them. A
Dataset's `ClassLabel` column is read by name. A folder is the files directly in it, as one table, but for `.txt` and
the scores that `check` and `score` wrote. Text is UTF-8 unless `encoding` (`--encoding`) says otherwise: Excel's
"Unicode Text" is `utf-16`, and UTF-16 with no byte order mark is `utf-16-le` or `utf-16-be`.
"""

import copy
import gzip
import io
import os
import sys
import zipfile
import zlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

from mechuq.data.cells import parse_json
from mechuq.data.columns import refuse_repeats
from mechuq.data.example import BadRecord
from mechuq.data.json_files import read_json, records_of
from mechuq.data.tables import read_delimited, read_workbook
from mechuq.errors import MechuqError, require_choice

JSON_SUFFIXES = [".json", ".jsonl", ".ndjson"]
SEPARATOR_BY_SUFFIX = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
SUFFIXES = [*SEPARATOR_BY_SUFFIX, *JSON_SUFFIXES, ".parquet", ".xlsx", ".eval"]
_FIRST_CHARACTERS = 16
_KEYS_OF_SCORES = {"id", "risk", "warnings", "error"}  # which `check` and `score` write
_ZSTANDARD = 93  # a method of compression that zipfile reads only from Python 3.14


class HubDataset(NamedTuple):
    repository: str
    config: str | None = None
    split: str = "validation"


HUB = {
    "squad": HubDataset("rajpurkar/squad"),
    "squad2": HubDataset("rajpurkar/squad_v2"),
    "halueval": HubDataset("pminervini/HaluEval", "qa", "data"),
    "triviaqa": HubDataset("mandarjoshi/trivia_qa", "rc.nocontext"),
    "hotpotqa": HubDataset("hotpotqa/hotpot_qa", "distractor"),
    "nq_open": HubDataset("google-research-datasets/nq_open"),
    "svamp": HubDataset("ChilleD/SVAMP", split="train+test"),  # the original has no split
    "mmlu": HubDataset("cais/mmlu", "all", "test"),
    "arc": HubDataset("allenai/ai2_arc", "ARC-Challenge", "test"),
    "arc_easy": HubDataset("allenai/ai2_arc", "ARC-Easy", "test"),
    "gsm8k": HubDataset("openai/gsm8k", "main", "test"),
    "truthfulqa": HubDataset("truthfulqa/truthful_qa", "generation"),
    "truthfulqa_mc": HubDataset("truthfulqa/truthful_qa", "multiple_choice"),
}
NAMES = [*HUB, "bioasq", "demo"]
DEMO_FILE = Path(__file__).with_name("demo.jsonl")


def read_records(
    source: Any, split: str | None, encoding: str, named: Collection[str], keep_spaces: bool = False
) -> tuple[str, list[Any]]:
    """The name to give the data if its layout is not a known one, and its records."""
    if isinstance(source, str) and source.lower() in NAMES:
        name = source.lower()
        if name in HUB:
            return name, _download(HUB[name], split)
        if name == "bioasq":
            raise MechuqError(
                "BioASQ has no copy on the hub: download training11b.json from "
                "https://zenodo.org/records/7655130 and pass its path."
            )
        source, encoding = DEMO_FILE, "utf-8"
    if _is_instance(source, "datasets", "DatasetDict"):
        require_choice("split", split, source)
        return "data", _with_label_names(source[split])
    is_workbook = isinstance(source, str | os.PathLike) and _unzipped(Path(source)).suffix.lower() == ".xlsx"
    if split is not None and not is_workbook:
        raise MechuqError("Only a dataset from the hub has splits, and a workbook sheets: leave out the split option.")
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if source != "" and os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
            return path.resolve().name, _read_folder(path, encoding, named, keep_spaces)
        if not os.path.isfile(path):  # noqa: PTH113
            raise MechuqError(f"This is neither a file nor the name of a dataset ({', '.join(NAMES)}).")
        return _unzipped(path).stem, _read_rows(path, encoding, named, split, keep_spaces)
    if isinstance(source, dict):
        return "data", records_of(source, named)
    return "data", _in_memory(source)


def _in_memory(source: Any) -> list[Any]:
    if _is_instance(source, "pandas", "DataFrame"):
        frame = source.reset_index() if source.index.name not in (None, *source.columns) else source
        refuse_repeats(frame.columns)
        return frame.astype(object).where(frame.notna(), None).to_dict("records")
    if _is_instance(source, "datasets", "Dataset") or _is_instance(source, "datasets", "IterableDataset"):
        return _with_label_names(source)
    if isinstance(source, Mapping | bytes) or not hasattr(source, "__iter__"):
        raise MechuqError(
            f"Data must be a path, a name, a DataFrame, a Dataset or a list of dicts, not {type(source).__name__}."
        )
    return list(source)


def _with_label_names(dataset: Any) -> list[Any]:
    """A `ClassLabel` column holds indices, and -1 where there is no label."""
    records = list(dataset.with_format(None))
    for column, feature in (dataset.features or {}).items():
        if _is_instance(feature, "datasets", "ClassLabel"):
            names = dict(enumerate(feature.names))
            records = [record | {column: names.get(record[column])} for record in records]
    return records


def _is_instance(value: Any, module: str, class_name: str) -> bool:
    """`isinstance` without a slow import: whoever holds such a value has imported its module."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def _download(dataset: HubDataset, split: str | None) -> list[Any]:
    import datasets

    try:
        return datasets.load_dataset(dataset.repository, dataset.config, split=split or dataset.split).to_list()
    except Exception as error:  # the hub client's network errors share no narrower base
        reason = str(error).partition("\n")[0].rstrip(".")
        if "gated" in str(error):  # `datasets` has no type of error for that
            reason = "it is gated, so accept its licence on huggingface.co and log in with `hf auth login`"
        raise MechuqError(
            f"{dataset.repository} could not be loaded from the hub ({reason}); a local copy can be passed by its path."
        ) from error


def read_file(path: Path, encoding: str, named: Collection[str]) -> list[Any]:
    """A file's records. `named` are the columns that the user asked for, which help to find the header."""
    records = _read_rows(path, encoding, named)
    for record in records:
        if isinstance(record, BadRecord):
            raise MechuqError(record.error)
    return records


def _read_rows(
    path: Path, encoding: str, named: Collection[str], sheet: str | None = None, keep_spaces: bool = False
) -> list[Any]:
    """As `read_file`, with a `BadRecord` for each line that cannot be read."""
    suffix = _unzipped(path).suffix.lower()
    require_choice("file type", suffix, SUFFIXES)
    try:
        content = path.read_bytes()
        file = io.BytesIO(content if _unzipped(path) == path else gzip.decompress(content))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise MechuqError("The file is not gzip, or is damaged or cut short.") from error
    except OSError as error:
        raise MechuqError(f"The file cannot be read ({error.strerror}).") from error
    if suffix == ".parquet":
        return _read_parquet(file)
    if suffix == ".eval":
        return _read_inspect_log(file)
    if suffix == ".xlsx":
        return read_workbook(file, named, sheet)
    if suffix in JSON_SUFFIXES:
        return read_json(_decoded(file, encoding), named)
    return read_delimited(_decoded(file, encoding), SEPARATOR_BY_SUFFIX[suffix], named, keep_spaces)


def _read_folder(folder: Path, encoding: str, named: Collection[str], keep_spaces: bool) -> list[Any]:
    """The records of the files directly in a folder, by their names, but for notes and mechuq's own scores."""
    paths = [
        path
        for path in sorted(folder.glob("[!.~]*"))
        if path.is_file() and _unzipped(path).suffix.lower() in set(SUFFIXES) - {".txt"}
    ]
    if not paths:
        raise MechuqError("This folder has no data file directly in it: pass a file, or the folder that holds them.")
    records = []
    for path in paths:
        try:
            rows = _read_rows(path, encoding, named, keep_spaces=keep_spaces)
        except MechuqError as error:
            raise MechuqError(f"{path.name}: {error}") from error
        if rows and isinstance(rows[0], dict) and rows[0].keys() >= _KEYS_OF_SCORES:
            continue
        records += [
            replace(row, error=f"{path.name}: {row.error}") if isinstance(row, BadRecord) else row for row in rows
        ]
    return records


def _unzipped(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def _decoded(file: IO[bytes], encoding: str) -> str:
    advice = "save it as UTF-8, or give the encoding option"
    try:
        text = io.TextIOWrapper(file, encoding=encoding).read()
    except UnicodeError as error:
        raise MechuqError(
            f"The file is not {encoding.removesuffix('-sig')} text: {advice} "
            "(Windows often writes cp1252, utf-16, or utf-16-le with no byte order mark)."
        ) from error
    except LookupError as error:
        raise MechuqError(f"Unknown encoding {encoding!r}: usual ones are utf-8, cp1252 and utf-16.") from error
    if "\0" in text[:_FIRST_CHARACTERS]:  # UTF-16 of Latin letters is valid UTF-8
        order = "be" if text.index("\0") % 2 == 0 else "le"
        raise MechuqError(f"The file looks like UTF-16 with no byte order mark: {advice} as utf-16-{order}.")
    return text


def _read_parquet(file: IO[bytes]) -> list[Any]:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file).read()
    except (pyarrow.ArrowException, OSError) as error:
        raise MechuqError("The file is not Parquet, or is damaged or cut short.") from error
    refuse_repeats(table.column_names)
    return table.to_pylist()


def _read_inspect_log(file: IO[bytes]) -> list[Any]:
    """An `.eval` file is a zip archive with a JSON file for each sample. One that was tried again is there twice."""
    import pyarrow

    def content(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
        if member.compress_type != _ZSTANDARD:
            return archive.read(member)
        raw = copy.copy(member)
        raw.compress_type, raw.file_size = zipfile.ZIP_STORED, member.compress_size
        del raw.CRC  # which is that of the content
        return pyarrow.decompress(archive.read(raw), member.file_size, "zstd", asbytes=True)

    try:
        with zipfile.ZipFile(file) as archive:
            members = {one.filename: one for one in archive.infolist() if one.filename.startswith("samples/")}
            return [parse_json(content(archive, one).decode()) for one in members.values() if not one.is_dir()]
    except (zipfile.BadZipFile, zlib.error, OSError, ValueError) as error:
        raise MechuqError("The file is not a log of Inspect, or is damaged or cut short.") from error
