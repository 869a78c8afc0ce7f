"""The options that commands share."""

import json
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
BatchSize = Annotated[int, option("The most answers to write at once.")]


def read_data(
    data: str, context: bool | None, pairs: bool, split: str | None, columns: list[str] | None, encoding: str
) -> Any:
    """A run, if `data` is the folder of one, and otherwise examples."""
    if (Path(data) / "manifest.json").is_file():
        return mechuq.open_run(data)
    named = assignments("--columns", columns)
    return mechuq.read_examples(data, context=context, pairs=pairs, split=split, columns=named, encoding=encoding)


def assignments(flag: str, given: list[str] | None) -> dict[str, str]:
    for entry in given or ():
        if "=" not in entry:
            raise MechuqError(f"{flag} takes a name, = and a value, not {entry!r}.")
    return dict(entry.split("=", 1) for entry in given or ())


def literal(value: str) -> Any:
    """A number, true, false or a list where the text is one in JSON, and otherwise the text."""
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return value
