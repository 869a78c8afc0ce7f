"""`mechuq check`, `mechuq fit` and `mechuq score`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import mechuq
from mechuq.cli.flags import (
    Label,
    LabelDevice,
    RunFolder,
    TrustRemoteCode,
    is_run_folder,
    option,
    parsed,
    read_data,
    resumable,
    with_flags,
)
from mechuq.errors import MechuqError, require_choice
from mechuq.options import ALL, DECODING, LOADING, READING, among

if TYPE_CHECKING:
    from mechuq.detector.score_files import ScoreFile

_ADJUSTABLE = ("max_prompt_tokens", *DECODING)


@with_flags({name: ALL[name] for name in (*READING, *LOADING)})
def check(
    data: Annotated[str, option("A file or log with responses and their passages or tool results, or a run folder.")],
    out: Annotated[Path, option("The JSONL or CSV file for the scores.")],
    page: Annotated[str | None, option("Where to write the page, or none. [default: beside --out]")] = None,
    model: Annotated[str | None, option("A language model as reader. Without --detector it is uncalibrated.")] = None,
    detector: Annotated[Path | None, option("Your own detector, from `mechuq fit --method token_probe`.")] = None,
    trust_remote_code: TrustRemoteCode = False,
    **flags: Any,
) -> None:
    """Mark the words of answers that their sources do not support.

    It takes any system's answers, and needs no labels. If it is stopped, the same command resumes.
    """
    from mechuq.detector.score_files import CHECK_COLUMNS, ScoreFile, write_checked_page
    from mechuq.drawing.pages import require_replaceable

    shown = None if page == "none" else Path(page or out.with_suffix(".html")).expanduser()
    if len({path.expanduser().resolve() for path in (Path(data), out, shown) if path}) < 2 + bool(shown):
        raise MechuqError("--data, --out and --page must be three different files.")
    require_choice("type of file for the scores", out.suffix.lower(), (".jsonl", ".csv"))
    scores = ScoreFile(out, CHECK_COLUMNS)
    if shown:
        require_replaceable(shown)
    values = parsed(flags)
    examples = _with_responses(data, values)
    checker = mechuq.Checker(model, detector, trust_remote_code=trust_remote_code, **among(LOADING, values))
    with resumable():
        records = checker.check_file(examples, scores.journal)
    scores.write(records)
    if shown:
        write_checked_page(shown, records, examples, checker.summary())

    checked = [record for record in records if record["risk"] is not None]
    marked = sum(bool(record["spans"]) for record in checked)
    print(f"Checked {len(checked)} of {len(records)} answers, and marked words in {marked}: see {shown or out}.")
    for warning in dict.fromkeys(warning for record in checked for warning in record["warnings"]):
        print(f"For {sum(warning in record['warnings'] for record in checked)} of them: {warning}")
    _print_failures(records, scores)


def _with_responses(data: str, values: dict[str, Any]) -> list["mechuq.Example"]:
    from mechuq.data import read_responses

    if is_run_folder(data):
        return mechuq.open_run(data).examples()
    examples = read_responses(data, **among(READING, values))
    used = examples.columns_used
    if "response" in used and "context" in used:
        print(f"Checking the column {used['response']!r} against {used['context']!r}.")
    return examples


def fit(
    folder: RunFolder,
    out: Annotated[Path, option("The detector's folder.")],
    method: Annotated[str, option("best, one that the run holds, or fused.")] = "best",
    label: Label = None,
    max_error: Annotated[float | None, option("The share of wrong answers to tolerate among those kept.")] = None,
    confidence: Annotated[float, option("The chance that this promise holds.")] = 0.9,
    hold_out: Annotated[float, option("The share of the labels that choose the threshold.")] = 0.5,
    device: LabelDevice = None,
) -> None:
    """Fit a detector on the labelled answers of a run."""
    from mechuq.detector.storage import require_free

    require_free(out)
    run = mechuq.open_run(folder, label, device)
    detector = mechuq.Detector.fit(run, method, max_error=max_error, confidence=confidence, hold_out=hold_out)
    detector.save(out)
    print(detector.summary())


@with_flags({name: ALL[name] for name in (*READING, *_ADJUSTABLE, *LOADING, "batch_size")})
def score(
    folder: Annotated[Path, typer.Argument(metavar="DETECTOR", help="From `mechuq fit`.")],
    data: Annotated[str, option("A file, a dataset's name, or a run folder that holds the features.")],
    out: Annotated[Path, option("A CSV or JSONL file. Until it is written, the work so far lies beside it.")],
    model: Annotated[str | None, option("Where the detector's model is now. [default: where it was]")] = None,
    trust_remote_code: TrustRemoteCode = False,
    **flags: Any,
) -> None:
    """Give each answer its risk of being wrong. If it is stopped, the same command goes on.

    The model's and the decoding's options are as in training, unless they are given.
    """
    from mechuq.detector.score_files import SCORE_COLUMNS, ScoreFile

    detector, scores = mechuq.Detector.load(folder), ScoreFile(out, SCORE_COLUMNS)
    if Path(data).resolve() == out.resolve():
        raise MechuqError(f"{out} is the data, and would be replaced: choose another file.")
    values = parsed(flags)
    examples = read_data(data, out, values)
    if isinstance(examples, mechuq.Run):
        table = detector.score_run(examples)
    else:
        recipe, loading = detector.recipe, detector.recipe.loading | among(LOADING, values)
        load = partial(mechuq.load, model or recipe.model["name"], trust_remote_code=trust_remote_code, **loading)
        detector = replace(detector, recipe=replace(recipe, settings=recipe.settings | among(_ADJUSTABLE, values)))
        with resumable():
            table = detector.score_file(load, examples, scores.journal, batch_size=values.get("batch_size"))
    records = table.astype(object).where(table.notna(), None).to_dict("records")
    scores.write(records)
    print(f"Scored {table['risk'].notna().sum()} of {len(table)} answers, in {out}.")
    _print_failures(records, scores)
    if isinstance(examples, mechuq.Run) and (unfinished := examples.unfinished()):
        print(unfinished)


def _print_failures(records: list[dict[str, Any]], scores: "ScoreFile") -> None:
    if failures := [record["error"] for record in records if record["error"]]:
        print(f"{len(failures)} got no risk, the first with: {failures[0]}")
        if not scores.journal.is_final:
            print(f"The same command tries only those again. Otherwise, delete {scores.journal.path}.")
