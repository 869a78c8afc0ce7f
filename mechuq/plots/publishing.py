"""A folder that can be published: the main figures, and the numbers from which they and all the others are drawn.

It holds no text of a dataset. Runs can be added to it one at a time, from different machines.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Unpack

import pandas as pd
import plotly.graph_objects as go

from mechuq.drawing.look import Look, ReportStyle, given
from mechuq.errors import MechuqError, require_choice
from mechuq.evaluation.comparison import as_runs, run_names
from mechuq.model.fingerprint import same_weights
from mechuq.plots import export, stored
from mechuq.plots.contents import Item, readme
from mechuq.plots.measuring import SHARED_KINDS, measure, measure_together, with_transfer
from mechuq.plots.numbers import Numbers
from mechuq.runs import Run, open_run

_SAME_CONFIDENCE = 0.02


def publish(
    runs: Run | Iterable[Run],
    out: str | Path,
    formats: Sequence[str] = ("svg",),
    transfer: Iterable[Run] | None = None,
    replace: Collection[str] = (),
    **style: Unpack[ReportStyle],
) -> None:
    """Store the numbers behind every figure and table of the runs' report in `out`, and draw the main ones there.

    Questions, answers and tokens are left out, so the folder can be shared whatever a dataset's licence. The runs
    that it already holds must be among these, or be named in `replace`. The `style` is that of a report, and is kept
    for `redraw`.
    """
    found, folder = as_runs(runs), _checked(out, formats, style)
    earlier = _published(folder)
    carried, measured = [] if transfer is None else list(transfer), set(earlier.table("metrics")["run"])
    _require_kept(folder, earlier, measured, found, replace)
    _require_kept(folder, earlier, set(earlier.runs) - measured, [*found, *carried], replace)  # only in transfer
    numbers, _ = measure_together(
        dict(zip(run_names(found), found, strict=True)), None if transfer is None else carried
    )
    stored.write(folder, numbers, given(style))
    redraw(folder, formats)


def publish_some(
    runs: Mapping[str, Run],
    folders: Mapping[str, Path],
    among: Collection[str],
    out: str | Path,
    formats: Sequence[str] = ("svg",),
    replace: Collection[str] = (),
    **style: Unpack[ReportStyle],
) -> None:
    """Add runs to those that are published, or replace them there.

    Args:
        runs: Those to measure, by name.
        folders: Where each run that may be published would lie, in order.
        among: The names of the runs between which probes are carried.
        out: The published folder.
        formats: Those in which to draw.
        replace: Published runs that may be lost.
        style: It replaces the folder's.
    """
    folder = _checked(out, formats, style)
    earlier = _published(folder)
    kept = [name for name in earlier.runs if name in folders and name not in runs]
    _require_kept(folder, earlier, set(earlier.runs) - set(kept), runs.values(), replace)
    parts = [(kind, earlier.table(kind, kept)) for kind in earlier.tables if kind not in SHARED_KINDS]
    parts += _transfer_without(earlier, [name for name in replace if name in runs]).items()
    numbers = Numbers.of([*parts, *measure(runs)[0].tables.items()])
    present = {**dict(_as_published(earlier, {name: folders[name] for name in kept if name in among})), **runs}
    numbers = with_transfer(numbers, present, runs, among).ordered(list(folders))
    stored.write(folder, numbers, given(style))
    redraw(folder, formats)


def redraw(
    folder: str | Path,
    formats: Sequence[str] = ("svg",),
    everything: bool = False,
    out: str | Path | None = None,
    **style: Unpack[ReportStyle],
) -> None:
    """Draw a published folder's figures and tables again from its numbers. It needs no model and no run.

    Args:
        folder: One that `publish` wrote.
        formats: Those in which to draw.
        everything: Also draw each run's own figures and tables. A folder of format version 1 always has them.
        out: Where to draw. The default is the folder itself.
        style: A `width`, `font`, `font_size` or `names`, in place of those with which it was published.
    """
    folder, target = Path(folder).expanduser(), Path(folder if out is None else out).expanduser()
    if target.resolve() != folder.resolve() and stored.exists(target):
        raise MechuqError(f"{target} has published figures of its own, which would be lost: choose another folder.")
    _checked(target, formats, style)
    sections, about, look = stored.read_items(folder, style, everything)
    written: dict[str, bytes] = {}
    figures: dict[str, go.Figure] = {}
    shown: dict[str, list[Item]] = {heading: [] for heading in sections}
    for heading, item in ((heading, item) for heading, items in sections.items() for item in items):
        name = stored.require_inside(folder, item.name)
        with suppress(MechuqError):  # such as a ranking of runs with no wrong answer
            table = item.make()
            if not item.draw:
                written |= export.table_files(name, table, look)
            elif formats:
                figures |= dict.fromkeys([f"{name}.{kind}" for kind in formats], item.draw(table, look))
            shown[heading].append(item)
    written[stored.README] = readme(shown, formats, about, look).encode()
    export.write_folder(target, stored.README, written | export.images(figures), stored.exists(target))


def _checked(out: str | Path, formats: Sequence[str], style: ReportStyle) -> Path:
    """So that a fault shows before the minutes of measuring."""
    export.require_formats(formats)
    Look.of_report(**style)
    stored.require_unedited(folder := Path(out).expanduser())
    return folder


def _published(folder: Path) -> Numbers:
    return stored.read(folder)[0] if stored.exists(folder) else Numbers()


def _require_kept(
    folder: Path, earlier: Numbers, leaving: Collection[str], runs: Collection[Run], replace: Collection[str]
) -> None:
    """The folder may hold the only copy of a run's numbers, so they give way only to more of the same run."""
    for name in replace:
        require_choice("published run", name, earlier.runs)
    for about in earlier.table("runs", set(leaving) - set(replace)).itertuples():
        methods = set(earlier.table("metrics", [about.run]).get("method", []))
        same = [run for run in runs if _is_same_run(earlier, about, run)]
        if not any(len(run) >= about.answers and methods <= run.methods.keys() for run in same):
            fate = "be replaced by fewer answers or methods" if same else "be lost"
            raise MechuqError(
                f"{folder} holds the run {about.run} ({about.answers} answers), which would {fate}: "
                "publish in another folder, or name that run in the option replace."
            )


