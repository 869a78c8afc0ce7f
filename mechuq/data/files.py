"""From a file, or a folder of them, to its records."""

import gzip
import io
import zlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from mechuq.data.columns import refuse_repeats
from mechuq.data.delimited import read_delimited
from mechuq.data.documents import read_json
from mechuq.data.faults import BadRecord
from mechuq.data.workbooks import read_workbook
from mechuq.errors import MechuqError, require_choice

JSON_SUFFIXES = [".json", ".jsonl", ".ndjson"]
SEPARATOR_BY_SUFFIX = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
SUFFIXES = [*SEPARATOR_BY_SUFFIX, *JSON_SUFFIXES, ".parquet", ".xlsx"]


def read_file(path: Path, encoding: str, named: Collection[str]) -> list[Any]:
    """A file's records. `named` are the columns that the user asked for, which help to find the header."""
    records = read_rows(path, encoding, named)
    for record in records:
        if isinstance(record, BadRecord):
            raise MechuqError(record.error)
    return records


def read_rows(path: Path, encoding: str, named: Collection[str]) -> list[Any]:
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
    if suffix == ".xlsx":
        return read_workbook(file, named)
    if suffix in JSON_SUFFIXES:
        return read_json(_decoded(file, encoding), named)
    return read_delimited(_decoded(file, encoding), SEPARATOR_BY_SUFFIX[suffix], named)


def read_folder(folder: Path, encoding: str, named: Collection[str]) -> list[Any]:
    """The records of the files directly in a folder, by their names. A `.txt` there is taken for a note."""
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
            rows = read_rows(path, encoding, named)
        except MechuqError as error:
            raise MechuqError(f"{path.name}: {error}") from error
        records += [
            replace(row, error=f"{path.name}: {row.error}") if isinstance(row, BadRecord) else row for row in rows
        ]
    return records


def data_name(path: Path) -> str:
    """A file's name without its suffixes."""
    return _unzipped(path).stem


def _unzipped(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def _decoded(file: IO[bytes], encoding: str) -> str:
    try:
        return io.TextIOWrapper(file, encoding=encoding).read()
    except UnicodeError as error:
        raise MechuqError(
            f"The file is not {encoding.removesuffix('-sig')} text: save it as UTF-8, or give the encoding option "
            "(Windows often writes cp1252 or utf-16)."
        ) from error
    except LookupError as error:
        raise MechuqError(f"Unknown encoding {encoding!r}: usual ones are utf-8, cp1252 and utf-16.") from error


def _read_parquet(file: IO[bytes]) -> list[Any]:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file).read()
    except (pyarrow.ArrowException, OSError) as error:
        raise MechuqError("The file is not Parquet, or is damaged or cut short.") from error
    refuse_repeats(table.column_names)
    return table.to_pylist()
