"""Every method's AUROC, ECE or PRR, by dataset and model (DUD, Tables 1, 6, 7 and 9; FLUE, Tables 1 and 2)."""

from collections.abc import Iterable

import pandas as pd
import plotly.graph_objects as go

from mechuq.errors import MechuqError, require_choice
from mechuq.evaluation import evaluate
from mechuq.evaluation.comparison import METRICS, on_the_same_examples
from mechuq.plots.style import GREY, all_plain, plain, series, styled, whiskers
from mechuq.store import Run


def method_ranking(runs: Run | Iterable[Run], metric: str = "auroc") -> go.Figure:
    """A point with its 95% interval for each method and run. A hollow one is from a subset of the examples."""
    require_choice("metric", metric, METRICS)
    return draw(numbers(evaluate(runs, progress=False), metric))


def numbers(metrics: pd.DataFrame, metric: str) -> pd.DataFrame:
    table = metrics[["run", "method", "subset", metric, f"{metric}_low", f"{metric}_high"]].dropna(subset=metric)
    if table.empty:
        raise MechuqError(f"No method has an {metric.upper()}: that needs both right and wrong answers.")
    return table


def draw(table: pd.DataFrame) -> go.Figure:
    [metric] = table.columns.intersection(METRICS)
    order = table.groupby("method")[metric].mean().sort_values(ascending=metric != "ece").index
    count, figure = table["run"].nunique(), go.Figure()
    for index, (name, rows) in enumerate(table.groupby("run", sort=False)):
        marker = series(index)
        figure.add_scatter(
            x=rows[metric],
            y=order.get_indexer(rows["method"]) + 0.7 * (0.5 - (index + 0.5) / count),
            name=plain(name),
            text=all_plain(rows["method"]),
            hovertemplate="%{text}: %{x:.3f}",
            mode="markers",
            marker=marker | {"size": 7, "symbol": [marker["symbol"] + "-open" * subset for subset in rows["subset"]]},
            error_x=whiskers(rows[metric], rows[f"{metric}_low"], rows[f"{metric}_high"]),
        )
    if metric == "auroc":
        figure.add_vline(0.5, line={"color": GREY, "dash": "dash", "width": 1})
    axis = {"tickvals": list(range(len(order))), "ticktext": all_plain(order), "zeroline": False}
    return styled(
        figure,
        height=100 + len(order) * (12 + 6 * count),
        showlegend=True,
        xaxis_title=metric.upper(),
        yaxis=axis | {"range": [-0.6, len(order) - 0.4]},
    )


def leading_methods(run: Run, methods: Iterable[str] | None, count: int = 5) -> list[str]:
    """The methods named, or else the best few by AUROC, since more curves than that cannot be told apart."""
    if methods is not None:
        return list(methods)
    table = evaluate(run, progress=False).dropna(subset="auroc")
    if table.empty:
        raise MechuqError("No method has an AUROC: that needs both right and wrong answers.")
    return on_the_same_examples(table).nlargest(count, "auroc")["method"].tolist()
