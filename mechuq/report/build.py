"""Writing a report: analyse the runs, then write the page, the tables and the figures."""

import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd
from plotly.graph_objects import Figure
from tqdm.auto import tqdm

from mechuq.errors import MechuqError
from mechuq.evaluation import evaluate, example_table
from mechuq.evaluation.comparison import as_runs, run_names
from mechuq.report import export, files, page
from mechuq.report.contents import FIGURES, Item, overall_items, run_items, run_slugs
from mechuq.report.findings import cautions, findings
from mechuq.report.page import Section
from mechuq.store import Run


def write_report(
    runs: Run | Iterable[Run],
    out: str | Path,
    formats: Sequence[str] = export.FORMATS,
    progress: bool = True,
    transfer: Iterable[Run] | None = None,
) -> Path:
    """Write `index.html`, `metrics.csv`, `tables/` and `figures/` in `out`, and return the page's path.

    Args:
        runs: Any number of runs.
        out: A folder. An earlier report in it is replaced.
        formats: Those in which to export the figures. That needs Chrome or Chromium, which the page does not.
        progress: Show progress bars.
        transfer: The runs between which probes are carried. The default is all of one model.
    """
    found, folder = as_runs(runs), Path(out).expanduser()
    export.require_formats(formats)
    for run in found:
        if not len(run):
            raise MechuqError(f"{run.path} holds no answers yet.")
    files.require_free(folder, ["index.html", "metrics.csv"])
    metrics = evaluate(found, progress=progress)

    overall = Section("", "Methods compared")
    sections, work = [], [(overall, item) for item in overall_items(found, transfer)]
    for run, name, slug in zip(found, run_names(found), run_slugs(found), strict=True):
        section = _describe(run, name, slug, metrics[metrics["run"] == name])
        sections.append(section)
        work += [(section, item) for item in run_items(run)]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # `evaluate` has given them once
        for section, item in tqdm(work, "Drawing", unit="item", delay=2, disable=not progress):
            _add(section, item)

    texts = {"index.html": page.render(overall, sections), "metrics.csv": export.to_csv(metrics)}
    figures: dict[str, Figure] = {}
    for run, section in zip(found, sections, strict=True):
        texts[f"tables/{section.slug}-examples.csv"] = export.to_csv(_examples(run))
        texts[f"tables/{section.slug}-metrics.tex"] = export.to_latex(section.metrics)
    for section in (overall, *sections):
        prefix = f"{section.slug}-" * bool(section.slug)
        for item, table in section.tables:
            texts[f"tables/{prefix}{item.name}.csv"] = export.to_csv(table)
            texts[f"tables/{prefix}{item.name}.tex"] = export.to_latex(table)
        figures |= {
            f"figures/{prefix}{item.name}.{kind}": figure for item, figure in section.figures for kind in formats
        }
    with files.claim(folder, [*texts, *figures]):
        (folder / "figures").mkdir(exist_ok=True)
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8")
        if figures:
            export.write_images({folder / name: figure for name, figure in figures.items()})
    return folder / "index.html"


def _examples(run: Run) -> pd.DataFrame:
    table = example_table(run)
    questions = zip(table["question"], page.lettered_options(run), strict=True)
    return table.assign(
        question=[f"{question}\n{options}" if options else question for question, options in questions],
        references=table["references"].str.join("; "),
    )


def _describe(run: Run, name: str, slug: str, metrics: pd.DataFrame) -> Section:
    return Section(
        slug,
        f"{name}: {run.model}",
        findings=findings(run, metrics),
        cautions=cautions(run, metrics),
        metrics=page.readable_metrics(metrics),
        examples=page.examples_data(run, metrics),
    )


def _add(section: Section, item: Item) -> None:
    try:
        table = item.make()
        made = FIGURES[item.figure](table) if item.figure else table
    except MechuqError as error:  # such as too few wrong answers: the rest of the report still stands
        section.missing.setdefault(str(error), []).append(item.title)
    else:
        (section.tables if made is table else section.figures).append((item, made))
