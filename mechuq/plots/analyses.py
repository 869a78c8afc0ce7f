"""Every analysis of a report, declared once: when it applies, its table, how it is drawn, and its captions.

An entry of `ANALYSES` is measured for each run, shown on the page, exported, published and redrawn.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from mechuq import evaluation
from mechuq.drawing.look import Look
from mechuq.evaluation.comparison import by_method
from mechuq.evaluation.dud import DUD_KINDS, by_quadrant, of_each_direction, peaks
from mechuq.evaluation.examples import label_rows, score_rows
from mechuq.evaluation.flue import FLUE_KINDS
from mechuq.evaluation.gains import LEADING_KINDS, added_methods, curve_methods
from mechuq.evaluation.paper_claims import claims_under_both_labels
from mechuq.evaluation.robustness import quick_label_rules
from mechuq.evaluation.variants import noise_methods
from mechuq.plots import comparison, dud, flue, gains, numbers, variants
from mechuq.plots.numbers import Numbers
from mechuq.runs import Run

Draw = Callable[[pd.DataFrame, Look], go.Figure]
MOST_PANELS = 8
MEANINGS = {
    "auroc": "AUROC is the chance that a wrong answer scores above a right one, so 0.5 is guessing.",
    "ece": "ECE is the mean gap between predicted and real accuracy. Lower is better.",
    "prr": "PRR is the gain from rejecting high scores: 0 for a random order, 1 for the best.",
}
INTERVALS = "Bars are 95% intervals, and hollow points are from a subset of the answers."
_CURVES = (
    "Each curve is the mean effect of patching one module at each layer, and its band is a standard error. The shaded "
    "middle layers are enlarged, as in the paper."
)
_LAYERS = (
    "Each site's score is taken alone, and its band is one standard deviation over the folds. Chance alone puts the "
    "best of so many sites in the grey range."
)
_QUADRANTS = (
    "A module deviates when its score is further from zero than in three quarters of right answers. Bars are 95% "
    "intervals, and the dashed line is the error rate of all answers. Fewer than ten answers are drawn as points, and "
    "not as a box."
)
_COSINE = (
    "The map shows how alike the layers' states are at the answer's positions, and the box is the block that FLUE "
    "mixes. Where it was counted, the curve shows how often a layer's likeliest token is the model's own."
)
_VARIANTS = (
    "The paper has mostly negative scores, an early valley in attention, a late one in the MLP, and wrong answers "
    "deeper than right ones. Its best sites reach an AUROC of 0.60 to 0.86, and its probes 0.79 to 0.95, on models of "
    "3B and more. Intervals are 95%."
)


@dataclass(frozen=True)
class View:
    """One run's figure, or without `draw` its table.

    Attributes:
        name: That of its files. It and the title may use `{of}`, the method.
        caption: It may use `{first}`, the table's first row.
        shape: What is done to the stored table before it is shown.
    """

    name: str
    title: str
    caption: str
    draw: Draw | None = None
    shape: Callable[[pd.DataFrame], pd.DataFrame] = pd.DataFrame.copy


@dataclass(frozen=True)
class Summary:
    """A figure with a panel for each run, or without `draw` a table of all runs. A published folder opens with these.

    Attributes:
        say: What the numbers show, in sentences that go before the caption.
        rows: Picks the rows to show.
        room: The most runs that the figure holds.
        heading: That under which a figure is published.
    """

    name: str
    title: str
    caption: str
    draw: Draw | None = None
    say: Callable[[pd.DataFrame, Look], str] | None = None
    rows: Callable[[Numbers, str], pd.DataFrame] = Numbers.table
    room: int = MOST_PANELS
    heading: str = "Comparisons"


_of_a_paper = partial(Summary, room=16, heading="The papers' figures")


@dataclass(frozen=True)
class Analysis:
    """A table that is measured for each run, and what is shown of it.

    Attributes:
        name: That of its file among the published numbers.
        table: Makes it from a run. It must hold no text of a dataset. None if it is made elsewhere.
        applies: Whether a run has what it needs. With `per_method`, the methods that it is made for.
        per_method: Whether `table` takes a method too, which is stored in the column `of`.
    """

    name: str
    table: Callable[..., pd.DataFrame] | None
    shown: Sequence[View | Summary] = ()
    applies: Callable[[Run], Any] = lambda run: True
    per_method: bool = False
    needs_labels: bool = True


def _and_table(figure: View) -> list[View]:
    return [figure, replace(figure, draw=None)]


def _duds(run: Run) -> list[str]:
    return run.of_kind(*DUD_KINDS)


def _flues(run: Run) -> list[str]:
    return run.of_kind(*FLUE_KINDS)


# fmt: off
ANALYSES = [
    Analysis("restoration", dud.restoration_table, applies=_duds, per_method=True, needs_labels=False, shown=[
        View("{of}-restoration", "Restoration curves: {of}",
             _CURVES + " The noise is {first.noise_ratio:.2g} times the embeddings' spread.", dud.draw_restoration),
        _of_a_paper("restoration", "DUD's restoration curves", _CURVES,
                    dud.draw_restoration, dud.say_restoration, numbers.duds_of_each_model),
    ]),
    Analysis("layers", evaluation.layer_auroc, applies=_duds, per_method=True, shown=[
        View("{of}-layer-auroc", "AUROC by layer: {of}", _LAYERS, dud.draw_layers),
        View("{of}-peaks", "Peak layers: {of}",
             "Each module's best site is the best of many, so compare it with the range that chance gives.",
             shape=peaks),
        _of_a_paper("layer-auroc", "AUROC of each layer's score", _LAYERS,
                    dud.draw_layers, dud.say_layers, numbers.duds_of_each_model),
    ]),
    Analysis("quadrants", evaluation.quadrants, applies=of_each_direction, per_method=True, shown=[
        View("{of}-quadrants", "Quadrants: {of}", _QUADRANTS, dud.draw_quadrants),
        View("{of}-quadrants", "Quadrants: {of}", "Confidence is the mean token probability.", shape=by_quadrant),
        _of_a_paper("quadrants", "Error rate and confidence in DUD's quadrants", _QUADRANTS,
                    dud.draw_quadrants, dud.say_quadrants, numbers.duds_of_each_model),
    ]),
    Analysis("cosine", evaluation.layer_similarity, applies=_flues, needs_labels=False, shown=[
        View("flue-cosine", "Similarity of the layers", _COSINE, flue.draw_cosine),
        _of_a_paper("cosine", "FLUE's cosine maps", _COSINE, flue.draw_cosine, flue.say_cosine, numbers.of_each_model),
    ]),
    Analysis("variants", evaluation.dud_variants, applies=_duds, shown=[
        *_and_table(View("dud-variants", "DUD beside the paper's picture", _VARIANTS, variants.draw_variants)),
        _of_a_paper("dud-variants", "DUD's variants beside the paper's picture", _VARIANTS,
                    variants.draw_variants, variants.say_variants, numbers.of_several_duds, room=3),
        Summary("dud-variants", "DUD's variants beside the paper's picture",
                "A valley is a module's mean score there, less its mean in the middle layers."),
    ]),
    Analysis("metrics", partial(evaluation.evaluate, progress=False), needs_labels=False, shown=[
        Summary("auroc", "AUROC of each method",
                f"{MEANINGS['auroc']} {INTERVALS} Neither those nor the controls count as the best.",
                comparison.draw_ranking, comparison.say_ranking, numbers.with_auroc, room=12),
        Summary("auroc-by-run", "AUROC by method and run",
                "A costly method may be judged on a subset of a run's answers.",
                comparison.draw_overview, comparison.say_overview, numbers.with_auroc_in_several, room=16),
        Summary("metrics", "Metrics", "This has the AUROC, ECE, PRR and time of every method on every run."),
    ]),
    Analysis("leads", evaluation.leads,
             applies=lambda run: run.of_kind(*LEADING_KINDS) and len(run.methods) > 1, shown=[
        *_and_table(View("leads", "Lead over each method",
                         "Each difference in AUROC is paired, on the answers that both methods scored, and has its "
                         "95% interval.", gains.draw_leads)),
        Summary("leads", "Lead over each method",
                f"Differences are paired, on the answers that both methods scored. {INTERVALS}",
                gains.draw_leads, gains.say_leads),
        Summary("leads", "Lead over each method", "Each difference in AUROC is paired."),
    ]),
    Analysis("learning-curves", evaluation.learning_curves, applies=curve_methods, shown=[
        *_and_table(View("learning-curves", "AUROC by the number of labels",
                         "Each fold's probe learns from so many of its training answers.",
                         gains.draw_learning)),
        Summary("learning-curves", "AUROC by the number of labels",
                "The band is the first method's 95% interval.",
                gains.draw_learning, gains.say_learning, numbers.with_curve, room=12),
        Summary("learning-curves", "AUROC by the number of labels",
                "The difference is the paired lead over sequence probability."),
    ]),
    Analysis("metrics", None, shown=[
        View("cost", "Cost against AUROC",
             "Times include the answer's generation, and all other shared work that a method needs.",
             comparison.draw_cost),
        Summary("cost", "Cost against AUROC",
                f"Times include the answer's generation, and the cheapest method is at the top. {INTERVALS}",
                comparison.draw_cost, comparison.say_cost, numbers.with_time, room=2),
    ]),
    Analysis("reliability", evaluation.reliability, shown=[
        View("reliability", "Reliability", "The best methods' predicted accuracy is set against the real one.",
             comparison.draw_reliability),
    ]),
    Analysis("rejection", evaluation.rejection_curves, shown=[
        View("rejection", "Accuracy after rejection", "The answers with the highest scores are rejected first.",
             comparison.draw_rejection),
        Summary("rejection", "Accuracy after rejection", "The dotted line is the best possible order.",
                comparison.draw_rejection, comparison.say_rejection, numbers.without_noise_trial, room=4),
    ]),
    Analysis("transfer", None, shown=[
        Summary("transfer-1", "AUROC of probes trained on another run",
                "These are the probes that carry over best. The diagonal is cross-validated.",
                comparison.draw_transfer, comparison.say_transfer, numbers.carried_best, room=16),
    ]),
    Analysis("added-value", evaluation.added_value, applies=added_methods, shown=[
        *_and_table(View("added-value", "AUROC added to the likelihoods",
                         "One regression reads the token likelihoods, with and without a method's features. The "
                         "difference is paired.", gains.draw_added)),
        Summary("added-value", "AUROC added to the likelihoods",
                f"A regression reads the token likelihoods, with and without a method's features. {INTERVALS}",
                gains.draw_added, gains.say_added, numbers.without_noise_trial, room=24),
        Summary("added-value", "AUROC added to the likelihoods",
                "A regression reads the likelihoods alone, and then with each method's features."),
    ]),
    Analysis("noise", evaluation.noise_trial, applies=noise_methods, shown=[
        *_and_table(View("noise", "DUD's AUROC by the strength of its noise",
                         "The probe reads DUD's scores, or the same before their division by the total effect. The "
                         "total effect alone needs no probe. Intervals are 95%.", variants.draw_noise)),
        Summary("noise", "DUD's AUROC by the strength of its noise", "Bars are 95% intervals.",
                variants.draw_noise, variants.say_noise),
        Summary("noise", "DUD's AUROC by the strength of its noise",
                "The difference is the paired change from the method's own features."),
    ]),
    Analysis("ablations", partial(evaluation.ablations, progress=False),
             applies=of_each_direction, per_method=True, shown=[
        *_and_table(View("{of}-ablations", "Ablations: {of}",
                         "This is the paired change in the probe's AUROC when it loses features, with its 95% "
                         "interval.", dud.draw_ablations)),
    ]),
    Analysis("token-pairs", flue.agreement_table, applies=_flues, needs_labels=False, shown=[
        View("flue-correlation", "FLUE against length normalisation",
             "Each token's uncertainty is set against the entropy of the model's own distribution there.",
             flue.draw_agreement),
    ]),
    Analysis("dropout-pairs", lambda run: flue.agreement_table(run, other=run.of_kind("mc_dropout")[0]),
             applies=lambda run: _flues(run) and run.of_kind("mc_dropout"), needs_labels=False, shown=[
        View("flue-dropout", "FLUE against MC dropout",
             "Each token's uncertainty is set against the entropy of the mean distribution under dropout.",
             flue.draw_agreement),
    ]),
    Analysis("correlations", evaluation.token_agreement, applies=_flues, needs_labels=False, shown=[
        View("flue-correlation", "Token agreement",
             "FLUE's token uncertainty is correlated with the others' over all tokens."),
    ]),
    Analysis("sweeps", evaluation.sweeps,
             applies=lambda run: _flues(run) and run.has_array(_flues(run)[0], "by_size"), shown=[
        *_and_table(View("flue-sweeps", "FLUE by the numbers of layers and samples",
                         "The score is the mean token uncertainty, calibrated on the training fold.",
                         flue.draw_sweeps)),
    ]),
    Analysis("spans", evaluation.spans,
             applies=lambda run: run.answers["spans"].notna().any(), needs_labels=False, shown=[
        View("spans", "Finding the wrong words",
             "Methods are judged against the labelled spans, with folds and 95% intervals by source."),
    ]),
    Analysis("heads", lambda run: evaluation.telling_heads(run).head(10),
             applies=lambda run: run.of_kind("head_ablation"), shown=[
        View("heads", "Heads that tell right from wrong",
             "These are the ten heads whose exact effect alone has the best AUROC. The intervals hold for all heads "
             "at once."),
    ]),
    Analysis("label-rules", quick_label_rules, shown=[
        View("label-rules", "AUROC under other label rules",
             "The probes are trained again under each definition of a right answer. The slowest are not, and have a "
             "dash.",
             shape=partial(by_method, column="label", metric="auroc")),
    ]),
    Analysis("claims", claims_under_both_labels, shown=[
        Summary("claims", "The papers' claims",
                "A claim holds if its whole 95% interval lies on the shaded side.",
                gains.draw_claims, gains.say_claims, numbers.with_transfer_claims, room=24),
        Summary("claims", "The papers' claims", "Each row names the label rule that it is under.",
                rows=numbers.with_transfer_claims),
    ]),
    Analysis("scores", score_rows),
    Analysis("labels", label_rows, applies=lambda run: run.stored_labels()),
]
# fmt: on
