"""Tables as CSV and LaTeX, and figures as PDF, SVG and PNG. Users' text stays text in all of them."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import plotly.graph_objects as go

from mechuq.drawing.look import Look
from mechuq.errors import MechuqError, require_choice

FORMATS = ("pdf", "svg", "png")
_NAMING_COLUMNS = ("method", "other", "run", "train", "test")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\n": " "}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
)


def to_csv(table: pd.DataFrame) -> str:
    """A text that a spreadsheet would run as a formula gets an apostrophe before it."""

    def defused(cell: object) -> object:
        if not isinstance(cell, str):
            return cell
        # A lone \r would not be quoted, and so would start a new row.
        text = cell.replace("\r\n", "\n").replace("\r", "\n")
        return f"'{text}" if cell.startswith(_FORMULA_STARTS) else text

    return table.map(defused).rename(columns=defused).to_csv(index=False, lineterminator="\n")


def cell_text(cell: object) -> str:
    if pd.isna(cell):
        return "–"
    return f"{cell:.3f}" if isinstance(cell, float) else str(cell)


def displayed(table: pd.DataFrame, look: Look) -> pd.DataFrame:
    """With display names for methods and runs, as a reader sees it. A CSV keeps their own, which programs read."""
    named = {name: table[name].map(look.name) for name in _NAMING_COLUMNS if name in table}
    return table.assign(**named).set_axis([*map(look.name, table.columns)], axis="columns")


def to_latex(table: pd.DataFrame) -> str:
    """A `tabular` for the booktabs package."""

    # pandas' own escaping misses the brackets that would be read as the option of a line break.
    def escaped(cell: object) -> str:
        return cell_text(cell).replace("–", "--").translate(_LATEX)

    return table.style.hide().format(escaped).format_index(escaped, axis="columns").to_latex(hrules=True)


def require_formats(formats: Iterable[str]) -> None:
    for name in formats:
        require_choice("figure format", name, FORMATS)


class BrowserError(MechuqError):
    """Figures could not be exported as files."""


def images(figures: Mapping[str, go.Figure]) -> dict[str, bytes]:
    """The content of each figure's file, by a name whose suffix is the format."""
    if not figures:
        return {}
    import kaleido
    from kaleido.errors import BrowserFailedError, ChromeNotFoundError

    with TemporaryDirectory() as scratch:
        paths = {name: Path(scratch, f"{number}{Path(name).suffix}") for number, name in enumerate(figures)}
        jobs = [_job(figures[name], path) for name, path in paths.items()]
        try:
            # MathJax would come from the network, and no figure uses it.
            kaleido.write_fig_from_object_sync(jobs, kopts={"mathjax": False}, cancel_on_error=True)
        except (ChromeNotFoundError, BrowserFailedError) as error:
            advice = "install Chrome or Chromium, or run `plotly_get_chrome`"
            raise BrowserError(f"Exporting figures as files needs a browser: {advice}.") from error
        except Exception as error:  # the errors of kaleido and of its browser's driver share no narrower base
            raise BrowserError(f"The browser failed to export the figures: {error!r}") from error
        found = {name: path.read_bytes() for name, path in paths.items()}
    return {name: _with_fixed_ids(image) if name.endswith(".svg") else image for name, image in found.items()}


def _job(figure: go.Figure, path: Path) -> dict[str, object]:
    size = {"width": figure.layout.width, "height": figure.layout.height, "scale": 4 if path.suffix == ".png" else 1}
    return {"fig": figure.to_dict(), "path": path, "opts": {"format": path.suffix[1:]} | size}


def _with_fixed_ids(svg: bytes) -> bytes:
    """plotly makes ids up at random, so that a figure drawn again would show as changed in version control."""
    ids = re.findall(rb'(?:id="defs-|[" ]trace|class="cb)([0-9a-f]{6})[" ]', svg)
    for number, made_up in enumerate(dict.fromkeys(ids)):
        svg = re.sub(rb"(?<=[a-z-])" + made_up, b"%06d" % number, svg)
    return svg
