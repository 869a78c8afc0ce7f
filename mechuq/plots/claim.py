"""The papers' claims beside what the runs measure."""

from collections.abc import Iterable

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from mechuq import evaluation
from mechuq.errors import MechuqError
from mechuq.evaluation.paper_claims import FAILS, HOLDS, OPEN
from mechuq.plots.style import GREY, PAGE, RIGHT, WRONG, all_plain, styled, whiskers
from mechuq.store import Run

_LOOKS = {HOLDS: (RIGHT, "circle"), OPEN: (GREY, "circle-open"), FAILS: (WRONG, "x")}
_LINE, _GAP, _LETTER = 15, 62, 5.6  # pixels: of a run's line, between rows of panels, and of a letter of its name


def claims(runs: Run | Iterable[Run]) -> go.Figure:
    """A panel for each claim, with each run's 95% interval. The claim holds on the shaded side of its bound."""
    return draw(evaluation.claims(runs))


def draw(table: pd.DataFrame) -> go.Figure:
    if table.empty:
        raise MechuqError("These runs test none of the papers' claims.")
    panels = list(table.groupby("claim", sort=False))
    names = 30 + _LETTER * table["run"].str.len().max()  # each panel has them at its left
    across = int(min(3, max(1, PAGE // (names + 150))))
    lines = [max(len(rows) for _, rows in panels[at : at + across]) + 1 for at in range(0, len(panels), across)]
    height = 30 + _LINE * sum(lines) + _GAP * len(lines)
    figure = make_subplots(
        len(lines),
        across,
        subplot_titles=[claim for claim, _ in panels],
        row_heights=lines,
        horizontal_spacing=names / (PAGE - names) if across > 1 else 0,
        vertical_spacing=_GAP / (height - 90) if len(lines) > 1 else 0,
    )
    for index, (_, rows) in enumerate(panels):
        place = {"row": 1 + index // across, "col": 1 + index % across}
        for verdict, (colour, symbol) in _LOOKS.items():
            some = rows[rows["verdict"] == verdict]
            figure.add_scatter(
                x=some["value"].tolist() or [None],  # an empty trace would leave the legend
                y=all_plain(some["run"] if len(some) else rows["run"][:1]),
                text=all_plain(some["measure"]),
                name=verdict,
                legendgroup=verdict,
                showlegend=index == 0,
                mode="markers",
                marker={"color": colour, "symbol": symbol, "size": 7},
                error_x=whiskers(some["value"], some["low"], some["high"]),
                **place,
            )
        _mark_bound(figure, rows, place)
        order = {"type": "category", "categoryorder": "array", "categoryarray": all_plain(rows["run"])}
        figure.update_yaxes(**order, range=[len(rows) - 0.4, -0.6], showgrid=False, tickfont_size=11, **place)
    legend = {"y": 1, "yref": "container", "yanchor": "top", "x": 0.5, "xanchor": "center"}
    return styled(figure, PAGE, height, legend=legend, margin={"t": 56, "r": 40})


def _mark_bound(figure: go.Figure, rows: pd.DataFrame, place: dict[str, int]) -> None:
    bound, below = rows["bound"].iloc[0], rows["needs"].iloc[0] == "under"
    ends = pd.concat([rows[name] for name in ("value", "low", "high", "bound")])
    margin = 0.12 * (ends.max() - ends.min()) or 0.1
    left, right = ends.min() - margin, ends.max() + margin
    figure.add_vrect(bound, left if below else right, fillcolor=RIGHT, opacity=0.1, line_width=0, **place)
    figure.update_xaxes(range=[left, right], nticks=5, zeroline=False, showgrid=False, tickfont_size=11, **place)
