"""The commands that work on finished runs: `report`, `redraw`, `label`, `join` and `sample`."""

import os
import shlex
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import mechuq
from mechuq.cli.flags import (
    Formats,
    Label,
    LabelDevice,
    RunFolder,
    assignments,
    listed,
    option,
    resumable,
    with_flags,
)
from mechuq.errors import MechuqError
from mechuq.options import Option, among

if TYPE_CHECKING:
    import pandas as pd

Column = Annotated[str | None, option("The column of --file to read. [default: NAME]")]
Encoding = Annotated[str, option("The encoding of a text file.")]
Width = Annotated[str | None, option("Of a one-column figure, such as 8.3cm. Wide ones take two. [default: 3.25in]")]
Font = Annotated[str | None, option("The figures' font family. [default: Helvetica]")]
FontSize = Annotated[float | None, option("That of the ticks, which all type follows.", metavar="POINTS")]
Names = Annotated[list[str] | None, option("What figures call a method or a run.", "--name", metavar="NAME=TEXT")]
_JUDGING = {
    "base_url": Option(str, "The judge's OpenAI-compatible server, such as http://localhost:8000/v1."),
    "key_variable": Option(str, "The variable with the server's key. Only OpenAI gets OPENAI_API_KEY unasked."),
    "instruction": Option(str, "Your own instruction to the judge."),
    "max_tokens": Option(int, "The most tokens in the judge's reply."),
    "temperature": Option(
        float, "The temperature that a server is asked for. The default is 0, if its model takes it."
    ),
    "at_once": Option(int, "The most requests or prompts at once. The default is 4."),
    "retries": Option(int, "How often a failed request is tried again. The default is 8."),
}


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders.")],
    out: Annotated[Path, option("The report's folder.")],
    label: Label = None,
    formats: Formats = "pdf,svg,png",
    device: LabelDevice = None,
    width: Width = None,
    font: Font = None,
    font_size: FontSize = None,
    names: Names = None,
) -> None:
    """Write a page, figures and tables for one or more runs.

    They are index.html, metrics.csv, figures/ and tables/.
    """
    opened = [mechuq.open_run(path, label, device) for path in runs]
    page = mechuq.write_report(
        opened, out, listed(formats), width=width, font=font, font_size=font_size, names=assignments("--name", names)
    )
    print(page.resolve())


def redraw(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder that `study --figures` wrote.")],
    formats: Formats = "svg",
    everything: Annotated[bool, option("Also draw each run's own figures and tables.", "--all")] = False,
    out: Annotated[Path | None, option("Where to draw. [default: DIR]")] = None,
    width: Width = None,
    font: Font = None,
    font_size: FontSize = None,
    names: Names = None,
) -> None:
    """Draw published figures and tables again from their numbers.

    This needs no model and no run.
    """
    mechuq.redraw(
        folder,
        listed(formats),
        everything,
        out,
        width=width,
        font=font,
        font_size=font_size,
        names=assignments("--name", names),
    )


def join(
    folder: RunFolder,
    name: Annotated[str, typer.Argument(help="A name for the method.")],
    file: Annotated[Path, option("An id column, and scores for which higher means more likely wrong.")],
    column: Column = None,
    probability: Annotated[bool, option("They are chances of a wrong answer already.", "--probability")] = False,
    encoding: Encoding = "utf-8-sig",
) -> None:
    """Add another tool's scores to a run, by id."""
    from mechuq.runs.joining import read_table

    run, table = mechuq.open_run(folder), read_table(file, column or name, encoding)
    joined = mechuq.add_scores(run, name, table, probability, column=column)
    print(f"{name} has scores for {joined.results(name)['scored'].sum()} of {len(joined)} examples.")


def sample(
    folder: RunFolder,
    out: Annotated[Path, option("A new CSV file.")],
    count: Annotated[int, option("How many answers.")] = 300,
) -> None:
    """Write a random sample of a run's answers for you to label."""
    if out.exists():
        raise MechuqError(f"{out} exists, and may hold your labels: choose another file.")
    rows = mechuq.rows_to_label(mechuq.open_run(folder), count)
    _write_for_spreadsheets(rows, out)
    quoted = subprocess.list2cmdline if os.name == "nt" else shlex.join
    then = quoted(["mechuq", "label", str(folder), "mine", "--file", str(out), "--column", "correct"])
    print(f"Write yes or no under `correct` for the {len(rows)} answers in {out}, and then run:\n{then}")


@with_flags(_JUDGING)
def label(
    folder: RunFolder,
    name: Annotated[str, typer.Argument(help="A rule such as nli, or a name for the labels of --file or --judge.")],
    judge: Annotated[str | None, option("A language model: a hub name, a folder, or a name on --base-url.")] = None,
    replies: Annotated[Path | None, option("A new CSV file for the judge's replies.")] = None,
    file: Annotated[Path | None, option("Your own labels: an id column, and a column of true or false.")] = None,
    column: Column = None,
    threshold: Annotated[float | None, option("The file has grades, and an answer is right from this one up.")] = None,
    model: Annotated[str | None, option("The helper model of bertscore or nli.")] = None,
    encoding: Encoding = "utf-8-sig",
    device: LabelDevice = None,
    **flags: Any,
) -> None:
    """Store other labels in a run. `report --label NAME` then uses them."""
    from mechuq.runs.joining import read_table

    judging = among(_JUDGING, flags)
    if judge is None and (judging or replies):
        raise MechuqError(
            f"--{next(iter(judging), 'replies').replace('_', '-')} is for a judge: name one with --judge."
        )
    if replies and replies.exists():
        raise MechuqError(f"{replies} exists, and would be replaced: choose another file.")
    run, table = mechuq.open_run(folder, device=device), read_table(file, column or name, encoding) if file else None
    if judge is None:
        run = mechuq.add_label(run, name, table, model, column=column, threshold=threshold)
    else:
        with resumable():
            run = mechuq.add_label(run, name, table, model, threshold=threshold, judge=mechuq.Judge(judge, **judging))
    print(f"Stored the label {run.label}. {run.summary()}")
    if replies:
        shown = run.answers.reindex(columns=["id", "question", "references", "answer", "correct", "judge_reply"])
        shown["references"] = shown["references"].str.join("; ")
        _write_for_spreadsheets(shown.rename(columns={"answer": "response"}), replies)


def _write_for_spreadsheets(table: "pd.DataFrame", path: Path) -> None:
    from mechuq.storing import to_csv

    path.write_text(to_csv(table), encoding="utf-8-sig", newline="")
