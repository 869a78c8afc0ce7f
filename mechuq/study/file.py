"""Reading a study file: options for all runs at the top, and a table `[runs.NAME]` for each."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from mechuq.data.sources import NAMES
from mechuq.drawing.look import Style
from mechuq.errors import MechuqError, require_choice
from mechuq.hub import is_checkpoint
from mechuq.study.entry import OPTIONS, OWN, Entry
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
    style: Any = {key: shared.pop(key) for key in Style.__annotations__ if key in shared}
    data_folder = Path(data_folder or path.parent).expanduser()
    made: dict[str, list[Entry]] = {}
    for name, table in tables.items():
        with blaming(name):
            made[name] = list(_entries(name, _options(shared, table, data_folder), path.parent, made))
    entries = [entry for found in made.values() for entry in found]
    models = [entry.model for entry in entries]
    entries.sort(key=lambda entry: (entry.answers_of is not None, models.index(entry.model)))  # each loads once
    return Study(entries, Path(out or Path("runs", path.stem)).expanduser(), style=style)


def _options(shared: Mapping[str, Any], own: Mapping[str, Any], data_folder: Path) -> dict[str, Any]:
    options = {**shared, **own}
    for key in options:
        require_choice("option", key, OWN | OPTIONS)
    if "answers_of" in own and "data" not in own:
        options.pop("data", None)
    if isinstance(data := options.get("data"), str) and data.lower() not in NAMES:
        options["data"] = str(data_folder / Path(data).expanduser())
    if isinstance(requests := options.get("requests"), str):
        options["requests"] = str(data_folder / Path(requests).expanduser())
    for key in [key for key, value in options.items() if OPTIONS.get(key) is list and isinstance(value, str)]:
        options[key] = [name.strip() for name in options[key].split(",")]
    return options


def _entries(name: str, options: dict[str, Any], folder: Path, earlier: Mapping[str, list[Entry]]) -> Iterator[Entry]:
    """A run for each of a list of models, and for each run of the table whose answers are to be scored."""
    own = {key: options.pop(key) for key in OWN if key in options}
    if isinstance(template := options.get("chat_template"), str) and "{{" not in template:
        options["chat_template"] = str(folder / Path(template).expanduser())
    if not (model := own.pop("model", None)):
        raise MechuqError("It names no model.")
    models = {f"-{_short(each)}": each for each in model} if isinstance(model, list) else {"": model}
    if isinstance(model, list) and len(models) < len(model):
        raise MechuqError("Two of its models have the same last name: give each a table of its own.")
    sources: dict[str, dict[str, str]] = {"": {}}
    if isinstance(table := own.get("answers_of"), str) and table in earlier:
        sources = {entry.name.removeprefix(table): {"answers_of": entry.name} for entry in earlier[table]}
    for (suffix, each), (of_source, source) in product(models.items(), sources.items()):
        is_beside = isinstance(each, str) and is_checkpoint(folder / each)
        found = str((folder / each).resolve()) if is_beside else each
        yield Entry(name + suffix + of_source, found, **own | source, options=options)


def _short(model: object) -> str:
    return re.sub(r"[^a-z0-9-]", "_", Path(str(model)).name.lower())
