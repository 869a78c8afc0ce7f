"""The `numbers/` of a published folder, in every version. Nothing else knows the older ones.

Version 2, which is written:
    contents.json    the format version, the analyses, and the style with which they are drawn
    <name>.parquet   a table of `Numbers`
Version 1, which is still drawn:
    contents.json    the format version, and each item's name, section, title, caption and kind of figure
    <item>.parquet   what that item shows
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from mechuq.drawing.look import Look, ReportStyle, given
from mechuq.errors import MechuqError, require_choice
from mechuq.evaluation.dud import chance_range
from mechuq.plots import comparison, dud, export, flue, gains, variants
from mechuq.plots.analyses import Draw
from mechuq.plots.contents import Item, published_sections
from mechuq.plots.numbers import Numbers
from mechuq.storing import require_format

FORMAT_VERSION = 2
_CONTENTS = Path("numbers", "contents.json")
README = "README.md"
# The kinds of figure that version 1 names.
FIGURES: dict[str, Draw] = {
    "ablations": dud.draw_ablations, "added": gains.draw_added, "agreement": flue.draw_agreement,
    "cases": dud.draw_cases, "claims": gains.draw_claims, "cosine": flue.draw_cosine, "cost": comparison.draw_cost,
    "layers": dud.draw_layers, "leads": gains.draw_leads, "learning": gains.draw_learning, "noise": variants.draw_noise,
    "overview": comparison.draw_overview, "quadrants": dud.draw_quadrants, "ranking": comparison.draw_ranking,
    "rejection": comparison.draw_rejection, "reliability": comparison.draw_reliability,
    "restoration": dud.draw_restoration, "sweeps": flue.draw_sweeps, "transfer": comparison.draw_transfer,
}  # fmt: skip
_OUR_LINE = re.compile(r"#|\||\*\*|!\[|`mechuq redraw`|$")  # how each line of a README begins


def write(folder: Path, numbers: Numbers, style: ReportStyle) -> None:
    listing = {"format_version": FORMAT_VERSION, "tables": list(numbers.tables), "style": style}
    # All are made before any is replaced, since the folder may hold the only copy of some runs' numbers.
    written = {
        f"{name}.parquet": one.to_parquet(index=False, compression="zstd") for name, one in numbers.tables.items()
    }
    written[_CONTENTS.name] = (json.dumps(listing, indent=1) + "\n").encode()
    export.write_folder(folder / _CONTENTS.parent, _CONTENTS.name, written, exists(folder))


def exists(folder: Path) -> bool:
    return any((folder / path).exists() for path in (_CONTENTS, _CONTENTS.with_name("runs.parquet")))


def read(folder: Path) -> tuple[Numbers, ReportStyle]:
    """A folder's numbers, to which runs can be added, and the style with which it was published."""
    if _version(folder) == 1:
        raise MechuqError(f"{folder} has format version 1, to which no run can be added: publish in a new folder.")
    with _listing(folder) as listing:
        Look.of_report(**listing["style"])
        tables = {kind: _table(folder, f"{kind}.parquet") for kind in ["runs", *listing["tables"]]}
        return Numbers(tables | dict(_with_later_columns(tables))), listing["style"]


def _with_later_columns(tables: Mapping[str, pd.DataFrame]) -> Iterator[tuple[str, pd.DataFrame]]:
    """The tables that were written before they had a column which follows from the rest."""
    if "run_id" not in (about := tables["runs"]):
        weights = [json.dumps({"fingerprint": fingerprint}) for fingerprint in about["fingerprint"]]
        yield "runs", about.assign(weights=weights, run_id="")
    if "restoration" in tables and "direction" not in tables["restoration"]:
        yield "restoration", tables["restoration"].assign(direction="restore")
    if "layers" in tables and "chance_high" not in (layers := tables["layers"]):
        counts = tables["metrics"].set_index(["run", "method"])
        parts = [
            rows.assign(**chance_range(counts["n"][key], counts["n_wrong"][key], len(rows)))
            for key, rows in layers.groupby(["run", "of"], sort=False)
        ]
        yield "layers", pd.concat(parts)


def read_items(
    folder: Path, style: ReportStyle, everything: bool
) -> tuple[dict[str, list[Item]], pd.DataFrame | None, Look]:
    """What a folder draws, by heading; its table of runs; and its own look, with `style` laid over it."""
    look = Look.of_report(**style)
    if _version(folder) == 1:
        return _sections_of_version_1(folder), None, look
    numbers, own = read(folder)
    look = Look.of_report(**own | given(style) | {"names": {**(own.get("names") or {}), **look.names}})
    return published_sections(numbers, look, everything), numbers.table("runs"), look


def require_unedited(folder: Path) -> None:
    """An older folder has no digest of its README, which must then have no paragraph of the user's."""
    export.require_replaceable(folder, README, exists(folder))
    if (folder / README).exists() and not export.read_listing(folder).get(README):
        lines = (folder / README).read_text(encoding="utf-8-sig", errors="replace").splitlines()
        if not all(map(_OUR_LINE.match, lines)):
            raise export.edited(folder / README)


def _version(folder: Path) -> int:
    with _listing(folder) as listing:
        if listing["format_version"] != 1:
            require_format(folder, listing["format_version"], FORMAT_VERSION)
        return listing["format_version"]


def _sections_of_version_1(folder: Path) -> dict[str, list[Item]]:
    sections: dict[str, list[Item]] = {}
    with _listing(folder) as listing:
        for entry in listing["items"]:
            require_choice("kind of figure", entry["figure"] or "ranking", FIGURES)
            make = partial(pd.DataFrame.copy, _table(folder, entry["numbers"]))
            item = Item(entry["name"], entry["title"], entry["caption"], make, FIGURES.get(entry["figure"]))
            sections.setdefault(entry["section"], []).append(item)
    return sections


def require_inside(folder: Path, name: str) -> str:
    if not re.fullmatch(r"[\w-]+(\.parquet)?", name):
        raise MechuqError(f"{folder / _CONTENTS.parent} names a file outside its folder.")
    return name


@contextmanager
def _listing(folder: Path) -> Iterator[dict[str, Any]]:
    try:
        yield json.loads((folder / _CONTENTS).read_bytes())
    except (OSError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        advice = "`mechuq study --figures` writes it in a new folder"
        raise MechuqError(f"{folder / _CONTENTS} is missing or damaged: {advice}.") from error


def _table(folder: Path, name: str) -> pd.DataFrame:
    path = folder / _CONTENTS.parent / require_inside(folder, name)
    try:
        return pd.read_parquet(path)
    except (OSError, ValueError) as error:
        raise MechuqError(f"{path} is missing or damaged.") from error
