"""Reading a study file: options for all runs at the top, and a table `[runs.NAME]` for each."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mechuq.data.sources import NAMES
from mechuq.errors import MechuqError
from mechuq.study.entry import Entry
from mechuq.study.study import Study, blaming


def read_study(path: str | Path, out: str | Path | None = None, data_folder: str | Path | None = None) -> Study:
    """Read a study from a TOML file.

    Args:
        path: The file.
        out: Where its run folders and report go. The default is `runs/<the file's name>`.
        data_folder: Where the data files that it names lie. The default is the file's own folder.
    """
    path = Path(path).expanduser()
    try:
        shared = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise MechuqError(f"{path} cannot be read as a study file, which is TOML in UTF-8: {error}.") from error
    tables = shared.pop("runs", None)
    if not (tables and isinstance(tables, dict) and all(isinstance(table, dict) for table in tables.values())):
        raise MechuqError(f"{path} needs a table for each run, with a heading such as [runs.squad].")
    data_folder, entries = Path(data_folder or path.parent).expanduser(), []
    for name, table in tables.items():
        with blaming(name):
            entries += _entries(name, _merged(shared, table), path.parent, data_folder)
    return Study(entries, Path(out or Path("runs", path.stem)).expanduser())


def _merged(shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A proxy's run takes no data from the top of the file."""
    return {key: value for key, value in shared.items() if key != "data" or "answers_of" not in own} | dict(own)


def _entries(name: str, options: dict[str, Any], folder: Path, data_folder: Path) -> Iterator[Entry]:
    """With a list of models, a run for each."""
    if not (models := options.pop("model", None)):
        raise MechuqError("It names no model.")
    own = {key: options.pop(key) for key in ("data", "answers_of", "labels") if key in options}
    if isinstance(data := own.get("data"), str) and data.lower() not in NAMES:
        own["data"] = str(data_folder / Path(data).expanduser())
    if isinstance(options.get("methods"), str):
        options["methods"] = options["methods"].split(",")
    for model in models if isinstance(models, list) else [models]:
        suffix = "-" + re.sub(r"[^a-z0-9]+", "-", Path(str(model)).name.lower()) if isinstance(models, list) else ""
        is_beside = isinstance(model, str) and (folder / model / "config.json").is_file()
        yield Entry(name + suffix, str((folder / model).resolve()) if is_beside else model, **own, options=options)
