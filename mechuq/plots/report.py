"""Writing a report: analyse the runs, say what they show and why that might mislead, and write the page and files."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.data.example import option_lines
from mechuq.drawing.look import DEFAULT, Look, ReportStyle
from mechuq.drawing.pages import render
from mechuq.errors import MechuqError
from mechuq.evaluation import compare, evaluate, example_table
from mechuq.evaluation.comparison import CONTROLS, METRICS, as_runs, label_name, on_the_same_examples, run_names
from mechuq.evaluation.dud import DUD_KINDS, GRADIENTS
from mechuq.evaluation.examples import CONFIDENT_ERROR, HESITANT_TRUTH, score_column
from mechuq.evaluation.flue import FLUE_KINDS
from mechuq.evaluation.heldout import labels
from mechuq.methods.fused import describe_parts
from mechuq.plots import export
from mechuq.plots.analyses import Analysis, View
from mechuq.plots.contents import Item, claim_items, overall_items, run_items, run_slugs, summary_items
from mechuq.plots.dud import cases_table, draw_cases
from mechuq.plots.measuring import measure_together
from mechuq.plots.numbers import Numbers
from mechuq.runs import Run
from mechuq.storing import to_csv

_PAGE = "index.html"
_COLOURED_BY = ("token_probe", *(kind for kind in DUD_KINDS if kind not in GRADIENTS), *FLUE_KINDS)
_TRUSTED = ("sequence_probability", "perplexity")
_REFERENCES_SHOWN = 4
FEW_EXAMPLES = 200
FEW_OF_A_CLASS = 30
MANY_WEAK_EFFECTS = 0.1
MANY_CUT_OFF = 0.05


@dataclass
class Section:
    """One run's part of the page, or the comparison of all. `missing` has what could not be made, by reason."""

    slug: str
    anchor: str
    title: str
    figures: list[tuple[Item, go.Figure]] = field(default_factory=list)
    tables: list[tuple[Item, pd.DataFrame]] = field(default_factory=list)
    drawn_from: dict[str, pd.DataFrame] = field(default_factory=dict)
    missing: dict[str, list[str]] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    metrics: pd.DataFrame | None = None
    examples: dict[str, Any] | None = None

    def stem(self, item: Item) -> str:
        """What its files are called."""
        return f"{self.slug}-{item.name}" if self.slug else item.name


def write_report(
    runs: Run | Iterable[Run],
    out: str | Path,
    formats: Sequence[str] = export.FORMATS,
    progress: bool = True,
    transfer: Iterable[Run] | None = None,
    **style: Unpack[ReportStyle],
) -> Path:
    """Write `index.html`, `metrics.csv`, `tables/` and `figures/` in `out`, and return the page's path.

    Args:
        runs: Any number of runs.
        out: A folder. An earlier report in it is replaced, unless one of its files has been edited.
        formats: Those in which to export the figures. That needs Chrome or Chromium, which the page does not.
        progress: Show progress bars.
        transfer: The runs between which probes are carried. The default is all of one model.
        style: The `width`, `font`, `font_size` and `names` of the plots.
    """
    found, folder, look = as_runs(runs), Path(out).expanduser(), Look.of_report(**style)
    export.require_formats(formats)
    for run in found:
        if not len(run):
            raise MechuqError(f"{run.path} holds no answers yet.")
    export.require_replaceable(folder, _PAGE)
    metrics = evaluate(found, progress=progress)
    named = dict(zip(run_names(found), found, strict=True))
    numbers, missing = measure_together(named, transfer, progress)

    overall = _filled(Section("", "compared", "Methods compared"), _compared(numbers, look), look)
    claims = _filled(Section("", "claims", "The papers' claims"), claim_items(numbers), look)
    sections = []
    for (name, run), slug in zip(named.items(), run_slugs(list(named)), strict=True):
        section = _describe(run, name, slug, metrics[metrics["run"] == name], look)
        for lack in (lack for lack in missing if lack.run == name):
            section.missing.setdefault(lack.reason, []).append(_title(lack.analysis))
        sections.append(_filled(section, [*run_items(numbers, name, look), *_cases(run, look)], look))

    written = {"metrics.csv": to_csv(metrics).encode()}
    for run, section in zip(found, sections, strict=True):
        written[f"tables/{section.slug}-examples.csv"] = to_csv(_examples(run)).encode()
        if section.metrics is not None:
            latex = export.to_latex(export.displayed(section.metrics, look))
            written[f"tables/{section.slug}-metrics.tex"] = latex.encode()
    figures: dict[str, go.Figure] = {}
    for section in (overall, *sections, claims):
        for item, table in section.tables:
            written |= export.table_files(section.stem(item), table, look)
        written |= {f"figures/{stem}.csv": to_csv(table).encode() for stem, table in section.drawn_from.items()}
        for (item, figure), kind in product(section.figures, formats):
            figures[f"figures/{section.stem(item)}.{kind}"] = figure
    try:
        written |= export.images(figures)
    except export.BrowserError as error:
        warnings.warn(f"The page is written without files of its figures. {error}", stacklevel=2)
    written[_PAGE] = _page(overall, sections, claims, written, look).encode()
    export.write_folder(folder, _PAGE, written)
    (folder / "figures").mkdir(exist_ok=True)
    return folder / _PAGE


