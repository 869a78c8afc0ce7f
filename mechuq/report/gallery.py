"""The README of a published folder: its runs, and its figures with their captions."""

import re
from collections.abc import Mapping, Sequence

import pandas as pd

from mechuq.drawing.look import Look
from mechuq.report.contents import Item

_ABOUT = "`mechuq redraw` makes this folder from `numbers/`, which has no text of a dataset."
_THE_REST = (
    "With `--all` it also draws each run's own figures and tables, and `--width`, `--font` and `--name` restyle them."
)


def gallery(
    sections: Mapping[str, Sequence[Item]], formats: Sequence[str], runs: pd.DataFrame | None, look: Look
) -> str:
    shown = next((kind for kind in ("svg", "png") if kind in formats), None)
    lines = ["# Figures and tables"]
    lines += [_ABOUT] if runs is None else [f"{_ABOUT} {_THE_REST}", "## Runs", _runs(runs, look)]
    for section, items in sections.items():
        lines += [f"## {_text(section)}"] if items else []
        for item in items:
            about = f"**{_text(item.title)}{'' if item.title.endswith('?') else '.'}** {_text(item.caption)}"
            if not item.figure:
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
