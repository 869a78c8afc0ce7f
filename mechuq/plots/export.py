"""Writing tables as CSV and LaTeX, and figures as PDF, SVG and PNG. Users' text stays text in all of them.

In a folder, mechuq replaces only the files that it wrote, and that nobody has edited since. Where it has no digest to
tell by, it moves the old file to `earlier/`.
"""

import hashlib
import json
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from mechuq.drawing.look import MODULE_NAMES, Look
from mechuq.errors import MechuqError, require_choice
from mechuq.storing import to_csv, write_whole

FORMATS = ("pdf", "svg", "png")
_NAMING_COLUMNS = ("method", "other", "run", "train", "test", "dataset", "label", "kind")
# fmt: off
HEADERS = {
    "run": "Run", "model": "Model", "dataset": "Dataset", "method": "Method", "other": "Against", "n": "Answers",
    "n_wrong": "Wrong", "failures": "Failures", "subset": "On a subset", "given_answers": "Another model's",
    "label": "Label rule", "labels": "Labels", "note": "Note", "auroc": "AUROC", "ece": "ECE", "prr": "PRR",
    "seconds": "Seconds", "seconds_per_answer": "Seconds", "difference": "Difference", "change": "Change",
    "likelihoods": "Likelihoods alone", "train": "Trained on", "test": "Tested on", "n_train": "Training labels",
    "claim": "Claim", "measure": "Measure", "value": "Value", "needs": "Needs", "bound": "Bound", "verdict": "Verdict",
    "own_label": "The run's own rule", "features": "Features", "module": "Module", "layer": "Layer", "head": "Head",
    "spread": "Spread over folds", "chance_low": "Best site by chance", "quadrant": "Quadrant",
    "error_rate": "Error rate", "confidence_right": "Confidence if right", "confidence_wrong": "Confidence if wrong",
    "kind": "Kind", "span": "Noise on the", "direction": "Direction", "noise_ratio": "Noise",
    "negative_share": "Negative scores", "early_valley": "Early valley", "late_valley": "Late valley",
    "gap": "Wrong minus right", "mean_right": "Mean if right", "mean_wrong": "Mean if wrong",
    "best_module": "Best module", "best_layer": "Best layer", "best_auroc": "Best site's AUROC",
    "tokens": "Tokens", "pearson": "Pearson", "spearman": "Spearman", "parameter": "Number of",
    "mean_absolute_difference": "Mean absolute difference", "clear": "Clear of chance", "exact": "Exact",
    "effect_right": "Effect if right", "effect_wrong": "Effect if wrong", "response_auroc": "AUROC by response",
    "sentence_auroc": "AUROC by sentence", "token_auroc": "AUROC by token", "token_f1": "F1 by token",
    "character_f1": "F1 by character",
}
# fmt: on
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\n": " "}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
)
_LISTING = ".mechuq-report.json"
_PLACES = ("*", "figures/*", "tables/*")
_EARLIER = "earlier"
Listing = dict[str, list[str]]  # the digests that each file may have, and none if they are not known


def cell_text(cell: object) -> str:
    if pd.isna(cell):
        return "–"
    return f"{cell:.3f}" if isinstance(cell, float) else str(cell)


def displayed(table: pd.DataFrame, look: Look) -> pd.DataFrame:
    """As a reader sees it: in words, with each interval beside its value. A CSV keeps the names that programs read."""
    cells = {name: _in_words(name, table[name], look) for name in table}
    for name in (name for name in table if name in HEADERS):
        following = table.columns[table.columns.get_loc(name) + 1 :][:2].tolist()
        ends = ["low", "high"] if following == ["low", "high"] and name != "method" else [f"{name}_low", f"{name}_high"]
        if set(ends) <= cells.keys():
            ranges = _ranges(cells.pop(ends[0]), cells.pop(ends[1]), " ({:.3f} to {:.3f})")
            cells[name] = [cell_text(value) + own for value, own in zip(table[name], ranges, strict=True)]
    if "chance_high" in cells:
        cells["chance_low"] = _ranges(cells["chance_low"], cells.pop("chance_high"), "{:.3f} to {:.3f}")
    headers = [HEADERS.get(name) or look.name(name) for name in cells]
    return pd.DataFrame(cells, table.index).set_axis(headers, axis="columns")


def _ranges(low: Iterable[float], high: Iterable[float], form: str) -> list[str]:
    return [form.format(*ends) if ends[0] <= ends[1] else "" for ends in zip(low, high, strict=True)]


