"""DUD's figures of a run: its Figures 2 to 4 and 6 to 9, and its Tables 3 and 4."""

from collections.abc import Iterable
from itertools import product
from typing import Unpack

import numpy as np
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
    WRONG,
    Look,
    Style,
    colour_bar,
    curve,
    interval_band,
    layer_axis,
    whiskers,
)
from mechuq.drawing.panels import SHADE, Panels, padded
from mechuq.errors import MechuqError, require_choice
from mechuq.evaluation.dud import GRADIENTS, by_quadrant, direction, dud_method, noise_ratio, papers_layers
from mechuq.evaluation.examples import CONFIDENT_ERROR, HESITANT_TRUTH
from mechuq.plots.style import (
    Rows,
    between,
    by_run,
    by_run_and_method,
    in_a_sentence,
    joined,
    listed,
    of_runs,
    run_name,
    share,
)
from mechuq.runs import Run
from mechuq.runs.results import as_sequences

ESTIMATE = "Change in log-probability"
_SCORES = {"restore": "Restoration score", "corrupt": "Noising score"}
_ANSWERS = {"right": (RIGHT, "solid"), "wrong": (WRONG, "3px,1.5px"), "all": (INK, "solid")}
_INSET = (6, 22)  # the middle layers that the paper enlarges
_FEWEST_FOR_A_BOX = 10
_COLOURS = {"attention only": MODULE_COLOURS["attention"], "MLP only": MODULE_COLOURS["mlp"]}
_TOKENS = 12


def restoration_curves(
    run: Run | Iterable[Run], method: str | None = None, statistic: str = "mean", **style: Unpack[Style]
) -> go.Figure:
    """The "mean" score at each layer with its standard error, or the "median", for right and for wrong answers.

    Attention and the MLP have a panel each, and another that enlarges the middle layers, as the paper's insets do.
    The gradient's estimates are far too large in the first tenth of the layers, which therefore do not set the scale.
    """
    require_choice("statistic", statistic, ("mean", "median"))
    return draw_restoration(of_runs(run, lambda one: restoration_table(one, method)), Look.of(**style), statistic)


def restoration_table(run: Run, method: str | None = None) -> pd.DataFrame:
    method = dud_method(run, method)
    way = direction(run, method)
    quantity = ESTIMATE if run.methods[method].kind in GRADIENTS else _SCORES[way]
    about = {"quantity": quantity, "noise_ratio": noise_ratio(run, method), "direction": way}
    return evaluation.restoration_curves(run, method).assign(**about)


