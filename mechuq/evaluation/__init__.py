"""Analyses of runs. Each takes runs and returns a DataFrame, and none needs the language model."""

from mechuq.evaluation.comparison import across_models, compare, evaluate
from mechuq.evaluation.dud import (
    ablations,
    layer_auroc,
    peak_layers,
    quadrant_summary,
    quadrants,
    restoration_curves,
)
from mechuq.evaluation.examples import example_table, score_table, token_values
from mechuq.evaluation.flue import layer_similarity, sweeps, token_agreement, token_pairs
from mechuq.evaluation.gains import added_value, leads, learning_curves
from mechuq.evaluation.heldout import fold_numbers, held_out
from mechuq.evaluation.intervals import ece_interval
from mechuq.evaluation.interventions import changes, telling_heads
from mechuq.evaluation.paper_claims import claims
from mechuq.evaluation.risks import rejection_curves, reliability
from mechuq.evaluation.robustness import label_rules, transfer
from mechuq.evaluation.span_metrics import spans
from mechuq.evaluation.variants import dud_variants, noise_trial

__all__ = [
    "ablations",
    "across_models",
    "added_value",
    "changes",
    "claims",
    "compare",
    "dud_variants",
    "ece_interval",
    "evaluate",
    "example_table",
    "fold_numbers",
    "held_out",
    "label_rules",
    "layer_auroc",
    "layer_similarity",
    "leads",
    "learning_curves",
    "noise_trial",
    "peak_layers",
    "quadrant_summary",
    "quadrants",
    "rejection_curves",
    "reliability",
    "restoration_curves",
    "score_table",
    "spans",
    "sweeps",
    "telling_heads",
    "token_agreement",
    "token_pairs",
    "token_values",
    "transfer",
]
