"""`mechuq methods`."""

import inspect
import json
import shutil
import textwrap
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from mechuq.methods.registry import Method

_WIDEST = 100
_FOOTER = """Run some with `mechuq run --methods a,b`, and change a setting with `--set NAME.KEY=VALUE`.
Every method also takes `limit`, and one that gives features takes `probe`."""


def methods(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Only these methods.")] = None,
) -> None:
    """List the methods, with their cost and settings."""
    from mechuq.methods.config import requests

    width = min(shutil.get_terminal_size().columns, _WIDEST)
    for request in sorted(requests(names or "all", {}, "default"), key=lambda request: request.name):
        print(request.name)
        for line in _description(request.method):
            print(textwrap.fill(line, width, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False))
        print()
    print(_FOOTER)


def _description(method: "Method") -> list[str]:
    summary = (inspect.getdoc(method.function) or "").splitlines()[:1]
    labels = f"Needs labels, to train the {method.probe} probe." if _needs_labels(method) else "Needs no labels."
    settings = ", ".join(f"{key}={_as_typed(value)}" for key, value in method.defaults.items())
    return [*summary, labels, *([f"Settings: {settings}"] if settings else [])]


def _needs_labels(method: "Method") -> bool:
    """Whether it gives features to a probe that learns from right and wrong answers."""
    from mechuq.probes import probe_kind

    return method.names_a_probe and probe_kind(method.probe).target is None


def _as_typed(value: object) -> str:
    """As `--set` takes it."""
    return value if isinstance(value, str) else json.dumps(value, default=str, separators=(",", ":"))
