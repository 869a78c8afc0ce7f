"""Confident errors and hesitant truths, with a value on each token (DUD, Table 4)."""

from typing import Unpack

import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.drawing.look import DEFAULT, Look, Style
from mechuq.drawing.style import COLOUR_BAR, SMALL, WRONG, colour_bar
from mechuq.errors import MechuqError
from mechuq.evaluation.examples import CONFIDENT_ERROR, HESITANT_TRUTH
from mechuq.runs import Run
from mechuq.runs.results import as_sequences

_TOKENS = 12


def token_cases(run: Run, method: str = "dud", count: int = 2, **style: Unpack[Style]) -> go.Figure:
    """The most confident errors and the most hesitant truths, with a method's value on each of their first tokens."""
    return draw(numbers(run, method, count), Look.of(**style))


def numbers(run: Run, method: str = "dud", count: int = 2) -> pd.DataFrame:
    """A row per token."""
    unit, values = evaluation.token_values(run, method)
    table = evaluation.example_table(run)[["id", "question", "kind", "confidence"]]
    table = table.assign(token=run.answers["tokens"], value=as_sequences(values), unit=unit)
    table = table[[found is not None and len(found) > 0 for found in values]]
    errors = table[table["kind"] == CONFIDENT_ERROR].nlargest(count, "confidence")
    truths = table[table["kind"] == HESITANT_TRUTH].nsmallest(count, "confidence")
    if (cases := pd.concat([errors, truths])).empty:
        raise MechuqError("The run has no confident error and no hesitant truth.")
    return cases.explode(["token", "value"]).astype({"value": float}).groupby("id").head(_TOKENS)


def draw(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    figure, count, unit = go.Figure(), table["id"].nunique(), table["unit"].iloc[0]
    room = look.page - COLOUR_BAR - 10
    for line, (_, tokens) in enumerate(table.groupby("id", sort=False)):
        text = [f"{look.cut(row.token.strip(), room / _TOKENS - 4)}<br>{row.value:.2f}" for row in tokens.itertuples()]
        cells = {"z": [tokens["value"].tolist()], "text": [text], "y": [line + 0.36, line + 0.92], "xgap": 2}
        figure.add_heatmap(
            **cells, texttemplate="%{text}", textfont_size=SMALL, coloraxis="coloraxis", hoverinfo="skip"
        )
        case = tokens.iloc[0]
        title = look.cut(f"{case.kind.capitalize()}, confidence {case.confidence:.2f}: {case.question}", room)
        figure.add_annotation(text=title, x=-0.5, y=line + 0.2, xanchor="left", showarrow=False, font_size=SMALL)
    scale = {"colorscale": [[0, "#f7f7f7"], [1, WRONG]], "colorbar": colour_bar(unit.capitalize())}
    return look.styled(
        figure,
        16 + 58 * count,
        wide=True,
        margin={"l": 4, "r": COLOUR_BAR, "t": 8, "b": 8},
        xaxis={"visible": False, "range": [-0.5, _TOKENS - 0.5]},
        yaxis={"visible": False, "range": [count, 0]},
        coloraxis=scale | ({"cmin": 0, "cmax": 1} if unit == "risk" else {}),
    )
