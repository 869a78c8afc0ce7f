"""What commands share."""

import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import mechuq
from mechuq.errors import MechuqError


def option(text: str, *names: str, **details: Any) -> Any:
    return typer.Option(*names, help=text, **details)


RunFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Label = Annotated[str | None, option("What makes an answer right, such as rouge_l:0.3 or exact_match.")]
Context = Annotated[bool | None, option("Give or withhold passages. [default: by dataset]")]
Pairs = Annotated[bool, option("Score HaluEval's written answers.", "--pairs")]
Split = Annotated[str | None, option("Of a dataset from the hub.")]
Columns = Annotated[list[str] | None, option("Such as question=Frage.", "--columns", metavar="ROLE=NAME")]
Encoding = Annotated[str, option("Of a text file.")]
Device = Annotated[str | None, option("Such as cpu, cuda:1 or auto. [default: CUDA if there is one]")]
Dtype = Annotated[str | None, option("float32, bfloat16 or float16.")]
Revision = Annotated[str | None, option("The model's branch, tag or commit.")]
TrustRemoteCode = Annotated[bool, option("Run code that comes with the model.", "--trust-remote-code")]
DryRun = Annotated[bool, option("Only print the time, memory and disk that it needs.", "--dry-run")]
Formats = Annotated[str, option("Of the exported figures, or none.")]
BatchSize = Annotated[int, option("The most answers to write at once.")]


def read_data(
    data: str, out: Path, context: bool | None, pairs: bool, split: str | None, columns: list[str] | None, encoding: str
) -> Any:
    """A run, if `data` is the folder of one, and otherwise examples. A folder may have the name of its own dataset."""
    from mechuq.data.sources import NAMES

    is_name = data.lower() in NAMES
    if (Path(data) / "manifest.json").is_file() and not (is_name and out.exists() and out.samefile(data)):
        if is_name:
            message = f"Taking the answers in the run folder ./{data}. For the dataset, rename that folder."
            warnings.warn(message, stacklevel=1)
        return mechuq.open_run(data)
    named = assignments("--columns", columns)
    return mechuq.read_examples(data, context=context, pairs=pairs, split=split, columns=named, encoding=encoding)


@contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, OSError):
        print("Stopped. The same command goes on from what was saved.", file=sys.stderr)
        raise


def assignments(flag: str, given: list[str] | None) -> dict[str, str]:
    for entry in given or ():
        if "=" not in entry:
            raise MechuqError(f"{flag} takes a name, = and a value, not {entry!r}.")
    return dict(entry.split("=", 1) for entry in given or ())


def listed(names: str | None) -> list[str]:
    return [] if names in (None, "none") else [name.strip() for name in str(names).split(",")]


def literal(value: str) -> Any:
    """A number, true, false or a list where the text is one in JSON, and otherwise the text."""
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return value