def _in_words(name: str, column: pd.Series, look: Look) -> Any:
    if name in _NAMING_COLUMNS:
        return column.map(look.name, na_action="ignore")
    if name == "measure":  # a phrase that names methods
        return column.str.replace(r"\w+", lambda word: look.name(word[0]), regex=True)
    if name.endswith("module") and name in HEADERS:
        return column.map(MODULE_NAMES)
    return column.map({True: "yes", False: "no"}) if column.dtype == bool else column


def to_latex(table: pd.DataFrame) -> str:
    """A `tabular` for the booktabs package."""

    # pandas' own escaping misses the brackets that would be read as the option of a line break.
    def escaped(cell: object) -> str:
        return cell_text(cell).replace("–", "--").translate(_LATEX)

    return table.style.hide().format(escaped).format_index(escaped, axis="columns").to_latex(hrules=True)


def table_files(name: str, table: pd.DataFrame, look: Look) -> dict[str, bytes]:
    return {
        f"tables/{name}.csv": to_csv(table).encode(),
        f"tables/{name}.tex": to_latex(displayed(table, look)).encode(),
    }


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


def require_replaceable(out: Path, main: str, is_ours: bool = False) -> None:
    """Refuse a folder that holds edited files, or output of another kind.

    `main` is the file that marks this kind. A folder that `is_ours` may have been copied without its hidden listing.
    """
    if out.exists() and not out.is_dir():
        raise MechuqError(f"{out} is a file: choose a folder.")
    listing = read_listing(out)
    if listing and main not in listing:
        raise MechuqError(f"{out} holds other output of mechuq's, which would be lost: choose another folder.")
    if (out / main).exists() and not (listing or is_ours):
        raise _foreign(out / main)
    for name in sorted(_present(out) & listing.keys()):
        if listing[name] and _digest((out / name).read_bytes()) not in listing[name]:
            raise edited(out / name)


def write_folder(out: Path, main: str, contents: Mapping[str, bytes], is_ours: bool = False) -> None:
    """Write these files, and delete the earlier ones, so that none of those passes for a new one."""
    require_replaceable(out, main, is_ours)
    earlier = read_listing(out) or {name: [] for name in contents if is_ours}
    if foreign := sorted(_present(out).intersection(contents) - earlier.keys()):
        raise _foreign(out / foreign[0])
    out.mkdir(parents=True, exist_ok=True)
    listing = {name: [_digest(content)] for name, content in contents.items()}
    _set_aside(out, [name for name in _present(out) & earlier.keys() if not earlier[name]], listing)
    # Should the writing stop halfway, the old files and the new are both known as ours.
    _write_listing(out, earlier | {name: earlier.get(name, []) + own for name, own in listing.items()})
    for name, content in contents.items():
        write_whole(out / name, content)
    for name in (_present(out) & earlier.keys()) - contents.keys():
        (out / name).unlink()
    _write_listing(out, listing)


def _set_aside(out: Path, names: Iterable[str], new: Listing) -> None:
    """Keep the files that may have been edited, unless they are about to be written again as they are."""
    changed = [name for name in names if [_digest((out / name).read_bytes())] != new.get(name)]
    aside = out / _EARLIER
    while aside.exists():
        aside /= _EARLIER
    for name in changed:
        (aside / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).rename(aside / name)
    if changed:
        warnings.warn(f"{out} has no record of whether its files were edited: {aside} keeps them.", stacklevel=4)


def edited(path: Path) -> MechuqError:
    return MechuqError(f"{path} has been edited, and would be replaced: rename it, or choose another folder.")


def _foreign(path: Path) -> MechuqError:
    return MechuqError(f"{path} was not written by mechuq, and would be replaced: choose another folder.")


def read_listing(out: Path) -> Listing:
    """Older versions listed only the files' names."""
    try:
        stored = json.loads((out / _LISTING).read_bytes()) if (out / _LISTING).is_file() else {}
    except ValueError as error:
        raise MechuqError(f"{out / _LISTING} is damaged: restore it, or choose another folder.") from error
    return stored if isinstance(stored, dict) else {name: [] for name in stored}


def _write_listing(out: Path, listing: Listing) -> None:
    write_whole(out / _LISTING, json.dumps(listing, indent=1, sort_keys=True).encode())


def _present(out: Path) -> set[str]:
    return {path.relative_to(out).as_posix() for place in _PLACES for path in out.glob(place)}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]  # git may change line ends
