"""The figures and tables that `Numbers` give, with their captions, and a README of them. None needs a run."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import pandas as pd

from mechuq.drawing.look import Look
from mechuq.evaluation.comparison import METRICS, by_method
from mechuq.evaluation.dud import GRADIENTS
from mechuq.plots import comparison, gains
from mechuq.plots.analyses import ANALYSES, INTERVALS, MEANINGS, MOST_PANELS, Draw, Summary, View
from mechuq.plots.numbers import Numbers, transfers, with_transfer_claims
from mechuq.plots.style import listed

_ABOUT = "`mechuq redraw` makes this folder from `numbers/`, which has no text of a dataset."
_THE_REST = (
    "With `--all` it also draws each run's own figures and tables, and `--width`, `--font` and `--name` restyle them."
)


@dataclass(frozen=True)
class Item:
    """A table yet to be made, or with `draw` a figure of it. `name` is that of its files."""

    name: str
    title: str
    caption: str
    make: Callable[[], pd.DataFrame]
    draw: Draw | None = None
    heading: str = "Tables"


def run_items(numbers: Numbers, run: str, look: Look) -> Iterator[Item]:
    """One run's own figures and tables."""
    has_labels = numbers.table("runs", [run])["labelled"].item() > 0
    for analysis in (analysis for analysis in ANALYSES if has_labels or not analysis.needs_labels):
        views = [view for view in analysis.shown if isinstance(view, View)]
        for view, (of, table) in product(views, numbers.of_run(analysis.name, run).items()):
            title, caption = view.title.format(of=look.name(of)), view.caption.format(first=table.iloc[0])
            yield Item(view.name.format(of=of), title, caption, partial(view.shape, table), view.draw)


def summary_items(numbers: Numbers, look: Look) -> Iterator[Item]:
    """The figures with a panel for each run, and the tables behind them."""
    for analysis in ANALYSES:
        for summary in (summary for summary in analysis.shown if isinstance(summary, Summary)):
            if (table := summary.rows(numbers, analysis.name)).empty:
                continue
            if summary.draw:
                yield _summary_figure(summary, table, numbers, look)
            else:
                yield Item(summary.name, summary.title, summary.caption, table.copy)


def _summary_figure(summary: Summary, table: pd.DataFrame, numbers: Numbers, look: Look) -> Item:
    """Its caption opens with the finding, and ends with the number of answers and the label rule."""
    sizes = numbers.table("metrics", table["run"]).groupby("run", sort=False).size()
    shown = sizes.nlargest(summary.room).index
    table = table[table["run"].isin(shown) & table.get("train", table["run"]).isin(shown)]
    sentences = [summary.say(table, look)] if summary.say else []
    sentences += [summary.caption, _judged(numbers.table("runs", shown), look)]
    sentences += _of_duds(table, numbers, look) if "of" in table else []
    if len(shown) < len(sizes):
        sentences.append(f"Of {len(sizes)} such runs, these are the {len(shown)} with the most methods.")
    return Item(summary.name, summary.title, " ".join(sentences), table.copy, summary.draw, summary.heading)


def _of_duds(table: pd.DataFrame, numbers: Numbers, look: Look) -> list[str]:
    """What a figure of DUD's features cannot show: that it saw only some answers, or that they are estimates."""
    shown = table[["run", "of"]].drop_duplicates().rename(columns={"of": "method"})
    rows = numbers.table("metrics").merge(shown).merge(numbers.table("runs")[["run", "labelled"]])
    subsets = rows[rows["n"] < rows["labelled"]].groupby(["method", "n"])["run"]
    sentences = [f"On {listed(runs, look)}, {look.name(of)} traced {count:,} of them." for (of, count), runs in subsets]
    if shown["method"].isin(GRADIENTS).any():
        sentences.append("The gradient gives first-order estimates, which are not divided by the total effect.")
        sentences += ["Its first layers may run off the scale."] if "mean" in table else []
    return sentences


def _judged(about: pd.DataFrame, look: Look) -> str:
    rules = " or ".join(f"“{look.name(rule)}”" for rule in about["label"].unique())
    counts = " to ".join(dict.fromkeys(f"{count:,}" for count in (about["answers"].min(), about["answers"].max())))
    return f"{'Each' if len(about) > 1 else 'The'} run has {counts} answers, labelled by the rule {rules}."