def _compared(numbers: Numbers, look: Look) -> list[Item]:
    """With several runs, also the summaries that the page has nowhere else."""
    items = list(overall_items(numbers))
    if items and len(numbers.runs) > 1:
        shown = {item.draw for item in [*items, *claim_items(numbers)]}
        items += [item for item in summary_items(numbers, look) if item.draw and item.draw not in shown]
    return items


def _title(analysis: Analysis) -> str:
    views = (view.title.removesuffix(": {of}") for view in analysis.shown if isinstance(view, View))
    return next(views, analysis.name.capitalize())


def _cases(run: Run, look: Look) -> Iterator[Item]:
    """The one figure with a dataset's text in it, which is therefore not among the numbers."""
    for method in run.of_kind("dud", "dud_answer", "flue", "token_entropy")[:1] if labels(run).labelled.any() else ():
        caption = (
            f"The value that {look.name(method)} gives each token of the most confident errors and hesitant truths."
        )
        yield Item("cases", "Token by token", caption, partial(cases_table, run, method), draw_cases)


def _describe(run: Run, name: str, slug: str, metrics: pd.DataFrame, look: Look) -> Section:
    return Section(
        slug,
        f"run-{slug}",
        f"{look.name(name)}: {run.model}",
        findings=findings(run, metrics, look),
        cautions=cautions(run, metrics, look),
        metrics=_readable_metrics(metrics) if labels(run).labelled.any() else None,
        examples=_examples_data(run, metrics, look),
    )


def _filled(section: Section, items: Iterable[Item], look: Look) -> Section:
    for item in items:
        try:
            table = item.make()
            made = item.draw(table, look) if item.draw else table
        except MechuqError as error:  # such as too few wrong answers: the rest of the report still stands
            section.missing.setdefault(str(error), []).append(item.title)
        else:
            (section.tables if made is table else section.figures).append((item, made))
            section.drawn_from |= {section.stem(item): table} if item.draw else {}
    return section


def _page(overall: Section, runs: Sequence[Section], claims: Section, files: Collection[str], look: Look) -> str:
    """It holds its own scripts and data, so it opens offline, and links to those of the `files` that go with it."""
    parts: dict[str, Any] = {"overall": overall, "runs": runs, "claims": claims, "files": files}
    parts["column"] = round(look.column * look.scale)
    helpers = {"cell": export.cell_text, "displayed": partial(export.displayed, look=look)}
    return render(Path(__file__).parent / "templates" / "report.html", **parts, **helpers)


def _readable_metrics(metrics: pd.DataFrame) -> pd.DataFrame:
    """One run's metrics, best first, each with its interval in one cell."""
    ranked = metrics.sort_values("auroc", ascending=False)

    def with_interval(metric: str) -> list[str]:
        rows = ranked[[metric, f"{metric}_low", f"{metric}_high"]].itertuples(index=False)
        return [
            export.cell_text(value) + (f" ({low:.2f} to {high:.2f})" if low <= high else "")
            for value, low, high in rows
        ]

    measured = {metric.upper(): with_interval(metric) for metric in METRICS}
    costs = {"seconds": ranked["seconds_per_answer"], "failures": ranked["failures"]}
    return ranked[["method", "n"]].assign(**measured, **costs)


def _examples(run: Run) -> pd.DataFrame:
    table = example_table(run)
    questions = zip(table["question"], _lettered_options(run), strict=True)
    return table.assign(
        question=[f"{question}\n{options}" if options else question for question, options in questions],
        references=table["references"].str.join("; "),
    )


