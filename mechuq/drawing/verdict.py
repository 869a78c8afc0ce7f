"""The figure and the notebook view of a `mechuq.Verdict`, which lies above this part and so goes untyped."""

import html
from typing import Any, Unpack

import pandas as pd
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb

from mechuq.drawing.look import MODULE_COLOURS, MODULE_NAMES, Look, Style, interval_band
from mechuq.drawing.pages import coloured_answer, folded_table, marked_answers
from mechuq.drawing.panels import Panels
from mechuq.errors import MechuqError

_DARKEST, _FURTHEST = 4, 3


def verdict_profile(verdict: Any, **style: Unpack[Style]) -> go.Figure:
    """DUD's score at each layer, over the typical one: the median and spread of right answers."""
    if verdict.deviations is None:
        raise MechuqError("Only DUD's verdict on an answer that is not empty has a profile.")
    panels = Panels(Look.of(**style), [""], left=32)
    for module, sites in verdict.deviations.sort_values("layer").groupby("module"):
        colour, name, layers = MODULE_COLOURS[module], MODULE_NAMES[module], sites["layer"]
        typical, dotted = sites["typical"], {"color": colour, "dash": "2px,2px", "width": 1.2}
        panels.add(0, **interval_band(layers, typical - sites["spread"], typical + sites["spread"], colour))
        panels.add(0, name, x=layers, y=sites["score"], mode="lines", line={"color": colour})
        panels.add(0, f"{name}, typical", x=layers, y=typical, mode="lines", line=dotted)
    return panels.figure("Layer", "Score")


def verdict_html(verdict: Any) -> str:
    """A verdict as HTML, which needs nothing from the network."""
    decision = "" if verdict.keep is None else ": keep" if verdict.keep else ": abstain"
    if verdict.sentence_offsets or verdict.risk is None:
        notes = [f"The detector says{decision}."] if decision else []
        return marked_answers([verdict.to_dict()], [verdict.source], notes=notes)
    parts = [f"<p><b>Risk {verdict.risk:.2f}{decision}</b> ({html.escape(str(verdict.method))})</p>"]
    if verdict.token_risk is None:
        parts.append(coloured_answer([verdict.answer or "(empty answer)"], [verdict.risk], "The answer's risk"))
    else:
        parts.append(coloured_answer(verdict.tokens, verdict.token_risk.tolist(), "The risk at each token"))
    if verdict.deviations is not None:
        furthest = ", ".join(
            f"{MODULE_NAMES[site.module]} {site.layer} ({site.deviation:+.1f})"
            for site in verdict.deviations.head(_FURTHEST).itertuples()
        )
        caption = f"{verdict.quadrant}. Furthest from right answers, in units of their spread: {furthest}"
        parts.append(f"{_strip(verdict.deviations)}<small>{caption}</small>")
        sites = verdict.deviations.assign(module=verdict.deviations["module"].map(MODULE_NAMES))
        parts.append(folded_table("Scores", sites[["module", "layer", "score", "typical", "deviation"]]))
    parts += [f"<p>Warning: {html.escape(warning)}</p>" for warning in verdict.warnings]
    return "".join(parts)


def _strip(deviations: pd.DataFrame) -> str:
    """A row per module and a cell per layer, darker where the score is further from those of right answers."""
    rows = []
    for module, sites in deviations.sort_values("layer").groupby("module"):
        colour = ",".join(map(str, hex_to_rgb(MODULE_COLOURS[module])))
        cells = "".join(
            f'<span title="{site.score:.3f}, against {site.typical:.3f}" style="flex:1 0 1.5em;text-align:center;'
            f'background:rgba({colour},{0.8 * min(1, abs(site.deviation) / _DARKEST):.2f})">{site.layer}</span>'
            for site in sites.itertuples()
        )
        label = f'<span style="flex:0 0 5em">{MODULE_NAMES[module]}</span>'
        rows.append(f'<div style="display:flex;gap:1px;line-height:2">{label}{cells}</div>')
    return f'<div style="max-width:70em;overflow-x:auto;margin-top:1em;font-size:0.8em">{"".join(rows)}</div>'
