"""DUD's figures of a run: its Figures 2 to 4 and 6 to 9, its Tables 3 and 4, and a trial of its noise."""

from collections.abc import Iterable
from typing import Unpack

import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.drawing.look import (
    COLOUR_BAR,
    DEFAULT,
    GREY,
    INK,
    LINE,
    MODULE_COLOURS,
    MODULE_NAMES,
    RIGHT,
    SMALL,
    SYMBOLS,
    WRONG,
    Look,
    Style,
    colour_bar,
    curve,
    interval_band,
    layer_axis,
    series_of,
    whiskers,
)
from mechuq.drawing.panels import Panels, padded
from mechuq.errors import MechuqError, require_choice
from mechuq.evaluation.dud import by_quadrant, dud_method
from mechuq.evaluation.examples import CONFIDENT_ERROR, HESITANT_TRUTH
from mechuq.plots.style import Rows, by_run, of_runs, span
from mechuq.runs import Run
from mechuq.runs.results import as_sequences

_ESTIMATE = "Change in log-probability"
_COLOURS = {"attention only": MODULE_COLOURS["attention"], "MLP only": MODULE_COLOURS["mlp"]}
_TOKENS = 12


def restoration_curves(
    run: Run | Iterable[Run], method: str | None = None, statistic: str = "mean", **style: Unpack[Style]
) -> go.Figure:
    """The "mean" score at each layer with its standard error, or the "median".

    Layer 0's MLP gives back most of what the noise took, so it does not set the scale, and its value is written over
    the panel. The same goes for the first tenth of the layers in the gradient's estimates.
    """
    require_choice("statistic", statistic, ("mean", "median"))
    return draw_restoration(of_runs(run, lambda one: restoration_table(one, method)), Look.of(**style), statistic)


def restoration_table(run: Run, method: str | None = None) -> pd.DataFrame:
    stored = run.methods[dud_method(run, method)]
    quantity = _ESTIMATE if stored.kind == "dud_gradient" else "Restoration score"
    ratio = float(stored.prepared["noise_ratio"])
    return evaluation.restoration_curves(run, method).assign(quantity=quantity, noise_ratio=ratio)


def draw_restoration(table: pd.DataFrame, look: Look = DEFAULT, statistic: str = "mean") -> go.Figure:
    error = table["error"] if statistic == "mean" else 0
    table = table.assign(value=table[statistic], low=table[statistic] - error, high=table[statistic] + error)
    scale = [0, *table.loc[~_is_outsized(table), ["low", "high"]].to_numpy().flat]
    titles, parts = by_run(table, look)
    titles = [f"{title}\n{_off_scale(part, *padded(scale))}".strip() for title, part in zip(titles, parts, strict=True)]
    panels = Panels(look, titles, left=32)
    for panel, part in enumerate(parts):
        for (module, answers), rows in part.groupby(["module", "answers"]):
            colour = MODULE_COLOURS[module]
            if statistic == "mean":
                panels.add(panel, **interval_band(rows["layer"], rows["low"], rows["high"], colour))
            line = {"color": colour, "width": 1.3, "dash": "2px,2px" if answers == "wrong" else "solid"}
            name = MODULE_NAMES[module] + ("" if answers == "all" else f", {answers}")
            panels.add(panel, name, x=rows["layer"], y=rows["value"], mode="lines", line=line)
        panels.xs[panel] |= layer_axis(part["layer"].max() + 1) | {"showgrid": False}
    panels.share_y(scale, showgrid=False)
    return panels.figure("Layer", " or ".join(table["quantity"].unique()), max(140, min(240, 0.7 * panels.panel_width)))


