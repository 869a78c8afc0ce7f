"""Tables as CSV and LaTeX, and figures as PDF, SVG and PNG. Users' text stays text in all of them."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import pandas as pd
import plotly.graph_objects as go

FORMATS = ("pdf", "svg", "png")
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
        return "'" * cell.startswith(_FORMULA_STARTS) + cell.replace("\r\n", "\n").replace("\r", "\n")

    return table.map(defused).rename(columns=defused).to_csv(index=False, lineterminator="\n")


def cell_text(cell: object) -> str:
    if pd.isna(cell):
        return "–"
    return f"{cell:.3f}" if isinstance(cell, float) else str(cell)


def to_latex(table: pd.DataFrame) -> str:
    """A `tabular` for the booktabs package."""

    # pandas' own escaping misses the brackets that would be read as the option of a line break.
    def escaped(cell: object) -> str:
        return cell_text(cell).replace("–", "--").translate(_LATEX)

    return table.style.hide().format(escaped).format_index(escaped, axis="columns").to_latex(hrules=True)


def write_images(figures: Mapping[Path, go.Figure]) -> None:
    """Draw each figure in the format of its path's suffix. Without a browser, warn and draw none."""
    import kaleido
    from kaleido.errors import BrowserFailedError, ChromeNotFoundError

    jobs = [
        {
            "fig": figure.to_dict(),
            "path": path,
            "opts": {
                "format": path.suffix[1:],
                "width": figure.layout.width,
                "height": figure.layout.height,
                "scale": 3 if path.suffix == ".png" else 1,
            },
        }
        for path, figure in figures.items()
    ]
    try:
        # MathJax would come from the network, and no figure uses it.
        kaleido.write_fig_from_object_sync(jobs, kopts={"mathjax": False}, cancel_on_error=True)
    except (ChromeNotFoundError, BrowserFailedError):
        warnings.warn(
            "The page is written, but figures were not exported as files, which needs a browser: "
            "install Chrome or Chromium, or run `plotly_get_chrome`.",
            stacklevel=3,
        )
    except Exception as error:  # the errors of kaleido and of its browser's driver share no narrower base
        warnings.warn(f"The page is written, but the browser failed to export every figure: {error!r}", stacklevel=3)
