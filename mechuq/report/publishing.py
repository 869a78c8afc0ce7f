"""A folder that can be published: a dozen figures, and the numbers from which they and all the others are drawn.

It holds no text of a dataset. Runs can be added to it one at a time, from different machines.
"""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Unpack

from mechuq.drawing.look import Look, Style, given
from mechuq.errors import MechuqError
from mechuq.evaluation.comparison import as_runs, run_names
from mechuq.report import export, files, stored
from mechuq.report.carrying import SHARED_KINDS, measure_together, with_transfer
from mechuq.report.measuring import measure
from mechuq.report.numbers import Numbers
from mechuq.report.redrawing import redraw
from mechuq.runs import Run, open_run


def publish(
    runs: Run | Iterable[Run],
    out: str | Path,
    formats: Sequence[str] = ("svg",),
    transfer: Iterable[Run] | None = None,
    **style: Unpack[Style],
) -> None:
    """Store the numbers behind every figure and table of the runs' report in `out`, and draw the main ones there.

    Questions, answers and tokens are left out, so the folder can be shared whatever a dataset's licence. What it held
    before is replaced. `width`, `font` and `names` are those of the plots, and are kept for `redraw`.
    """
    found, folder = as_runs(runs), _checked(out, formats, style)
    numbers, _ = measure_together(dict(zip(run_names(found), found, strict=True)), transfer)
    stored.write(folder, numbers, given(style))
    redraw(folder, formats)


def _checked(out: str | Path, formats: Sequence[str], style: Style) -> Path:
    """So that a fault shows before the minutes of measuring."""
    export.require_formats(formats)
    Look.of(**style)
    files.require_free(folder := Path(out).expanduser(), ["README.md"])
    return folder


def publish_some(
    runs: Mapping[str, Run],
    folders: Mapping[str, Path],
    among: Collection[str],
    out: str | Path,
    formats: Sequence[str] = ("svg",),
    **style: Unpack[Style],
) -> None:
    """Add runs to those that are published, or replace them there.

    Args:
        runs: Those to measure, by name.
        folders: Where each run that may be published would lie, in order. Published runs that it lacks are dropped.
        among: The names of the runs between which probes are carried.
        out: The published folder.
        formats: Those in which to draw.
        style: It replaces the folder's.
    """
    folder = _checked(out, formats, style)
    earlier = Numbers() if set(runs) == set(folders) else _published(folder)
    if gone := [name for name in earlier.runs if name not in folders]:
        warnings.warn(f"{', '.join(gone)} is no longer in the study, and is dropped from {folder}.", stacklevel=2)
    kept = [name for name in earlier.runs if name in folders and name not in runs]
    parts = [(kind, earlier.table(kind, None if kind in SHARED_KINDS else kept)) for kind in earlier.tables]
    numbers = Numbers.of([*parts, *measure(runs)[0].tables.items()])
    present = {**dict(_as_published(earlier, {name: folders[name] for name in kept if name in among})), **runs}
    numbers = with_transfer(numbers, present, runs, among).ordered(list(folders))
    stored.write(folder, numbers, given(style))
    redraw(folder, formats)


def _published(folder: Path) -> Numbers:
    if not stored.exists(folder):
        return Numbers()
    if stored.version(folder) == 1:
        raise MechuqError(
            f"{folder} has format version 1, to which no run can be added: publish the whole study, or elsewhere."
        )
    return stored.read(folder)[0]


def _as_published(numbers: Numbers, folders: Mapping[str, Path]) -> Iterator[tuple[str, Run]]:
    """The runs that are on this machine too, unless they have since changed."""
    for about in numbers.table("runs", folders).itertuples():
        with suppress(MechuqError):
            run = open_run(folders[about.run])
            methods = numbers.table("metrics", [about.run]).get("method", [])
            same = (len(run), run.manifest["model"]["fingerprint"]) == (about.answers, about.fingerprint)
            if same and set(run.methods) == set(methods):
                yield about.run, run
