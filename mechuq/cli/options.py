"""What commands share."""

import inspect
import json
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

import mechuq
from mechuq.errors import MechuqError
from mechuq.options import LOADING, READING, Option, among

F = TypeVar("F", bound=Callable[..., Any])
_ASSIGNING = {"settings": ("--set", "NAME.KEY=VALUE"), "columns": ("--columns", "ROLE=NAME")}


def option(text: str, *names: str, **details: Any) -> Any:
    return typer.Option(*names, help=text, **details)


RunFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Label = Annotated[str | None, option("What makes an answer right, such as match, rouge_l:0.3 or a stored label.")]
Column = Annotated[str | None, option("The column of --file to read. [default: NAME]")]
Encoding = Annotated[str, option("The encoding of a text file.")]
Device = Annotated[str | None, option(LOADING["device"].help)]
LabelDevice = Annotated[
    str | None, option("Where a label rule's model or a local judge runs. [default: CUDA if there is one]")
]
TrustRemoteCode = Annotated[bool, option("Run code that comes with the model.", "--trust-remote-code")]
DryRun = Annotated[bool, option("Only print the time, memory and disk that it needs.", "--dry-run")]
Formats = Annotated[str, option("The file formats of exported figures, or none.")]


def with_flags(options: Mapping[str, Option]) -> Callable[[F], F]:
    """Give a command a flag for each option. They reach its `**flags` as None where they are left out."""

    def decorate(command: F) -> F:
        signature = inspect.signature(command)
        own = [one for one in signature.parameters.values() if one.kind is not one.VAR_KEYWORD]
        required = [one for one in own if one.default is one.empty]
        parameters = [*required, *(_flag(*item) for item in options.items()), *own[len(required) :]]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def _flag(name: str, declared: Option) -> inspect.Parameter:
    hint: Any
    if declared.kind is dict:
        flag, metavar = _ASSIGNING[name]
        hint = Annotated[list[str] | None, option(declared.help, flag, metavar=metavar)]
    elif declared.kind is list:
        hint = Annotated[str | None, option(declared.help, metavar="NAME,...")]
    else:
        hint = Annotated[declared.kind, option(declared.help)]
    return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=hint)


def parsed(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags as a study file would give them."""
    settings: dict[str, dict[str, Any]] = {}
    for target, value in assignments("--set", flags.get("settings")).items():
        name, _, key = target.partition(".")
        settings.setdefault(name, {})[key] = literal(value)
    return {**flags, "settings": settings, "columns": assignments("--columns", flags.get("columns"))}


def is_run_folder(data: str) -> bool:
    """Without importing the store, which would delay the refusal of bad data."""
    return (Path(data) / "manifest.json").is_file()


def read_data(data: str, out: Path, options: Mapping[str, Any]) -> Any:
    """A run, if `data` is the folder of one, and otherwise examples. A folder may have the name of its own dataset."""
    from mechuq.data.sources import NAMES

    is_name = data.lower() in NAMES
    if is_run_folder(data) and not (is_name and out.exists() and out.samefile(data)):
        if is_name:
            message = f"Taking the answers in the run folder ./{data}. For the dataset, rename that folder."
            warnings.warn(message, stacklevel=1)
        return mechuq.open_run(data, device=options.get("device"))
    return mechuq.read_examples(data, **among(READING, options))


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
