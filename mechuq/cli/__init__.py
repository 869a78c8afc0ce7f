"""The command line. It parses arguments, and imports the rest only once they are known to be sound."""

import io
import signal
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from mechuq.cli.detecting import check, fit, score
from mechuq.cli.flags import GroupedCommand, option, showing_log
from mechuq.cli.results import join, label, redraw, report, sample
from mechuq.cli.running import methods, run, study
from mechuq.errors import MechuqError

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"mechuq {version('mechuq')}")
        raise typer.Exit


@app.callback()
def mechuq_command(
    version: Annotated[bool, option("Show the version and exit.", "--version", callback=_print_version)] = False,
) -> None:
    """How likely is a language model's answer to be wrong, and where in the network does that show?

    Start with `mechuq demo`. `mechuq COMMAND --help` lists a command's options.
    """


def demo(out: Annotated[Path, option("The folder for its pages.")] = Path("mechuq-demo")) -> None:
    """Show each part of mechuq on one page, with small models."""
    from mechuq.cli.demo import demo

    print(demo(out).resolve())


for command in (demo, check, methods, run, report, study, redraw, label, join, sample, fit, score):
    app.command(cls=GroupedCommand)(command)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a run saves its work, as on Ctrl-C
    warnings.formatwarning = lambda message, *where, **details: f"Warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with showing_log():
            app(prog_name="mechuq", windows_expand_args=False)  # which would change a prompt with * or $ in it
    except (MechuqError, OSError) as error:
        sys.exit(f"Error: {error}")
