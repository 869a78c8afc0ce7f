"""Figures. Each function takes a run or a result, and returns a plotly Figure at its printed size.

All take the keywords of `Style`: `width`, `font` and `names`. Given several runs, most draw a panel for each.

A module with a figure of the report also has `draw`, which makes it from a DataFrame alone. That is how published
numbers are drawn again without their runs.
"""

from mechuq.drawing.look import Style
from mechuq.drawing.marked import marked_answers
from mechuq.drawing.pages import coloured_answer, write_page
from mechuq.drawing.style import MODULE_COLOURS
from mechuq.dud.result import head_map, position_map, trace_figure
from mechuq.explaining.view import explanation_html
from mechuq.flue.figure import similarity_figure
from mechuq.patching.result import patch_figure
from mechuq.plots.ablation import ablations
from mechuq.plots.agreement import token_correlation
from mechuq.plots.calibration import reliability
from mechuq.plots.cases import token_cases
from mechuq.plots.claim import claims
from mechuq.plots.cost import cost_against_auroc
from mechuq.plots.gain import added_value, leads
from mechuq.plots.layers import layer_auroc
from mechuq.plots.learning import learning_curves
from mechuq.plots.noise import noise_trial
from mechuq.plots.quadrant import quadrants
from mechuq.plots.ranking import method_ranking
from mechuq.plots.rejection import rejection_curves
from mechuq.plots.restoration import restoration_curves
from mechuq.plots.similarity import cosine_map
from mechuq.plots.sweep import sweeps
from mechuq.plots.transfer_grid import transfer_maps

__all__ = [
    "MODULE_COLOURS",
    "Style",
    "ablations",
    "added_value",
    "claims",
    "coloured_answer",
    "cosine_map",
    "cost_against_auroc",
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
    "write_page",
]
