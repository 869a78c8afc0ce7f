"""`mechuq label`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import mechuq
from mechuq.cli.options import Column, Encoding, LabelDevice, RunFolder, option, resumable, with_flags
from mechuq.errors import MechuqError
from mechuq.options import Option, among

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
    from mechuq.runs.matching import read_table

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
        _write_replies(run, replies)


def _write_replies(run: "mechuq.Run", path: Path) -> None:
    from mechuq.report.export import to_csv

    table = run.answers.reindex(columns=["id", "question", "references", "answer", "correct", "judge_reply"])
    table = table.assign(references=table["references"].str.join("; ")).rename(columns={"answer": "response"})
    path.write_text(to_csv(table), encoding="utf-8-sig", newline="")
