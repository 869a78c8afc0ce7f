"""The numbers of each run on its own. This is where a report spends its time, in training probes."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import pandas as pd
from tqdm.auto import tqdm

from mechuq import evaluation
from mechuq.errors import MechuqError
from mechuq.evaluation.comparison import label_name
from mechuq.evaluation.dud import DUD_KINDS, noise_methods
from mechuq.evaluation.examples import score_rows
from mechuq.evaluation.flue import FLUE_KINDS, LENGTH_NORMALISED
from mechuq.evaluation.gains import LEADING_KINDS, added_methods, curve_methods
from mechuq.evaluation.heldout import labels
from mechuq.evaluation.paper_claims import Claim, all_claims, tested
from mechuq.evaluation.robustness import PAPERS_LABEL, suitable_labels
from mechuq.plots import agreement, calibration, rejection, restoration, similarity
from mechuq.report.numbers import Numbers
from mechuq.runs import Run

# Each label rule trains every probe again. So the slow ones are trained under the papers' rule alone, as the claims
# need, or under no other rule than the run's.
_UNDER_THE_PAPERS_RULE = ("combined", "linear_probe", "icr", "sep", "flue", "dud_answer")
_UNDER_NO_OTHER = ("dud_gradient", "token_probe", "question_only", "fused", "lap_eigvals", "lookback_lens", "harp")


class Analysis(NamedTuple):
    kind: str
    make: Callable[[], pd.DataFrame]
    of: str | None = None


class Missing(NamedTuple):
    """An analysis that could not be made, such as for too few wrong answers."""

    run: str
    kind: str
    reason: str


def measure(runs: Mapping[str, Run], progress: bool = True) -> tuple[Numbers, list[Missing]]:
    """Of runs by their names."""
    work = [(name, analysis) for name, run in runs.items() for analysis in _analyses(run)]
    parts, missing = [], []
    for name, (kind, make, of) in tqdm(work, "Analysing", unit="table", delay=2, disable=not progress):
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # the metrics have them as notes
                table = make().drop(columns="run", errors="ignore")
        except MechuqError as error:  # the rest of the report still stands
            missing.append(Missing(name, kind, str(error)))
        else:
            keys = {"run": name} | ({"of": of} if of else {})
            parts.append((kind, table.assign(**keys)[[*keys, *table.columns]]))
    return Numbers.of(parts), missing


def _analyses(run: Run) -> Iterator[Analysis]:
    yield Analysis("runs", partial(about, run))
    yield Analysis("metrics", partial(evaluation.evaluate, run, progress=False))
    for method in run.of_kind(*DUD_KINDS):
        yield Analysis("restoration", partial(restoration.numbers, run, method), method)
    for method in run.of_kind(*FLUE_KINDS)[:1]:
        yield Analysis("cosine", partial(similarity.numbers, run, method))
        yield Analysis("token-pairs", partial(agreement.numbers, run, method, LENGTH_NORMALISED))
        for other in run.of_kind("mc_dropout")[:1]:
            yield Analysis("dropout-pairs", partial(agreement.numbers, run, method, other))
        yield Analysis("correlations", partial(evaluation.token_agreement, run, method))
    if run.answers["spans"].notna().any():
        yield Analysis("spans", partial(evaluation.spans, run))
    if labels(run).labelled.any():
        yield from _from_labels(run)


def _from_labels(run: Run) -> Iterator[Analysis]:
    yield Analysis("scores", partial(score_rows, run))
    if run.stored_labels():
        yield Analysis("labels", partial(_stored_labels, run))
    yield Analysis("reliability", partial(calibration.numbers, run))
    yield Analysis("rejection", partial(rejection.numbers, run))
    if run.of_kind(*LEADING_KINDS) and len(run.methods) > 1:
        yield Analysis("leads", partial(evaluation.leads, run))
    if curve_methods(run):
        yield Analysis("learning-curves", partial(evaluation.learning_curves, run))
    if added_methods(run):
        yield Analysis("added-value", partial(evaluation.added_value, run))
    if noise_methods(run):
        yield Analysis("noise", partial(evaluation.noise_trial, run))
    for method in run.of_kind(*DUD_KINDS):
        yield Analysis("layers", partial(evaluation.layer_auroc, run, method), method)
    for method in run.of_kind(*DUD_KINDS)[:1]:
        yield Analysis("quadrants", partial(evaluation.quadrants, run, method), method)
        yield Analysis("ablations", partial(evaluation.ablations, run, method, progress=False), method)
    for method in run.of_kind(*FLUE_KINDS)[:1]:
        if run.has_array(method, "by_size"):
            yield Analysis("sweeps", partial(evaluation.sweeps, run, method))
    if run.of_kind("head_ablation"):
        yield Analysis("heads", lambda: evaluation.telling_heads(run).head(10))
    yield Analysis("label-rules", partial(_label_rules, run))
    yield Analysis("claims", lambda: claims_under_both_labels(under_both_labels(run), all_claims(), all_claims()))


def about(run: Run) -> pd.DataFrame:
    labelled, wrong = labels(run)
    row = {"model": run.model, "dataset": run.dataset, "given_answers": run.given_answers, "label": label_name(run)}
    row |= {"answers": len(run), "labelled": labelled.sum(), "wrong": wrong.sum(), "note": run.unfinished() or ""}
    return pd.DataFrame([row | {"fingerprint": run.manifest["model"]["fingerprint"], "run_id": run.manifest["run_id"]}])


def _stored_labels(run: Run) -> pd.DataFrame:
    tables = [run.relabel(name).table[["id", "correct"]].assign(label=name) for name in run.stored_labels()]
    return pd.concat(tables).dropna().astype({"correct": bool})


def _label_rules(run: Run) -> pd.DataFrame:
    rules, table = dict.fromkeys(suitable_labels(run)), []
    # Of several methods of one kind, such as the levels of a noise trial, the first stands for all.
    never = [*run.of_kind(*_UNDER_NO_OTHER), *run.of_kind("dud")[1:], *run.of_kind("dud_answer")[1:]]
    for rule in rules:
        is_own = run.relabel(rule).table["correct"].equals(run.table["correct"])  # whose probes are trained already
        spared = [] if is_own else never if rule == PAPERS_LABEL else [*never, *run.of_kind(*_UNDER_THE_PAPERS_RULE)]
        methods = [name for name in run.methods if name not in spared]
        table.append(evaluation.label_rules(run, [rule], methods, progress=False))
    return pd.concat(table)


def under_both_labels(run: Run) -> list[Run]:
    """The run, and the same under the papers' ROUGE-L, where that suits its task and is not its own rule."""
    if PAPERS_LABEL not in suitable_labels(run) or label_name(run) in (PAPERS_LABEL, "rouge_l"):
        return [run]
    other = run.relabel(PAPERS_LABEL)
    return [run, other] if labels(other).labelled.any() else [run]


def claims_under_both_labels(views: Sequence[Run], own: Sequence[Claim], papers: Sequence[Claim]) -> pd.DataFrame:
    """The claims to test on each of the views that `under_both_labels` gives. `own_label` marks the first's rows."""
    pairs = zip(views, (own, papers), strict=False)
    tables = [tested(view, claims).assign(own_label=view is views[0]) for view, claims in pairs]
    return pd.concat([table for table in tables if len(table)] or tables)
