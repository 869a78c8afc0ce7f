"""The figures and tables of one run, with their captions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import pandas as pd

from mechuq.evaluation import span_metrics
from mechuq.evaluation.comparison import by_method
from mechuq.evaluation.dud import by_quadrant, peaks
from mechuq.report.contents import Item
from mechuq.report.numbers import Numbers


@dataclass(frozen=True)
class View:
    """A figure of one kind of a run's numbers, or a table. Its texts may use `{of}`, and the `{first}` row."""

    kind: str
    name: str
    title: str
    caption: str
    figure: str | None = None
    shape: Callable[[pd.DataFrame], pd.DataFrame] = pd.DataFrame.copy


def _spans(table: pd.DataFrame) -> pd.DataFrame:
    cells = {
        name.replace("_", " "): table[[name, f"{name}_low", f"{name}_high"]].apply(
            lambda row: "{:.2f} ({:.2f} to {:.2f})".format(*row), axis=1
        )
        for name in span_metrics.METRICS
    }
    return table[["method", "n"]].assign(**cells)


def _both(kind: str, name: str, title: str, caption: str, figure: str) -> list[View]:
    return [View(kind, name, title, caption, figure), View(kind, name, title, caption)]


# fmt: off
VIEWS = [
    *_both("leads", "leads", "Lead over each method",
           "The paired difference in AUROC, on the answers that both methods scored, with its 95% interval.",
           figure="leads"),
    *_both("learning-curves", "learning-curves", "Would more labels help?",
           "AUROC against the number of labels that each fold's probe learns from.", figure="learning"),
    View("reliability", "reliability", "Reliability",
         "Predicted against real accuracy for the best methods, out of fold.", "reliability"),
    View("rejection", "rejection", "Rejection",
         "What is left when the answers with the highest scores are rejected.", "rejection"),
    View("metrics", "cost", "Cost against AUROC",
         "Measured time, with the answer's generation and all other shared work that a method needs.", "cost"),
    *_both("added-value", "added-value", "Beyond the likelihoods",
           "The paired change in AUROC when a method's features join the token likelihoods in one regression.",
           figure="added"),
    *_both("noise", "noise", "DUD's noise",
           "With and without the division by the total effect, and for that effect alone.", figure="noise"),
    View("restoration", "{of}-restoration", "Restoration curves ({of})",
         "Means with standard errors. The noise is {first.noise_ratio:.2g} times the embeddings' spread.",
         "restoration"),
    View("layers", "{of}-layer-auroc", "AUROC by layer ({of})",
         "Each site's score alone, with one standard deviation over the folds.", "layers"),
    View("layers", "{of}-peaks", "Peak layers ({of})",
         "The best site of each module. As the best of many, its AUROC is too high to report as a result.",
         shape=peaks),
    View("quadrants", "{of}-quadrants", "Quadrants ({of})",
         "A module deviates when its |score| passes the 75th percentile of right answers in the training fold.",
         "quadrants"),
    View("quadrants", "{of}-quadrants", "Quadrants ({of})", "Confidence is the mean token probability.",
         shape=by_quadrant),
    *_both("ablations", "{of}-ablations", "Ablations ({of})",
           "The paired change in the probe's AUROC when it loses features, with a 95% interval.", figure="ablations"),
    View("cosine", "flue-cosine", "Layer similarity",
         "The cosine between layers at the answer's positions. The box is the block that FLUE mixes.", "cosine"),
    View("token-pairs", "flue-correlation", "FLUE against length normalisation",
         "Token uncertainty, against the entropy of the model's own distribution at the same prefix.", "agreement"),
    View("dropout-pairs", "flue-dropout", "FLUE against MC dropout",
         "Token uncertainty, against the entropy of the mean distribution under dropout.", "agreement"),
    View("correlations", "flue-correlation", "Token agreement",
         "Correlations of FLUE's token uncertainty, over all answer tokens."),
    *_both("sweeps", "flue-sweeps", "Layers and samples",
           "For the mean token uncertainty, calibrated on the training fold.", figure="sweeps"),
    View("spans", "spans", "Finding the wrong words",
         "Against the labelled spans, with folds and 95% intervals by source.", shape=_spans),
    View("heads", "heads", "Heads that tell right from wrong",
         "The AUROC of each head's exact effect alone, for the best ten. The intervals hold for all heads at once."),
    View("label-rules", "label-rules", "Other label rules",
         "AUROC under other definitions of a right answer, with the probes trained again. To save time, some are not, "
         "and have a dash. Store bertscore or nli with the command mechuq label to add it here.",
         shape=partial(by_method, column="label", metric="auroc")),
]
# fmt: on


def run_items(numbers: Numbers, run: str, called: Callable[[str], str] = str) -> Iterator[Item]:
    """`called` gives a method's display name."""
    has_labels = numbers.table("runs", [run])["labelled"].item() > 0
    for view in VIEWS:
        for of, table in numbers.of_run(view.kind, run).items():
            if has_labels or view.figure != "cost":
                title, caption = view.title.format(of=called(of)), view.caption.format(first=table.iloc[0])
                yield Item(view.name.format(of=of), title, caption, partial(view.shape, table), view.figure)


def title_of(kind: str) -> str:
    return next((view.title.removesuffix(" ({of})") for view in VIEWS if view.kind == kind), kind.capitalize())