def _is_outsized(table: pd.DataFrame) -> pd.Series:
    is_early_estimate = (table["quantity"] == _ESTIMATE) & (table["layer"] < table["layer"].max() // 10)
    return is_early_estimate | ((table["module"] == "mlp") & (table["layer"] == 0))


def _off_scale(table: pd.DataFrame, low: float, high: float) -> str:
    outside = table[~table["value"].between(low, high)]
    if outside.empty:
        return ""
    is_mlp = ((outside["module"] == "mlp") & (outside["layer"] == 0)).all()
    furthest = max(outside["value"], key=abs)
    return f"{'MLP 0 reaches' if is_mlp else 'Early layers reach'} {furthest:.2f}"


def say_restoration(table: pd.DataFrame, look: Look) -> str:
    is_first = (table["module"] == "mlp") & (table["layer"] == 0)
    found = f"Layer 0's MLP has a mean of {span(table['mean'][is_first])}, and all other sites of "
    found += f"{span(table['mean'][~is_first])}."
    right, wrong = (table[table["answers"] == kind] for kind in ("right", "wrong"))
    if len(both := right.merge(wrong, on=["run", "module", "layer"])):
        apart = (both["mean_x"] - both["mean_y"]).abs() > 2 * (both["error_x"] ** 2 + both["error_y"] ** 2) ** 0.5
        found += f" Right and wrong answers differ by over two standard errors at {apart.mean():.0%} of the sites."
    return found


def layer_auroc(run: Run | Iterable[Run], method: str | None = None, **style: Unpack[Style]) -> go.Figure:
    """How well each site's score alone finds wrong answers. The band is one standard deviation over the folds."""
    return draw_layers(of_runs(run, lambda one: evaluation.layer_auroc(one, method)), Look.of(**style))


def draw_layers(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    table = table.assign(low=table["auroc"] - table["spread"], high=table["auroc"] + table["spread"])
    titles, parts = by_run(table, look)
    panels = Panels(look, titles)
    for panel, part in enumerate(parts):
        for symbol, (module, rows) in zip(SYMBOLS, part.groupby("module"), strict=False):
            marker = {"color": MODULE_COLOURS[module], "symbol": symbol, "size": 3}
            panels.add(panel, **interval_band(rows["layer"], rows["low"], rows["high"], MODULE_COLOURS[module]))
            panels.add(panel, MODULE_NAMES[module], **curve(rows["layer"], rows["auroc"], marker))
        panels.guide(panel, y0=0.5, y1=0.5)
        panels.xs[panel] |= layer_axis(part["layer"].max() + 1)
    panels.share_y([0.5, *table["low"], *table["high"]])
    return panels.figure("Layer", "AUROC")


def say_layers(table: pd.DataFrame, look: Look) -> str:
    by_run = table.groupby("run")["auroc"]
    return (
        f"The median site of a run has an AUROC of {span(by_run.median())}. Its best has {span(by_run.max())}, "
        "which flatters it, as the best of many."
    )


def quadrants(run: Run, method: str | None = None, layer: int | None = None, **style: Unpack[Style]) -> go.Figure:
    """Above, the error rate where neither module, one, or both deviate. Below, the confidence of those answers."""
    return draw_quadrants(evaluation.quadrants(run, method, layer), Look.of(**style))


def draw_quadrants(examples: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    summary, panels = by_quadrant(examples), Panels(look, ["", ""], most_across=1)
    places = {quadrant: place for place, quadrant in enumerate(summary["quadrant"])}
    rates = {"texttemplate": "%{y:.0%}", "textposition": "outside", "textfont": {"size": SMALL}, "cliponaxis": False}
    panels.add(0, type="bar", x=list(places.values()), y=summary["error_rate"], marker={"color": GREY}, **rates)
    for name, colour, rows in (("Right", RIGHT, ~examples["wrong"]), ("Wrong", WRONG, examples["wrong"])):
        x, y = [places[quadrant] for quadrant in examples["quadrant"][rows]], examples["confidence"][rows]
        panels.add(1, name, type="box", x=x, y=y, marker={"color": colour, "size": 2.5}, line={"width": 1})
    names = [quadrant.replace(" ", "<br>") for quadrant in places]
    counted = [f"{row.quadrant[:2]}<br>n={row.n}" for row in summary.itertuples()]
    for axis, texts in zip(panels.xs, (names, counted), strict=True):
        axis |= {"tickvals": list(places.values()), "ticktext": texts, "range": [-0.5, 3.5], "zeroline": False}
        axis |= {"showgrid": False}
    panels.ys[0] |= {"tickformat": ".0%", "range": [0, 1.2], "tickvals": [0, 0.5, 1]}
    panels.ys[1] |= {"range": [0, 1.02], "tickvals": [0, 0.5, 1]}
    x_titles = [f"Modules that deviate at layer {examples['layer'].iloc[0]}", "Quadrant"]
    return panels.figure(x_titles, ["Error rate", "Confidence"], 85, below=2 * LINE, boxmode="group")


def ablations(run: Run | Iterable[Run], method: str | None = None, **style: Unpack[Style]) -> go.Figure:
    """The paired change in AUROC, with its 95% interval."""
    return draw_ablations(of_runs(run, lambda one: evaluation.ablations(one, method, progress=False)), Look.of(**style))


def draw_ablations(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    titles, parts = by_run(table, look)
    order = table["features"].unique().tolist()[1:]
    panels = Rows(look, titles, order, [order] * len(parts), pitch=15)
    for panel, part in enumerate(parts):
        for colour, rows in part.iloc[1:].groupby(part["features"].map(_COLOURS).fillna(INK)):
            panels.points(panel, rows, ["features", "change", "low", "high"], colour)
        panels.guide(panel, x0=0, x1=0)
        panels.xs[panel]["range"] = padded(table[["change", "low", "high"]])
    return panels.drawn([f"Change from an AUROC of {part['auroc'].iloc[0]:.2f}" for part in parts], "Features")


def noise_trial(run: Run | Iterable[Run], **style: Unpack[Style]) -> go.Figure:
    """With and without the division by the total effect, and for that effect alone. Bars are 95% intervals."""
    return draw_noise(of_runs(run, evaluation.noise_trial), Look.of(**style))


def draw_noise(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    titles, parts = by_run(table, look)
    panels, markers = Panels(look, titles, narrowest=150), series_of(table["features"])
    for panel, part in enumerate(parts):
        # The levels stand at equal steps, since one of them may be 0.
        levels = sorted(part["noise_ratio"].unique())
        for index, (features, rows) in enumerate(part.groupby("features", sort=False)):
            steps = rows["noise_ratio"].map(levels.index) + 0.06 * (index - 1)
            bars = whiskers(rows["auroc"], rows["auroc_low"], rows["auroc_high"])
            panels.add(panel, features.capitalize(), **curve(steps, rows["auroc"], markers[features]), error_y=bars)
        panels.guide(panel, y0=0.5, y1=0.5)
        ticks = {"tickvals": list(range(len(levels))), "ticktext": [f"{level:.3g}" for level in levels]}
        panels.xs[panel] |= ticks | {"range": [-0.3, len(levels) - 0.7], "zeroline": False, "showgrid": False}
    panels.share_y([0.5, *table[["auroc", "auroc_low", "auroc_high"]].to_numpy().flat])
    return panels.figure("Noise, in multiples of the embeddings' spread", "AUROC")


def say_noise(table: pd.DataFrame, look: Look) -> str:
    sentences = []
    for run, own in table.groupby("run", sort=False):
        levels = ", ".join(f"{ratio:.3g}" for ratio in own["noise_ratio"].unique())
        values = [
            f"{', '.join(f'{value:.2f}' for value in rows['auroc'])} ({features})"
            for features, rows in own.groupby("features", sort=False)
        ]
        sentences.append(f"On {look.name(run)}, at {levels} times the spread, AUROC is {'; '.join(values)}.")
    return " ".join(sentences)


def token_cases(run: Run, method: str = "dud", count: int = 2, **style: Unpack[Style]) -> go.Figure:
    """The most confident errors and the most hesitant truths, with a method's value on each of their first tokens."""
    return draw_cases(cases_table(run, method, count), Look.of(**style))


def cases_table(run: Run, method: str = "dud", count: int = 2) -> pd.DataFrame:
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


def draw_cases(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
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
