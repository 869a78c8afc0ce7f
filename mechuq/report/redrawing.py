"""Drawing a published folder from its numbers: the figures, the tables and the README."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import pandas as pd
import plotly.graph_objects as go

from mechuq.drawing.look import Look, Style, given
from mechuq.errors import MechuqError
from mechuq.report import export, files, stored
from mechuq.report.contents import FIGURES, Item, overall_items, run_slugs
from mechuq.report.gallery import gallery
from mechuq.report.numbers import Numbers
from mechuq.report.story import story_figures, story_tables
from mechuq.report.views import run_items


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
    look, target = Look.of(**style), folder if out is None else Path(out).expanduser()
    if target.resolve() != folder.resolve() and stored.exists(target):
        raise MechuqError(f"{target} has published figures of its own, which would be lost: choose another folder.")
    require_unedited(target)
    if stored.version(folder) == 1:
        sections = stored.sections_of_version_1(folder)
    else:
        numbers, own = stored.read(folder)
        look = Look.of(**own | given(style) | {"names": {**(own.get("names") or {}), **look.names}})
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
    files.replace(target, "README.md", written)


def require_unedited(folder: Path) -> None:
    """An older folder has no digests of its files, so its README must be one that its numbers give."""
    files.require_replaceable(folder, "README.md")
    if files.has_digests(folder) or not (folder / "README.md").exists() or not stored.exists(folder):
        return
    look, about = Look(), None
    if stored.version(folder) == 1:
        sections = stored.sections_of_version_1(folder)
    else:
        numbers, own = stored.read(folder)
        look, about = Look.of(**own), numbers.table("runs")
        sections = _sections(numbers, look, everything=True)
    ours = {line for kind in ("svg", "png") for line in gallery(sections, [kind], about, look).splitlines()}
    if not ours.issuperset((folder / "README.md").read_text(encoding="utf-8").splitlines()):
        raise files.edited(folder / "README.md")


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