def overall_items(numbers: Numbers) -> Iterator[Item]:
    """Each metric, and transfer, for all the runs that have labels, over as many figures as that takes."""
    about = numbers.table("runs")
    names = about["run"][(about["labelled"] > 0) & about["run"].isin(numbers.table("metrics")["run"])].tolist()
    batches = [names[start : start + MOST_PANELS] for start in range(0, len(names), MOST_PANELS)]
    for metric, (number, batch) in product(METRICS, enumerate(batches, 1)):
        name = metric if number == 1 else f"{metric}-{number}"
        make = partial(comparison.ranking_table, numbers.table("metrics", batch), metric)
        yield Item(
            name, f"{metric.upper()} of each method", f"{MEANINGS[metric]} {INTERVALS}", make, comparison.draw_ranking
        )
    for metric in METRICS if len(names) > 1 else ():
        metrics = numbers.table("metrics", names).sort_values(["dataset", "model"], kind="stable")
        make = partial(by_method, metrics, "run", metric)
        yield Item(f"{metric}-by-run", f"{metric.upper()} by dataset and model", MEANINGS[metric], make)
    for number, (model, table) in enumerate(transfers(numbers), 1):
        caption = (
            f"Probes for {model} are trained on one run and tested on another, without any questions that the two "
        )
        caption += "share. The diagonal is cross-validated."
        for draw in (comparison.draw_transfer, None):
            yield Item(f"transfer-{number}", "Transfer between runs", caption, table.copy, draw)


def claim_items(numbers: Numbers) -> Iterator[Item]:
    if len(table := with_transfer_claims(numbers)):
        caption = "A claim holds if the whole 95% interval lies on the side of the bound that it needs"
        yield Item("claims", "The papers' claims", f"{caption}, which is shaded.", table.copy, gains.draw_claims)
        yield Item("claims", "The papers' claims", f"{caption}.", table.copy)


def published_sections(numbers: Numbers, look: Look, everything: bool) -> dict[str, list[Item]]:
    """The items of a published folder, by heading. `everything` adds each run's own."""
    summaries = list(summary_items(numbers, look))
    figures = [item for item in summaries if item.draw]
    sections: dict[str, list[Item]] = {}
    for item in sorted(summaries, key=lambda item: not item.draw):
        sections.setdefault(item.heading, []).append(item)
    if everything:
        taken = {item.name for item in figures}
        # A summary is of the runs with the most methods, and so need not be the first of these.
        sections["All runs"] = [
            replace(item, name=f"{item.name}-all") if item.draw and item.name in taken else item
            for item in overall_items(numbers)
        ]
        for run, slug in zip(numbers.runs, run_slugs(numbers.runs), strict=True):
            own = run_items(numbers, run, look)
            sections[f"Run {run}"] = [replace(item, name=f"{slug}-{item.name}") for item in own]
    return sections


def run_slugs(names: Sequence[str]) -> list[str]:
    """What the names of each run's files begin with."""
    slugs = [re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-").lower()[:60] for name in names]
    distinct = all(slugs) and len(set(slugs)) == len(slugs)
    return slugs if distinct else [f"{number}-{name}" for number, name in enumerate(slugs, 1)]


def readme(
    sections: Mapping[str, Sequence[Item]], formats: Sequence[str], runs: pd.DataFrame | None, look: Look
) -> str:
    """A published folder's runs, and its figures with their captions, in Markdown."""
    shown = next((kind for kind in ("svg", "png") if kind in formats), None)
    lines = ["# Figures and tables"]
    lines += [_ABOUT] if runs is None else [f"{_ABOUT} {_THE_REST}", "## Runs", _runs(runs, look)]
    for section, items in sections.items():
        lines += [f"## {_text(section)}"] if items else []
        for item in items:
            about = f"**{_text(item.title)}{'' if item.title.endswith('?') else '.'}** {_text(item.caption)}"
            if not item.draw:
                lines.append(f"{about} [CSV](tables/{item.name}.csv), [LaTeX](tables/{item.name}.tex)")
            else:
                lines += [about, f"![{_text(item.title)}]({item.name}.{shown})"] if shown else [about]
    return "\n\n".join(lines) + "\n"


def _runs(runs: pd.DataFrame, look: Look) -> str:
    rows = [["Run", "Model", "Label rule", "Answers", "Wrong", "Note"], ["---"] * 6]
    for run in runs.itertuples():
        notes = ["It scores another model's answers." if run.given_answers else "", run.note]
        notes.append(f"{run.labelled} have a label." if run.labelled < run.answers else "")
        cells = [look.name(run.run), run.model, look.name(run.label), run.answers, run.wrong, " ".join(notes)]
        rows.append([_text(str(cell)) for cell in cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _text(words: str) -> str:
    return re.sub(r"[\\`*_<>\[\]|$&~]", lambda found: f"&#{ord(found[0])};", " ".join(words.split()))
