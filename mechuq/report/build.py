"""Writing a report: analyse the runs, then write the page, the tables and the figures."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Unpack

import pandas as pd
from plotly.graph_objects import Figure

from mechuq.drawing.look import Look, Style
from mechuq.errors import MechuqError
from mechuq.evaluation import evaluate, example_table
from mechuq.evaluation.comparison import as_runs, run_names
from mechuq.evaluation.heldout import labels
from mechuq.plots import cases
from mechuq.report import export, files, page
from mechuq.report.carrying import measure_together
from mechuq.report.contents import FIGURES, Item, claim_items, overall_items, run_slugs
from mechuq.report.findings import cautions, findings
from mechuq.report.numbers import Numbers
from mechuq.report.page import Section
from mechuq.report.story import story_figures
from mechuq.report.views import run_items, title_of
from mechuq.runs import Run


def write_report(
    runs: Run | Iterable[Run],
    out: str | Path,
    formats: Sequence[str] = export.FORMATS,
    progress: bool = True,
    transfer: Iterable[Run] | None = None,
    **style: Unpack[Style],
) -> Path:
    """Write `index.html`, `metrics.csv`, `tables/` and `figures/` in `out`, and return the page's path.

    Args:
        runs: Any number of runs.
        out: A folder. An earlier report in it is replaced, unless one of its files has been edited.
        formats: Those in which to export the figures. That needs Chrome or Chromium, which the page does not.
        progress: Show progress bars.
        transfer: The runs between which probes are carried. The default is all of one model.
        style: The `width`, `font` and `names` of the plots.
    """
    found, folder, look = as_runs(runs), Path(out).expanduser(), Look.of(**style)
    export.require_formats(formats)
    for run in found:
        if not len(run):
            raise MechuqError(f"{run.path} holds no answers yet.")
    files.require_replaceable(folder, "index.html")
    metrics = evaluate(found, progress=progress)
    named = dict(zip(run_names(found), found, strict=True))
    numbers, missing = measure_together(named, transfer, progress)

    overall = _filled(Section("", "Methods compared"), _compared(numbers, look), look)
    claims = _filled(Section("", "The papers' claims"), claim_items(numbers), look)
    sections = []
    for (name, run), slug in zip(named.items(), run_slugs(list(named)), strict=True):
        section = _describe(run, name, slug, metrics[metrics["run"] == name], look)
        for lack in (lack for lack in missing if lack.run == name):
            section.missing.setdefault(lack.reason, []).append(title_of(lack.kind))
        sections.append(_filled(section, [*run_items(numbers, name, look.name), *_cases(run, look)], look))

    texts = {"index.html": page.render(overall, sections, claims, look), "metrics.csv": export.to_csv(metrics)}
    figures: dict[str, Figure] = {}
    for run, section in zip(found, sections, strict=True):
        texts[f"tables/{section.slug}-examples.csv"] = export.to_csv(_examples(run))
        if section.metrics is not None:
            texts[f"tables/{section.slug}-metrics.tex"] = export.to_latex(export.displayed(section.metrics, look))
    for section in (overall, *sections, claims):
        prefix = f"{section.slug}-" if section.slug else ""
        for item, table in section.tables:
            texts[f"tables/{prefix}{item.name}.csv"] = export.to_csv(table)
            texts[f"tables/{prefix}{item.name}.tex"] = export.to_latex(export.displayed(table, look))
        figures |= {
            f"figures/{prefix}{item.name}.{kind}": figure for item, figure in section.figures for kind in formats
        }
    written = {name: text.encode() for name, text in texts.items()}
    try:
        written |= export.images(figures)
    except export.BrowserError as error:
        warnings.warn(f"The page is written without files of its figures. {error}", stacklevel=2)
    files.replace(folder, "index.html", written)
    (folder / "figures").mkdir(exist_ok=True)
    return folder / "index.html"


def _compared(numbers: Numbers, look: Look) -> list[Item]:
    """With several runs, also the figures that have a panel for each."""
    items = list(overall_items(numbers))
    if items and len(numbers.runs) > 1:
        shown = ("ranking", "transfer", "claims")
        items += [item for item in story_figures(numbers, look) if item.figure not in shown]
    return items


def _cases(run: Run, look: Look) -> Iterator[Item]:
    """The one figure with a dataset's text in it, which is therefore not among the numbers."""
    for method in run.of_kind("dud", "dud_answer", "flue", "token_entropy")[:1] if labels(run).labelled.any() else ():
        caption = (
            f"The value that {look.name(method)} gives each token of the most confident errors and hesitant truths."
        )
        yield Item("cases", "Token by token", caption, partial(cases.numbers, run, method), "cases")


def _examples(run: Run) -> pd.DataFrame:
    table = example_table(run)
    questions = zip(table["question"], page.lettered_options(run), strict=True)
    return table.assign(
        question=[f"{question}\n{options}" if options else question for question, options in questions],
        references=table["references"].str.join("; "),
    )


def _describe(run: Run, name: str, slug: str, metrics: pd.DataFrame, look: Look) -> Section:
    return Section(
        slug,
        f"{look.name(name)}: {run.model}",
        findings=findings(run, metrics, look),
        cautions=cautions(run, metrics, look),
        metrics=page.readable_metrics(metrics) if labels(run).labelled.any() else None,
        examples=page.examples_data(run, metrics),
    )


def _filled(section: Section, items: Iterable[Item], look: Look) -> Section:
    for item in items:
        try:
            table = item.make()
            made = FIGURES[item.figure](table, look=look) if item.figure else table
        except MechuqError as error:  # such as too few wrong answers: the rest of the report still stands
            section.missing.setdefault(str(error), []).append(item.title)
        else:
            (section.tables if made is table else section.figures).append((item, made))
    return section
