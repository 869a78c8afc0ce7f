"""The papers' claims beside what the runs measure."""

from collections.abc import Iterable
from typing import Unpack

import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.drawing.look import DEFAULT, Look, Style
from mechuq.drawing.panels import padded
from mechuq.drawing.style import GREY, INK, RIGHT, WRONG
from mechuq.errors import MechuqError
from mechuq.evaluation.paper_claims import FAILS, HOLDS, OPEN, all_claims
from mechuq.plots.style import Rows
from mechuq.runs import Run

_VERDICTS = {HOLDS: (RIGHT, "diamond"), OPEN: (GREY, "circle"), FAILS: (WRONG, "square")}
_APART = 3.5  # pixels from the middle of a run's row to each of its two labels


def claims(runs: Run | Iterable[Run], **style: Unpack[Style]) -> go.Figure:
    """A panel for each claim, with each run's 95% interval. The claim holds on the shaded side of its bound."""
    return draw(evaluation.claims(runs), Look.of(**style))


def draw(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    """A row that is not under the run's `own_label` is drawn hollow, below the one that is."""
    if table.empty:
        raise MechuqError("These runs test none of the papers' claims.")
    table = table.assign(subset=~table["own_label"] if "own_label" in table else False)
    texts, parts = zip(*table.groupby("claim", sort=False), strict=True)
    apart = _APART if table["subset"].any() else 0
    order = table["run"].unique().tolist()
    panels = Rows(look, texts, order, [part["run"] for part in parts], narrowest=105, pitch=12 + 1.5 * apart)
    for verdict, marker in _VERDICTS.items():
        panels.key(verdict.capitalize(), *marker)
    if apart:
        panels.key(f"Under {look.name(table['label'][table['subset']].iloc[0])}", INK, "circle-open")
    for panel, part in enumerate(parts):
        for (verdict, is_second), rows in part.groupby(["verdict", "subset"]):
            shift = apart if is_second else -apart
            panels.points(panel, rows, ["run", "value", "low", "high"], *_VERDICTS[verdict], shift)
        left, right = panels.xs[panel]["range"] = padded(part[["value", "low", "high", "bound"]], 0.1)
        side = {"x0": part["bound"].iloc[0], "x1": left if part["needs"].iloc[0] == "under" else right}
        panels.shape(panel, type="rect", fillcolor=RIGHT, opacity=0.12, line={"width": 0}, layer="below", **side)
    units = {claim.text: claim.unit for claim in all_claims()}
    return panels.drawn([units.get(text, "Value") for text in texts], "Run")
