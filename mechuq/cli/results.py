"""The commands that work on finished runs, and need no language model."""

import os
import shlex
import subprocess
from pathlib import Path
from typing import Annotated

import typer

import mechuq
from mechuq.cli.options import Column, Encoding, Formats, Label, LabelDevice, RunFolder, assignments, listed, option
from mechuq.errors import MechuqError

Width = Annotated[str | None, option("Of a one-column figure, such as 8.3cm. Wide ones take two. [default: 3.25in]")]
Font = Annotated[str | None, option("The figures' font family. [default: Helvetica]")]
Names = Annotated[list[str] | None, option("What figures call a method or a run.", "--name", metavar="NAME=TEXT")]


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders.")],
    out: Annotated[Path, option("The report's folder.")],
    label: Label = None,
    formats: Formats = "pdf,svg,png",
    device: LabelDevice = None,
    width: Width = None,
    font: Font = None,
    names: Names = None,
) -> None:
    """Write a page, figures and tables for one or more runs.

    They are index.html, metrics.csv, figures/ and tables/.
    """
    opened = [mechuq.open_run(path, label, device) for path in runs]
    page = mechuq.write_report(opened, out, listed(formats), width=width, font=font, names=assignments("--name", names))
    print(page.resolve())


def redraw(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder that `study --figures` wrote.")],
    formats: Formats = "svg",
    everything: Annotated[bool, option("Also draw each run's own figures and tables.", "--all")] = False,
    out: Annotated[Path | None, option("Where to draw. [default: DIR]")] = None,
    width: Width = None,
    font: Font = None,
    names: Names = None,
) -> None:
    """Draw published figures and tables again from their numbers.

    This needs no model and no run.
    """
    mechuq.redraw(folder, listed(formats), everything, out, width=width, font=font, names=assignments("--name", names))


def join(
    folder: RunFolder,
    name: Annotated[str, typer.Argument(help="A name for the method.")],
    file: Annotated[Path, option("An id column, and scores for which higher means more likely wrong.")],
    column: Column = None,
    probability: Annotated[bool, option("They are chances of a wrong answer already.", "--probability")] = False,
    encoding: Encoding = "utf-8-sig",
) -> None:
    """Add another tool's scores to a run, by id."""
    from mechuq.runs.matching import read_table

    run, table = mechuq.open_run(folder), read_table(file, column or name, encoding)
    joined = mechuq.add_scores(run, name, table, probability, column=column)
    print(f"{name} has scores for {joined.results(name)['scored'].sum()} of {len(joined)} examples.")


def sample(
    folder: RunFolder,
    out: Annotated[Path, option("A new CSV file.")],
    count: Annotated[int, option("How many answers.")] = 300,
) -> None:
    """Write a random sample of a run's answers for you to label."""
    from mechuq.report.export import to_csv

    if out.exists():
        raise MechuqError(f"{out} exists, and may hold your labels: choose another file.")
    rows = mechuq.rows_to_label(mechuq.open_run(folder), count)
    out.write_text(to_csv(rows), encoding="utf-8-sig", newline="")
    quoted = subprocess.list2cmdline if os.name == "nt" else shlex.join
    then = quoted(["mechuq", "label", str(folder), "mine", "--file", str(out), "--column", "correct"])
    print(f"Write yes or no under `correct` for the {len(rows)} answers in {out}, and then run:\n{then}")
