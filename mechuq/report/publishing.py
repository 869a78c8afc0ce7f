"""A folder that can be published: a dozen figures, and the numbers from which they and all the others are drawn.

It holds no text of a dataset. Runs can be added to it one at a time, from different machines.
"""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import pandas as pd
import plotly.graph_objects as go

from mechuq.errors import MechuqError
from mechuq.evaluation.comparison import as_runs, run_names
from mechuq.plots.look import Look, Style
from mechuq.report import export, files, stored
from mechuq.report.carrying import SHARED_KINDS, with_transfer
from mechuq.report.contents import FIGURES, Item, overall_items, run_slugs
from mechuq.report.gallery import gallery
from mechuq.report.measuring import measure
from mechuq.report.numbers import Numbers
from mechuq.report.story import story_figures, story_tables
from mechuq.report.views import run_items
from mechuq.store import Run, open_run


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
    found = as_runs(runs)
    named, carried = dict(zip(run_names(found), found, strict=True)), found if transfer is None else list(transfer)
    among = [name for name, run in named.items() if run in carried]
    publish_some(named, {name: run.path for name, run in named.items()}, among, out, formats, **style)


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
    folder = Path(out).expanduser()
    export.require_formats(formats)
    Look.of(**style)
    files.require_free(folder, ["README.md"])
    earlier = Numbers() if set(runs) == set(folders) else _published(folder)
    if gone := [name for name in earlier.runs if name not in folders]:
        warnings.warn(f"{', '.join(gone)} is no longer in the study, and is dropped from {folder}.", stacklevel=2)
    kept = [name for name in earlier.runs if name in folders and name not in runs]
    parts = [(kind, earlier.table(kind, None if kind in SHARED_KINDS else kept)) for kind in earlier.tables]
    numbers = Numbers.of([*parts, *measure(runs)[0].tables.items()])
    present = {**dict(_as_published(earlier, {name: folders[name] for name in kept if name in among})), **runs}
    numbers = with_transfer(numbers, present, runs, among).ordered(list(folders))
    stored.write(folder, numbers, _given(style))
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


def _given(style: Style) -> Style:
    return {key: dict(value) if isinstance(value, Mapping) else value for key, value in style.items() if value}  # type: ignore[return-value]


def redraw(
    folder: str | Path,
    formats: Sequence[str] = ("svg",),
    everything: bool = False,
    out: str | Path | None = None,
    **style: Unpack[Style],
) -> None:
    """Draw a published folder's figures and tables again from its numbers. It needs no model and no run.

    Args:
        folder: One that `publish` wrote.
        formats: Those in which to draw.
        everything: Also draw each run's own figures and tables. A folder of format version 1 always has them.
        out: Where to draw. The default is the folder itself.
        style: A `width`, a `font` or `names`, in place of those with which it was published.
    """
    folder, about = Path(folder).expanduser(), None
    export.require_formats(formats)
    look = Look.of(**style)
    if stored.version(folder) == 1:
        sections = stored.sections_of_version_1(folder)
    else:
        numbers, own = stored.read(folder)
        look = Look.of(**own | _given(style) | {"names": {**(own.get("names") or {}), **look.names}})
        sections, about = _sections(numbers, look, everything), numbers.table("runs")
    written: dict[str, bytes] = {}
    figures: dict[str, go.Figure] = {}
    for section, items in sections.items():
        sections[section] = []
        for item, made in _made(items, look, bool(formats)):
            name = stored.require_inside(folder, item.name)
            sections[section].append(item)
            if item.figure:
                figures |= {f"{name}.{kind}": made for kind in formats}
            else:
                written[f"tables/{name}.csv"] = export.to_csv(made).encode()
                written[f"tables/{name}.tex"] = export.to_latex(export.displayed(made, look)).encode()
    written["README.md"] = gallery(sections, formats, about, look).encode()
    written |= export.images(figures)  # first, so that a failure leaves the old figures in place
    files.replace(folder if out is None else Path(out).expanduser(), written)


def _made(items: Iterable[Item], look: Look, draws: bool) -> Iterator[tuple[Item, pd.DataFrame | go.Figure]]:
    for item in items:
        with suppress(MechuqError):  # such as a ranking of runs with no wrong answer
            table = item.make()
            yield item, FIGURES[item.figure](table, look=look) if item.figure and draws else table


def _sections(numbers: Numbers, look: Look, everything: bool) -> dict[str, list[Item]]:
    sections = {"Figures": list(story_figures(numbers, look)), "Tables": list(story_tables(numbers))}
    if everything:
        told = {(item.name, item.figure) for item in sections["Figures"]}
        # The story's ranking is of the runs with the most methods, and so need not be the first of these.
        sections["All runs"] = [
            replace(item, name=f"{item.name}-all") if (item.name, item.figure) in told else item
            for item in overall_items(numbers)
        ]
        for run, slug in zip(numbers.runs, run_slugs(numbers.runs), strict=True):
            own = run_items(numbers, run, look.name)
            sections[f"Run {run}"] = [replace(item, name=f"{slug}-{item.name}") for item in own]
    return sections