def _examples_data(run: Run, metrics: pd.DataFrame, look: Look) -> dict[str, Any]:
    """What the page's script needs to show the examples a page at a time."""
    table = example_table(run)
    colours = {}
    for method in run.of_kind(*_COLOURED_BY):
        with suppress(MechuqError):  # a probe that could not be trained
            unit, values = evaluation.token_values(run, method)
            colours[f"{look.name(method)} {unit}"] = _shades(values, 1.0 if unit == "risk" else None)
    surprisal = [None if found is None else np.negative(found) for found in run.answers["log_probs"]]
    colours |= {"Surprisal": _shades(surprisal, None), "Entropy": _shades(run.answers["entropy"], None)}
    risks, has_labels = {}, bool(labels(run).labelled.any())
    for name in metrics.sort_values("auroc", ascending=False)["method"] if has_labels else _by_trust(run):
        if f"risk_{name}" in table and table[f"risk_{name}"].notna().any():
            risks[look.name(name)] = table[f"risk_{name}"]
        elif (column := score_column(run, name)) in table:  # too few labels to calibrate it
            risks[f"{look.name(name)} (raw score)"] = table[column]
    if has_labels:  # this gives the kinds of `example_table`
        risks["1 − confidence"] = 1 - table["confidence"]
    else:  # every run has this, whatever its methods
        total = pd.Series([np.nan if found is None else found.sum() for found in surprisal])
        risks = risks | {"Total surprisal": total} if run.of_kind(*_TRUSTED) else {"Total surprisal": total} | risks
        colours = {"Surprisal": colours["Surprisal"]} | colours
    kinds = table["kind"].replace({CONFIDENT_ERROR: "wrong", HESITANT_TRUTH: "right"}).to_numpy()
    return {
        "riskiestFirst": not has_labels,
        **{name: table[name].tolist() for name in ("id", "question")},
        "kind": kinds.tolist(),
        "options": _lettered_options(run),
        "answer": table["answer"].fillna(table["error"]).tolist(),
        "references": [
            "; ".join(found[:_REFERENCES_SHOWN]) + ("; …" if len(found) > _REFERENCES_SHOWN else "")
            for found in table["references"]
        ],
        "tokens": [tokens or [] for tokens in run.answers["tokens"]],
        "confidence": _rounded(table["confidence"]),
        "risks": {name: {"values": _rounded(risk), "notable": _notable(risk, kinds)} for name, risk in risks.items()},
        "colours": colours,
    }


def _notable(risk: pd.Series, kinds: np.ndarray) -> list[int]:
    """The places of a method's confident errors and hesitant truths."""
    right, wrong = kinds == "right", kinds == "wrong"
    return np.flatnonzero(wrong & (risk <= risk[right].median()) | right & (risk >= risk[wrong].median())).tolist()


def _by_trust(run: Run) -> list[str]:
    """With no label to rank the methods by: those that need none and usually do well, and the controls last."""
    others = [name for name in run.methods if name not in run.of_kind(*CONTROLS)]
    return list(dict.fromkeys([*run.of_kind(*_TRUSTED), *others, *run.methods]))


def _lettered_options(run: Run) -> list[str]:
    """For each example, a line for each option of a multiple-choice question."""
    return ["\n".join(option_lines(found)) if isinstance(found, list) else "" for found in run.answers["choices"]]


def _shades(values: Sequence[Any], top: float | None) -> dict[str, Any]:
    rounded = [[] if found is None else _rounded(found) for found in values]
    every = [value for found in rounded for value in found if value is not None]
    return {"values": rounded, "top": top or max(float(np.percentile(every or [0], 98)), 0.01)}


def _rounded(values: Any) -> list[float | None]:
    return [None if np.isnan(value) else value for value in np.asarray(values, dtype=float).round(3).tolist()]


