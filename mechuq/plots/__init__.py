"""Figures. Each function takes a run or a result, and returns a plotly Figure at its printed size.

All take the keywords of `Style`, such as `width` and `title`. Given several runs, most draw a panel for each.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mechuq.drawing.look import MODULE_COLOURS, Style
from mechuq.drawing.pages import coloured_answer, marked_answers, write_page
from mechuq.drawing.verdict import verdict_html, verdict_profile
from mechuq.explaining.view import explanation_html
from mechuq.flue.figure import similarity_figure
from mechuq.plots.comparison import cost_against_auroc, method_ranking, rejection_curves, reliability, transfer_maps
from mechuq.plots.dud import ablations, layer_auroc, quadrants, restoration_curves, token_cases
from mechuq.plots.flue import cosine_map, sweeps, token_correlation
from mechuq.plots.gains import added_value, claims, leads, learning_curves
from mechuq.plots.variants import dud_variants, noise_trial

if TYPE_CHECKING:
    from mechuq.dud.result import head_map, position_map, trace_figure
    from mechuq.patching.result import patch_figure

# The figures of one trace or sweep lie beside those results, whose import waits for torch.
_ON_FIRST_USE = dict.fromkeys(("head_map", "position_map", "trace_figure"), "dud") | {"patch_figure": "patching"}

__all__ = [
    "MODULE_COLOURS",
    "Style",
    "ablations",
    "added_value",
    "claims",
    "coloured_answer",
    "cosine_map",
    "cost_against_auroc",
    "dud_variants",
    "explanation_html",
    "head_map",
    "layer_auroc",
    "leads",
    "learning_curves",
    "marked_answers",
    "method_ranking",
    "noise_trial",
    "patch_figure",
    "position_map",
    "quadrants",
    "rejection_curves",
    "reliability",
    "restoration_curves",
    "similarity_figure",
    "sweeps",
    "token_cases",
    "token_correlation",
    "trace_figure",
    "transfer_maps",
    "verdict_html",
    "verdict_profile",
    "write_page",
]


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"mechuq.{_ON_FIRST_USE[name]}.result"), name)


def __dir__() -> list[str]:
    return __all__
