"""`mechuq fit` and `mechuq score`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import mechuq
from mechuq.cli.options import (
    Label,
    LabelDevice,
    RunFolder,
    TrustRemoteCode,
    option,
    parsed,
    read_data,
    resumable,
    with_flags,
)
from mechuq.errors import MechuqError
from mechuq.options import ALL, DECODING, LOADING, READING, among

_OPTIONAL = ("keep", "quadrant")
_ADJUSTABLE = ("max_prompt_tokens", *DECODING)


def fit(
    folder: RunFolder,
    out: Annotated[Path, option("The detector's folder.")],
    method: Annotated[str, option("One that the run holds, best, or fused.")] = "dud",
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
    out: Annotated[Path, option("A CSV file. Until it is written, the work so far lies beside it.")],
    model: Annotated[str | None, option("Where the detector's model is now. [default: where it was]")] = None,
    trust_remote_code: TrustRemoteCode = False,
    **flags: Any,
) -> None:
    """Give each answer its risk of being wrong. If it is stopped, the same command goes on.

    The model's and the decoding's options are as in training, unless they are given.
    """
    from mechuq.report.export import to_csv
    from mechuq.runs.folder import Folder
    from mechuq.storing import write_whole

    detector, work = mechuq.Detector.load(folder), out.with_name(f"{out.name}.unfinished")
    _require_ours(out)
    if Path(data).resolve() == out.resolve():
        raise MechuqError(f"{out} is the data, and would be replaced: choose another file.")
    values = parsed(flags)
    examples = read_data(data, out, values)
    if isinstance(examples, mechuq.Run):
        table = detector.score_run(examples)
    else:
        recipe, fitted = detector.recipe, detector.recipe.model
        loading = among(LOADING, fitted) | among(LOADING, values)
        load = partial(mechuq.load, model or fitted["name"], trust_remote_code=trust_remote_code, **loading)
        stored = Folder(work).manifest()["settings"] if Folder(work).exists else {}
        changed = among(_ADJUSTABLE, stored) | among(_ADJUSTABLE, values)
        detector = replace(detector, recipe=replace(recipe, settings=recipe.settings | changed))
        with resumable():
            table = detector.score_file(load, examples, work, batch_size=values.get("batch_size"))
    out.parent.mkdir(parents=True, exist_ok=True)
    write_whole(out, to_csv(table).encode())
    failures = table["error"].dropna()
    print(f"Scored {table['risk'].notna().sum()} of {len(table)} answers, in {out}.")
    if len(failures):
        print(f"{len(failures)} failed, the first with: {failures.iloc[0]}")
    if isinstance(examples, mechuq.Run):
        if unfinished := examples.unfinished():
            print(unfinished)
        return
    if len(failures):
        print(f"The same command tries them again. Otherwise, delete {work}.")
    else:
        Folder(work).remove()


def _require_ours(out: Path) -> None:
    """Earlier scores are replaced, but not once a column has been added to them."""
    from mechuq.detector.tables import SCORE_COLUMNS

    if out.exists():
        with out.open("rb") as file:
            header = file.readline(200).decode(errors="replace").strip().split(",")
        found, ours = ([name for name in names if name not in _OPTIONAL] for names in (header, SCORE_COLUMNS))
        if found != ours:
            raise MechuqError(f"{out} was not written by `mechuq score`, and would be replaced: choose another file.")
