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
from mechuq.evaluation import span_metrics
from mechuq.evaluation.comparison import by_method
from mechuq.evaluation.dud import DUD_KINDS, by_quadrant, noise_methods, peaks
from mechuq.evaluation.examples import label_rows, score_rows
from mechuq.evaluation.flue import FLUE_KINDS
from mechuq.evaluation.gains import LEADING_KINDS, added_methods, curve_methods
from mechuq.evaluation.paper_claims import claims_under_both_labels
from mechuq.evaluation.robustness import quick_label_rules
from mechuq.plots import comparison, dud, flue, gains, numbers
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
    """

    name: str
    title: str
    caption: str
    draw: Draw | None = None
    say: Callable[[pd.DataFrame, Look], str] | None = None
    rows: Callable[[Numbers, str], pd.DataFrame] = Numbers.table
    room: int = MOST_PANELS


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


def _with_intervals(table: pd.DataFrame) -> pd.DataFrame:
    cells = {
        name.replace("_", " "): table[[name, f"{name}_low", f"{name}_high"]].apply(
            lambda row: "{:.2f} ({:.2f} to {:.2f})".format(*row), axis=1
        )
        for name in span_metrics.METRICS
    }
    return table[["method", "n"]].assign(**cells)


# fmt: off
ANALYSES = [
    Analysis("metrics", partial(evaluation.evaluate, progress=False), needs_labels=False, shown=[
        Summary("auroc", "Which method finds wrong answers?",
                f"{MEANINGS['auroc']} {INTERVALS} Those, and the controls, cannot come first.",
                comparison.draw_ranking, comparison.say_ranking, numbers.with_auroc),
        Summary("auroc-by-run", "Every method on every run",
                "A costly method may be judged on a subset of a run's answers.",
                comparison.draw_overview, comparison.say_overview, numbers.with_auroc_in_several, room=16),
        Summary("metrics", "Metrics", "AUROC, ECE, PRR and seconds of every run and method."),
    ]),
    Analysis("leads", evaluation.leads,
             applies=lambda run: run.of_kind(*LEADING_KINDS) and len(run.methods) > 1, shown=[
        *_and_table(View("leads", "Lead over each method",
                         "The paired difference in AUROC, on the answers that both methods scored, with its 95% "
                         "interval.", gains.draw_leads)),
        Summary("leads", "The lead over each method",
                f"Differences are paired, on the answers that both methods scored. {INTERVALS}",
                gains.draw_leads, gains.say_leads),
        Summary("leads", "Leads", "The paired lead over each other method."),
    ]),
    Analysis("learning-curves", evaluation.learning_curves, applies=curve_methods, shown=[
        *_and_table(View("learning-curves", "Would more labels help?",
                         "AUROC against the number of labels that each fold's probe learns from.",
                         gains.draw_learning)),
        Summary("learning-curves", "Would more labels help?", "The band is the first method's 95% interval.",
                gains.draw_learning, gains.say_learning, numbers.with_curve),
        Summary("learning-curves", "Learning curves", "The difference is the paired lead over sequence probability."),
    ]),
    Analysis("metrics", None, shown=[
        View("cost", "Cost against AUROC",
             "Measured time, with the answer's generation and all other shared work that a method needs.",
             comparison.draw_cost),
        Summary("cost", "What does each method cost?",
                f"Times include the answer's generation, and the cheapest method is at the top. {INTERVALS}",
                comparison.draw_cost, comparison.say_cost, numbers.with_time, room=2),
    ]),
    Analysis("reliability", comparison.reliability_table, shown=[
        View("reliability", "Reliability", "Predicted against real accuracy for the best methods, out of fold.",
             comparison.draw_reliability),
    ]),
    Analysis("rejection", comparison.rejection_table, shown=[
        View("rejection", "Rejection", "What is left when the answers with the highest scores are rejected.",
             comparison.draw_rejection),
        Summary("rejection", "What is gained by rejecting answers?", "Each panel has its run's best methods.",
                comparison.draw_rejection, comparison.say_rejection, numbers.without_noise_trial, room=4),
    ]),
    Analysis("transfer", None, shown=[
        Summary("transfer-1", "Does a probe carry over to other data?",
                "These are the probes that carry over best. The diagonal is cross-validated.",
                comparison.draw_transfer, comparison.say_transfer, numbers.carried_best, room=16),
    ]),
    Analysis("added-value", evaluation.added_value, applies=added_methods, shown=[
        *_and_table(View("added-value", "Beyond the likelihoods",
                         "The paired change in AUROC when a method's features join the token likelihoods in one "
                         "regression.", gains.draw_added)),
        Summary("added-value", "Do DUD's and FLUE's features add anything?",
                f"A regression reads the token likelihoods, with or without them. {INTERVALS}",
                gains.draw_added, gains.say_added, numbers.without_noise_trial, room=24),
        Summary("added-value", "Beyond the likelihoods", "The likelihoods alone, and with each method's features."),
    ]),
    Analysis("noise", evaluation.noise_trial, applies=noise_methods, shown=[
        *_and_table(View("noise", "DUD's noise",
                         "With and without the division by the total effect, and for that effect alone.",
                         dud.draw_noise)),
        Summary("noise", "Does DUD need stronger noise?", "Bars are 95% intervals.", dud.draw_noise, dud.say_noise),
        Summary("noise", "DUD's noise", "The difference is the paired change from the method's own features."),
    ]),
    Analysis("restoration", dud.restoration_table, applies=_duds, per_method=True, needs_labels=False, shown=[
        View("{of}-restoration", "Restoration curves ({of})",
             "Means with standard errors. The noise is {first.noise_ratio:.2g} times the embeddings' spread.",
             dud.draw_restoration),
        Summary("restoration", "DUD's restoration curves", "Bands are standard errors.",
                dud.draw_restoration, dud.say_restoration, numbers.of_first_dud, room=4),
    ]),
    Analysis("layers", evaluation.layer_auroc, applies=_duds, per_method=True, shown=[
        View("{of}-layer-auroc", "AUROC by layer ({of})",
             "Each site's score alone, with one standard deviation over the folds.", dud.draw_layers),
        View("{of}-peaks", "Peak layers ({of})",
             "The best site of each module. As the best of many, its AUROC is too high to report as a result.",
             shape=peaks),
        Summary("layer-auroc", "AUROC of each layer's score",
                "Each site's DUD score is taken alone, with one standard deviation over the folds.",
                dud.draw_layers, dud.say_layers, numbers.of_first_dud, room=4),
    ]),
    Analysis("quadrants", evaluation.quadrants, applies=lambda run: _duds(run)[:1], per_method=True, shown=[
        View("{of}-quadrants", "Quadrants ({of})",
             "A module deviates when its |score| passes the 75th percentile of right answers in the training fold.",
             dud.draw_quadrants),
        View("{of}-quadrants", "Quadrants ({of})", "Confidence is the mean token probability.", shape=by_quadrant),
    ]),
    Analysis("ablations", partial(evaluation.ablations, progress=False),
             applies=lambda run: _duds(run)[:1], per_method=True, shown=[
        *_and_table(View("{of}-ablations", "Ablations ({of})",
                         "The paired change in the probe's AUROC when it loses features, with a 95% interval.",
                         dud.draw_ablations)),
    ]),
    Analysis("cosine", flue.cosine_table, applies=_flues, needs_labels=False, shown=[
        View("flue-cosine", "Layer similarity",
             "The cosine between layers at the answer's positions. The box is the block that FLUE mixes.",
             flue.draw_cosine),
    ]),
    Analysis("token-pairs", flue.agreement_table, applies=_flues, needs_labels=False, shown=[
        View("flue-correlation", "FLUE against length normalisation",
             "Token uncertainty, against the entropy of the model's own distribution at the same prefix.",
             flue.draw_agreement),
    ]),
    Analysis("dropout-pairs", lambda run: flue.agreement_table(run, other=run.of_kind("mc_dropout")[0]),
             applies=lambda run: _flues(run) and run.of_kind("mc_dropout"), needs_labels=False, shown=[
        View("flue-dropout", "FLUE against MC dropout",
             "Token uncertainty, against the entropy of the mean distribution under dropout.", flue.draw_agreement),
    ]),
    Analysis("correlations", evaluation.token_agreement, applies=_flues, needs_labels=False, shown=[
        View("flue-correlation", "Token agreement",
             "Correlations of FLUE's token uncertainty, over all answer tokens."),
    ]),
    Analysis("sweeps", evaluation.sweeps,
             applies=lambda run: _flues(run) and run.has_array(_flues(run)[0], "by_size"), shown=[
        *_and_table(View("flue-sweeps", "Layers and samples",
                         "For the mean token uncertainty, calibrated on the training fold.", flue.draw_sweeps)),
    ]),
    Analysis("spans", evaluation.spans,
             applies=lambda run: run.answers["spans"].notna().any(), needs_labels=False, shown=[
        View("spans", "Finding the wrong words", "Against the labelled spans, with folds and 95% intervals by source.",
             shape=_with_intervals),
    ]),
    Analysis("heads", lambda run: evaluation.telling_heads(run).head(10),
             applies=lambda run: run.of_kind("head_ablation"), shown=[
        View("heads", "Heads that tell right from wrong",
             "The AUROC of each head's exact effect alone, for the best ten. The intervals hold for all heads at "
             "once."),
    ]),
    Analysis("label-rules", quick_label_rules, shown=[
        View("label-rules", "Other label rules",
             "AUROC under other definitions of a right answer, with the probes trained again. To save time, some are "
             "not, and have a dash. Store bertscore or nli with the command mechuq label to add it here.",
             shape=partial(by_method, column="label", metric="auroc")),
    ]),
    Analysis("claims", claims_under_both_labels, shown=[
        Summary("claims", "The papers' claims", "A claim holds if its whole 95% interval lies on the shaded side.",
                gains.draw_claims, gains.say_claims, numbers.with_transfer_claims, room=24),
        Summary("claims", "The papers' claims", "Each row names the label rule that it is under.",
                rows=numbers.with_transfer_claims),
    ]),
    Analysis("scores", score_rows),
    Analysis("labels", label_rows, applies=lambda run: run.stored_labels()),
]
# fmt: on
