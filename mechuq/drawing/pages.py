"""HTML views that show alike in Jupyter and as a file. They hold their own style and script, so they work offline."""

import html
import json
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from jinja2 import Environment, FileSystemLoader, Template
from plotly.colors import hex_to_rgb
from plotly.offline import get_plotlyjs

from mechuq.drawing.look import WRONG
from mechuq.errors import MechuqError

_OURS = '<!doctype html>\n<meta charset="utf-8">\n<meta name="generator" content="mechuq">'
_PAGE = """
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{{ title | truncate(80) }}</title>
<style>body { max-width: 1240px; margin: 24px auto; padding: 0 min(16px, 1.5vw); background: #fff; }</style>
{{ view | safe }}"""
Record = Mapping[str, Any]  # as `Verdict.to_dict` gives it
MOST_SOURCE_CHARACTERS = 20_000


@cache
def _environment(folder: Path) -> Environment:
    loader = FileSystemLoader([folder, Path(__file__).parent])
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.globals |= {"plotly_js": get_plotlyjs, "folded_table": folded_table}
    environment.filters["figure_data"] = lambda figure: json.loads(figure.to_json())
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def render(template: Path, /, **values: Any) -> str:
    """Fill in a Jinja template, escaping every value. It may include the files that lie beside it, or here."""
    return _environment(template.parent).get_template(template.name).render(**values)


def require_replaceable(path: Path) -> None:
    """Refuse a file that is there already, unless `write_page` wrote it."""
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(_OURS)) != _OURS.encode():
                raise MechuqError(f"{path} was not written by mechuq, and would be replaced: choose another file.")


def write_page(path: str | Path, title: str, view: str) -> None:
    """Write an HTML view as a whole page. Only an earlier such page is replaced."""
    require_replaceable(path := Path(path).expanduser())
    page = Template(_OURS + _PAGE, autoescape=True).render(title=title, view=view).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(page)


def folded_table(summary: str, values: pd.DataFrame) -> str:
    """The values behind shading or a figure, for those who cannot hover. It opens with no script."""
    named = values.rename(columns=lambda name: name.replace("_", " ").capitalize())
    table = named.to_html(index=False, border=0, na_rep="–", float_format="{:.3f}".format)
    style = "font-size:0.85em;overflow-x:auto;overflow-wrap:normal"
    return f'<details style="{style}"><summary>{html.escape(summary)}</summary>{table}</details>'


def coloured_answer(tokens: Sequence[str], values: Sequence[float], caption: str, above: str = "") -> str:
    """HTML in which each token is shaded by its value. The scale runs from 0 to the largest value, or at least 1."""
    top, (red, green, blue) = max([1.0, *values]), hex_to_rgb(WRONG)
    spans = "".join(
        f'<span title="{value:.2f}" style="background:rgba({red},{green},{blue},{max(value, 0) / top:.2f})">'
        f"{html.escape(token)}</span>"
        for token, value in zip(tokens, values, strict=True)
    )
    bar = f"background:linear-gradient(to right,transparent,{WRONG});padding:0 3em;margin:0 0.4em"
    table = folded_table("Values", pd.DataFrame({"token": tokens, "value": values})) if len(tokens) > 1 else ""
    # Jupyter would typeset text between dollar signs, but for these classes.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="overflow-wrap:anywhere">'
        f'<small style="color:#666">{html.escape(above)}</small>'
        f'<div style="white-space:pre-wrap;font-size:1.2em;line-height:1.7">{spans or "<i>(empty answer)</i>"}</div>'
        f'<small>{html.escape(caption)}: <span style="white-space:nowrap">0<span style="{bar}"></span>{top:.1f}</span>'
        f"</small>{table}</div>"
    )


class Segment(NamedTuple):
    """Characters that are shown alike: in one sentence, and in one `span` or none."""

    text: str
    span: Record | None


def marked_answers(
    records: Sequence[Record], sources: Sequence[str], heading: str = "", notes: Sequence[str] = ()
) -> str:
    """HTML of checked answers, each beside its source. Of a long source, only the evidence is shown.

    Unsupported words are marked, and a click on a sentence shows its evidence.
    """
    answers = [
        {**record, "pieces": _answer(record), "source": _source(record, source)}
        if record.get("risk") is not None
        else record
        for record, source in zip(records, sources, strict=True)
    ]
    has_kinds = any(span.get("kind") for record in records for span in record.get("spans") or [])
    page = Path(__file__).with_name("marked.html")
    return render(page, answers=answers, heading=heading, notes=notes, has_kinds=has_kinds)


def _answer(record: Record) -> list[tuple[Record | None, list[Segment]]]:
    """Each sentence, and each gap between two, with its segments."""
    text, by_start = record["answer"], {sentence["start"]: sentence for sentence in record["sentences"]}

    def segments(start: int, end: int) -> list[Segment]:
        inner = {edge for span in record["spans"] for edge in (span["start"], span["end"]) if start < edge < end}
        return [Segment(text[a:b], _span_at(record, a)) for a, b in pairwise(sorted({start, end, *inner}))]

    edges = sorted({0, len(text), *by_start, *(sentence["end"] for sentence in record["sentences"])})
    return [(by_start.get(start), segments(start, end)) for start, end in pairwise(edges)]


def _span_at(record: Record, character: int) -> Record | None:
    return next((span for span in record["spans"] if span["start"] <= character < span["end"]), None)


def _source(record: Record, source: str) -> list[tuple[int | None, str]]:
    """Parts of the source, each with its start if it is some sentence's evidence."""
    cited = {one["evidence"]["start"]: one["evidence"]["end"] for one in record["sentences"] if one["evidence"]}
    edges, is_whole = sorted({0, len(source), *cited, *cited.values()}), len(source) <= MOST_SOURCE_CHARACTERS
    return [
        (start, source[start:end]) if start in cited else (None, source[start:end] if is_whole else " […] ")
        for start, end in pairwise(edges)
    ]
