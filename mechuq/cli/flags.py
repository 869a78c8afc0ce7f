"""Flags that several commands have: how they are declared, read, and grouped in `--help`."""

import inspect
import json
import logging
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand

import mechuq
from mechuq.errors import MechuqError
from mechuq.options import DECODING, LOADING, READING, STYLE, Option, among

F = TypeVar("F", bound=Callable[..., Any])
_ASSIGNING = {"settings": ("--set", "NAME.KEY=VALUE"), "columns": ("--columns", "ROLE=NAME")}
_MAIN = "Options"
_HEADINGS: dict[str, Collection[str]] = {
    "Methods and labels": ("methods", "settings", "preset", "label", "recompute", "harmless"),
    "Which examples": ("only", "limit", "seed", "unanswerable"),
    "Reading the data": READING,
    "The prompt": ("shots", "first_shots", *STYLE),
    "Where an answer ends": DECODING,
    "Your own file": ("file", "column", "threshold", "encoding"),
    "A language model as judge": (
        "judge", "replies", "base_url", "key_variable", "instruction", "max_tokens", "temperature", "at_once",
        "retries",
    ),
    "Abstaining": ("max_error", "confidence", "hold_out"),
    "Figures": ("figures", "formats", "everything", "width", "font", "font_size", "names"),
    "Loading the model": (*LOADING, "trust_remote_code"),
    "Long runs and many machines": ("dry_run", "batch_size", "shard", "slurm", "shards", "sbatch"),
}  # fmt: skip


def option(text: str, *names: str, **details: Any) -> Any:
    return typer.Option(*names, help=text, **details)


RunFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Label = Annotated[str | None, option("What makes an answer right, such as match, rouge_l:0.3 or a stored label.")]
LabelDevice = Annotated[
    str | None, option("Where a label rule's model or a local judge runs. [default: CUDA if there is one]")
]
TrustRemoteCode = Annotated[bool, option("Run code that comes with the model.", "--trust-remote-code")]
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
        settings.setdefault(name, {})[key] = _literal(value)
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


@contextmanager
def showing_log() -> Iterator[None]:
    """What the library notes, such as a model's device and dtype, goes to standard error."""
    log, handler = logging.getLogger("mechuq"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


def assignments(flag: str, given: list[str] | None) -> dict[str, str]:
    for entry in given or ():
        if "=" not in entry:
            raise MechuqError(f"{flag} takes a name, = and a value, not {entry!r}.")
    return dict(entry.split("=", 1) for entry in given or ())


def listed(names: str | None) -> list[str]:
    return [] if names in (None, "none") else [name.strip() for name in str(names).split(",")]


def _literal(value: str) -> Any:
    """A number, true, false or a list where the text is one in JSON, and otherwise the text."""
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return value


class GroupedCommand(TyperCommand):
    """A command whose `--help` has its options under headings, which go by the options' names."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters = self.get_params(ctx)
        optional = {str(one.name) for one in parameters if not one.required}
        sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in ("Arguments", _MAIN, *_HEADINGS)}
        for one in parameters:
            if row := one.get_help_record(ctx):
                is_argument = one.param_type_name == "argument"
                sections["Arguments" if is_argument else _heading(str(one.name), optional)].append(row)
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


def _heading(name: str, optional: set[str]) -> str:
    """Of the headings that list an option, the one with most of the command's others. None is made for one alone."""
    sizes = {heading: len(optional & {*names}) for heading, names in _HEADINGS.items() if name in optional & {*names}}
    return max((heading for heading in sizes if sizes[heading] > 1), key=sizes.__getitem__, default=_MAIN)