def draw_restoration(table: pd.DataFrame, look: Look = DEFAULT, statistic: str = "mean") -> go.Figure:
    error = table["error"] if statistic == "mean" else 0
    table = table.assign(value=table[statistic], low=table[statistic] - error, high=table[statistic] + error)
    headings, parts = by_run_and_method(table, look)
    views = [(module, is_middle) for is_middle in (False, True) for module in MODULE_NAMES]
    titles = [MODULE_NAMES[module] + ", middle layers" * is_middle for module, is_middle in views]
    panels = Panels(look, titles * len(parts), 90, left=32, right=10, gap=38, own_y=True, headings=headings)
    units = []
    for panel, (part, (module, is_middle)) in enumerate(product(parts, views)):
        n_layers = part["layer"].max() + 1
        middle = papers_layers(*_INSET, n_layers)
        shown = part[(part["module"] == module) & (part["layer"].isin(middle) | (not is_middle))]
        for answers, rows in shown.groupby("answers"):
            colour, dash = _ANSWERS[answers]
            if statistic == "mean":
                panels.add(panel, **interval_band(rows["layer"], rows["low"], rows["high"], colour, 0.22))
            drawn = {
                "mode": "lines" if len(rows) > 1 else "markers",
                "line": {"color": colour, "width": 1.2, "dash": dash},
            }
            panels.add(panel, f"{answers.capitalize()} answers", x=rows["layer"], y=rows["value"], **drawn)
        ends = [middle[0] - 0.5, middle[-1] + 0.5]
        if is_middle:
            panels.xs[panel] = layer_axis(len(middle)) | {"range": ends, "showgrid": False}
        else:
            panels.xs[panel] = layer_axis(n_layers) | {"showgrid": False}
            panels.shade(panel, x0=ends[0], x1=ends[1])
        scale = shown[(shown["quantity"] != ESTIMATE) | (shown["layer"] >= n_layers // 10)]
        panels.ys[panel] = {"range": padded([0, *scale["low"], *scale["high"]]), "nticks": 5, "showgrid": False}
        units.append("" if panel % panels.across else part["quantity"].iloc[0])
    return panels.figure("Layer", units, 90)


def say_restoration(table: pd.DataFrame, look: Look) -> str:
    """Of the scores, if there are any, since the estimates are another quantity."""
    table = scores if len(scores := table[table["quantity"] != ESTIMATE]) else table
    ways = table["direction"].map({"restore": "restored", "corrupt": "noised"})
    negative = (table["mean"] < 0).groupby(ways, sort=False).mean()
    shares = [f"{part:.0%} of the points do when a module is {way}" for way, part in negative.items()]
    found = f"The paper's curves lie mostly below zero. Here {', and '.join(shares)}."
    right, wrong = (table[table["answers"] == kind] for kind in ("right", "wrong"))
    if len(both := right.merge(wrong, on=["run", "of", "module", "layer"])):
        apart = (both["mean_x"] - both["mean_y"]).abs() > 2 * (both["error_x"] ** 2 + both["error_y"] ** 2) ** 0.5
        found += f" Right and wrong answers are more than two standard errors apart at {apart.mean():.0%} of the sites,"
        found += " where chance would give about 5%."
    return found


def layer_auroc(run: Run | Iterable[Run], method: str | None = None, **style: Unpack[Style]) -> go.Figure:
    """How well each site's score alone finds wrong answers, with one standard deviation over the folds.

    The grey stretch is where chance alone puts the best of so many sites.
    """
    return draw_layers(of_runs(run, lambda one: evaluation.layer_auroc(one, method)), Look.of(**style))


def draw_layers(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    table = table.assign(low=table["auroc"] - table["spread"], high=table["auroc"] + table["spread"])
    headings, parts = by_run_and_method(table, look)
    panels = Panels(look, [*MODULE_NAMES.values()] * len(parts), 105, gap=14, headings=headings)
    for panel, (part, (module, colour)) in enumerate(product(parts, MODULE_COLOURS.items())):
        rows = part[part["module"] == module]
        panels.add(panel, **interval_band(rows["layer"], rows["low"], rows["high"], colour, 0.25))
        panels.add(panel, **curve(rows["layer"], rows["auroc"], {"color": colour, "size": 2.5}))
        if "chance_high" in rows:
            panels.shade(panel, y0=rows["chance_low"].iloc[0], y1=rows["chance_high"].iloc[0])
            key = {"color": GREY, "opacity": 2 * SHADE, "symbol": "square", "size": 11}
            panels.add(panel, "The best site by chance (95%)", x=[None], y=[None], mode="markers", marker=key)
        panels.guide(panel, y0=0.5, y1=0.5)
        panels.xs[panel] |= layer_axis(part["layer"].max() + 1) | {"showgrid": False}
    panels.share_y([0.5, *table.filter(["low", "high", "chance_high"]).to_numpy().flat], showgrid=False)
    return panels.figure("Layer", "AUROC", 130)


def say_layers(table: pd.DataFrame, look: Look) -> str:
    best = table.loc[table.groupby(["run", "of"], sort=False)["auroc"].idxmax()]
    found = f"The best site's AUROC is {between(best['auroc'])}."
    if (clear := best[best["auroc"] > best["chance_high"]]).empty:
        return f"{found} Chance could give as much."
    return f"{found} It is more than chance would give for {_cases(clear, look)}{' alone' * (len(clear) < len(best))}."


def _cases(table: pd.DataFrame, look: Look) -> str:
    """Such as "DUD on SQuAD (360M) and TriviaQA (1.7B)"."""
    runs = {
        of: [run_name(rows, look) for _, rows in own.groupby("run", sort=False)]
        for of, own in table.groupby("of", sort=False)
    }
    return joined(f"{in_a_sentence(of, look)} on {listed(names, look)}" for of, names in runs.items())


def quadrants(
    run: Run | Iterable[Run], method: str | None = None, layer: int | None = None, **style: Unpack[Style]
) -> go.Figure:
    """The error rate where neither module, one, or both deviate, and the confidence of those answers.

    Bars are 95% intervals. Fewer than ten answers are drawn as points, and not as a box.
    """
    return draw_quadrants(of_runs(run, lambda one: evaluation.quadrants(one, method, layer)), Look.of(**style))


def draw_quadrants(table: pd.DataFrame, look: Look = DEFAULT) -> go.Figure:
    headings, parts = by_run_and_method(table, look)
    panels = Panels(look, [""] * 2 * len(parts), 220, gap=62, most_across=2, own_y=True, headings=headings)
    x_titles = []
    for rates, examples in zip(range(0, 2 * len(parts), 2), parts, strict=True):
        summary = by_quadrant(examples)
        bars = whiskers(*(summary[f"error_rate{end}"] for end in ("", "_low", "_high"))) | {"width": 2}
        panels.add(rates, y=summary["error_rate"], error_y=bars, mode="markers", marker={"color": INK})
        panels.guide(rates, y0=examples["wrong"].mean(), y1=examples["wrong"].mean())
        _add_confidence(panels, rates + 1, examples, summary["quadrant"].tolist())
        counts = [f"{row.error_rate:.0%} of {row.n}" if row.n else "none" for row in summary.itertuples()]
        modules = [name.partition(" ")[2] for name in summary["quadrant"]]
        for panel, unders in ((rates, counts), (rates + 1, [name[:2] for name in summary["quadrant"]])):
            names = [f"{module}<br>{under}" for module, under in zip(modules, unders, strict=True)]
            panels.xs[panel] = {"tickvals": list(range(len(names))), "ticktext": names, "range": [-0.5, 3.5]}
            panels.xs[panel] |= {"zeroline": False, "showgrid": False}
            panels.ys[panel] = {"range": [0, 1.04], "tickvals": [0, 0.5, 1], "tickformat": ".0%", "showgrid": False}
            x_titles.append(f"Modules that deviate at layer {examples['layer'].iloc[0]}")
    return panels.figure(x_titles, ["Error rate", "Confidence"] * len(parts), 80, below=2 * LINE)


def _add_confidence(panels: Panels, panel: int, examples: pd.DataFrame, order: list[str]) -> None:
    panels.key_over(panel, {"Right answers": (RIGHT, "■"), "Wrong answers": (WRONG, "■")})
    for (quadrant, is_wrong), rows in examples.groupby(["quadrant", "wrong"], observed=True):
        x, colour = order.index(quadrant) + (0.2 if is_wrong else -0.2), WRONG if is_wrong else RIGHT
        drawn = {"y": rows["confidence"], "marker": {"color": colour, "size": 3}}
        if len(rows) < _FEWEST_FOR_A_BOX:
            panels.add(panel, x=x + 0.025 * (np.arange(len(rows)) - (len(rows) - 1) / 2), mode="markers", **drawn)
        else:
            panels.add(panel, type="box", x0=x, width=0.32, boxpoints=False, line={"width": 1}, **drawn)


def say_quadrants(table: pd.DataFrame, look: Look) -> str:
    cases = [by_quadrant(rows) for _, rows in table.groupby(["run", "of"])]
    rises = sum(case["error_rate_low"].iloc[-1] > case["error_rate_high"].iloc[0] for case in cases)
    return (
        "In the paper, the error rate rises from 17% where neither module deviates to 72% where both do. "
        f"Here it clearly rises in {share(rises, len(cases), 'case')}."
    )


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