def findings(run: Run, metrics: pd.DataFrame, look: Look = DEFAULT) -> list[str]:
    labelled, wrong = labels(run)
    if not labelled.any():
        stored = [f"Give --label {name} to use the label that the run holds." for name in run.stored_labels()[:1]]
        return ["No answer has a label, so the methods cannot be compared. The riskiest answers come first.", *stored]
    sentences = [
        f"Of {labelled.sum()} labelled answers, {wrong.sum()} are wrong, judged by {look.name(label_name(run))}."
    ]
    ranked = metrics.dropna(subset="auroc").sort_values("auroc", ascending=False)
    is_control = ranked["method"].isin(run.of_kind(*CONTROLS))
    rivals = on_the_same_examples(ranked[~is_control])
    if rivals.empty:
        return [*sentences, f"No method{' but the controls' if is_control.any() else ''} has an AUROC."]
    best = rivals.iloc[0]
    leader, lead = best["method"], f"{look.name(best['method'])} leads with an AUROC of {best['auroc']:.3f}"
    if best["n"] < labelled.sum():
        sentences.append(f"Methods are compared on the {best['n']} that all of them scored.")
    if pd.isna(best["auroc_low"]):
        return [*sentences, f"{lead}, but there are too few groups for an interval."]
    chance = "" if best["auroc_low"] > 0.5 else ", which is not clearly above chance"
    sentences.append(f"{lead} (95% interval {best['auroc_low']:.3f} to {best['auroc_high']:.3f}){chance}.")

    others = {name: f"the next best, {look.name(name)}" for name in rivals["method"].iloc[1:2]}
    others |= {name: f"the control {look.name(name)}" for name in ranked["method"][is_control]}
    sentences += [_against(run, leader, name, called)[0] for name, called in others.items()]
    # Of the methods with a subset of their own, only those that do better there are news.
    for row in ranked[~is_control].drop(rivals.index).itertuples():
        sentence, difference = _against(run, leader, row.method, f"{look.name(row.method)} on its {row.n} examples")
        if difference < 0:
            sentences.append(sentence)
    if missing := [name for name in CONTROLS if not run.of_kind(name)]:
        sentences.append(f"The run lacks {' and '.join(missing)}, which would show how much of that is trivial.")
    return sentences + describe_parts(run.methods.values())


def _against(run: Run, leader: str, other: str, called: str) -> tuple[str, float]:
    try:
        difference, low, high = compare(run, leader, other).loc[0, ["difference", "low", "high"]].tolist()
    except MechuqError:
        return f"It shares no example with {called}.", 0.0
    verdict = "It beats" if low > 0 else "It loses to" if high < 0 else "It cannot be told from"
    return f"{verdict} {called}: the paired difference is {difference:+.3f} ({low:+.3f} to {high:+.3f}).", difference


def cautions(run: Run, metrics: pd.DataFrame, look: Look = DEFAULT) -> list[str]:
    table, labelled = run.table, labels(run).labelled
    found = [unfinished] if (unfinished := run.unfinished()) else []
    named = metrics.assign(method=metrics["method"].map(look.name))
    found += _of_the_comparison(named) if labelled.any() and len(metrics) else []
    for method in run.of_kind(*DUD_KINDS):
        if (share := run.results(method).get("flagged", pd.Series()).astype(float).mean()) > MANY_WEAK_EFFECTS:
            found.append(f"For {share:.0%} of answers, the total effect in {look.name(method)} is near or below zero.")
    if (metrics["method"].isin(run.of_kind("length")) & (metrics["auroc_low"] > 0.5)).any():
        found.append("Length alone predicts the label. Right but wordy answers may count as wrong: try the nli label.")
    if (share := table["truncated"].mean()) > MANY_CUT_OFF:
        found.append(f"{share:.0%} of answers were cut off at the limit on new tokens.")
    counts = {
        "could not be answered": table["error"].notna().sum(),
        "have no label, and are left out": (~labelled & table["error"].isna()).sum() if labelled.any() else 0,
        "have an empty answer": table["empty"].sum(),
        "had their context shortened": run.answers["shortened"].sum(),
    }
    found += [f"{count} of {len(table)} examples {what}." for what, count in counts.items() if count]
    found += [f"{row.method} failed on {row.failures} examples." for row in named.itertuples() if row.failures]
    notes = (stored.prepared.get("note") for stored in run.methods.values() if isinstance(stored.prepared, dict))
    return found + run.left_out() + list(dict.fromkeys(filter(None, notes)))


def _of_the_comparison(metrics: pd.DataFrame) -> list[str]:
    by_note = metrics[metrics["note"] != ""].groupby("note")["method"].agg(", ".join)
    found = [f"{methods}: {note}" for note, methods in by_note.items()]
    compared, wrong = on_the_same_examples(metrics).nlargest(1, "n").iloc[0][["n", "n_wrong"]]
    if compared < FEW_EXAMPLES:
        found.append(f"Only {compared} examples are compared, so the intervals are wide.")
    for kind, count in (("wrong", wrong), ("right", compared - wrong)):
        if count < FEW_OF_A_CLASS:
            found.append(f"Only {count} answers are {kind}, which is too few to train a probe or to rank methods.")
    if names := [f"{row.method} ({row.n})" for row in metrics.itertuples() if row.subset]:
        found.append(f"These methods are judged on a subset of their own: {', '.join(names)}.")
    return found