def _transfer_without(numbers: Numbers, replaced: Collection[str]) -> dict[str, pd.DataFrame]:
    """The numbers of transfer, less those that rest on runs whose names now stand for others."""
    cells, claims = (numbers.table(kind) for kind in SHARED_KINDS)
    is_stale = cells.filter(["train", "run"]).isin(replaced).any(axis=1)
    kept = cells[~is_stale], claims[~claims["run"].isin(cells["run"][is_stale])]
    return dict(zip(SHARED_KINDS, kept, strict=True))


def _is_same_run(numbers: Numbers, about: Any, run: Run) -> bool:
    """`about` is a row of the table of runs. Without a `run_id`, it goes by the model, the data and the answers."""
    if about.run_id:
        return about.run_id == run.manifest["run_id"]
    same_data = (run.dataset, run.given_answers) == (about.dataset, about.given_answers)
    if not (same_data and same_weights(json.loads(about.weights), run.manifest["model"])):
        return False
    if (scores := numbers.table("scores", [about.run])).empty:
        return True
    # Another sample, prompt or edit shows in the confidence of the answers, which another device barely changes.
    gaps = (scores["id"].map(run.table.set_index("id")["confidence"]) - scores["confidence"]).abs()
    return gaps.median() <= _SAME_CONFIDENCE and (len(run) < about.answers or scores["id"].isin(run.table["id"]).all())


def _as_published(numbers: Numbers, folders: Mapping[str, Path]) -> Iterator[tuple[str, Run]]:
    """The runs that are on this machine too, unless they have since changed."""
    for about in numbers.table("runs", folders).itertuples():
        with suppress(MechuqError):
            run = open_run(folders[about.run])
            methods = numbers.table("metrics", [about.run]).get("method", [])
            if _is_same_run(numbers, about, run) and len(run) == about.answers and set(run.methods) == set(methods):
                yield about.run, run
