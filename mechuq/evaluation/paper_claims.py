"""The papers' claims, each as a number with an interval, which must lie on one side of a bound."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from mechuq.errors import MechuqError
from mechuq.evaluation.comparison import (
    as_runs,
    bootstrap,
    by_model,
    compare,
    compared_rows,
    label_name,
    paired_aurocs,
    run_names,
)
from mechuq.evaluation.dud import NOISING, QUADRANTS, RESTORING, module_columns, quadrants
from mechuq.evaluation.heldout import held_out, labels, raw_scores
from mechuq.evaluation.intervals import estimate, interval
from mechuq.evaluation.metrics import auroc
from mechuq.evaluation.robustness import PAPERS_LABEL, suitable_labels, transferred_scores
from mechuq.runs import Run

HOLDS, FAILS, OPEN = "holds", "does not hold", "can't tell"
PAPERS_RULE = (PAPERS_LABEL, "rouge_l")  # its two names
# The gradient gives no restoration scores, so it cannot stand for DUD.
_DUD, _NOISING = RESTORING[:-1], NOISING[:-1]
_LIKELIHOODS = ("perplexity", "sequence_probability", "token_entropy")
_SAMPLING = ("ln_entropy", "semantic_entropy", "semantic_entropy_discrete", "sar", "eigenscore", "p_true")
_PROBES = ("saplma", "sep", "icr", "linear_probe")


class Measured(NamedTuple):
    measure: str
    n: int
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Claim:
    """That a measure lies above a bound, or `below` it. It is of the model's own answers, or else of a `proxy`."""

    text: str
    measure: Callable[[Run], Measured]
    bound: float = 0.0
    below: bool = False
    proxy: bool = False
    unit: str = "AUROC difference"
    of_variant: bool = False  # made for a method of ours, and not by a paper

    def verdict(self, found: Measured) -> str:
        is_above, is_below = found.low > self.bound, found.high < self.bound
        return OPEN if not (is_above or is_below) else HOLDS if is_below == self.below else FAILS


def claims(runs: Run | Iterable[Run], transfer: Iterable[Run] | None = None) -> pd.DataFrame:
    """A row for each claim of the two papers, and each run that holds the methods to test it.

    The `verdict` is "holds" where the whole 95% interval lies on the claim's side of its `bound`, "does not hold"
    where all of it lies on the other, and otherwise "can't tell". `label` is the rule that judged the answers.
    Noising and the tuned lens are not the papers' methods, so each has claims of its own, after the papers'.

    Args:
        runs: Any number of runs.
        transfer: Those between which DUD's probe is carried. The default is all of one model.
    """
    found = as_runs(runs)
    every = all_claims(found if transfer is None else list(transfer))
    tables = [tested(run, every).assign(run=name) for run, name in zip(found, run_names(found), strict=True)]
    return by_claim(pd.concat([table for table in tables if len(table)] or tables))


def tested(run: Run, claims: Iterable[Claim]) -> pd.DataFrame:
    """A row for each of these claims that the run can test."""
    table = []
    for claim in claims:
        with suppress(MechuqError):  # the run lacks a method, or has too few of one class
            if run.given_answers == claim.proxy:
                measured, side = claim.measure(run), "under" if claim.below else "over"
                table.append((claim.text, *measured, side, claim.bound, claim.verdict(measured), label_name(run)))
    return pd.DataFrame(table, columns=["claim", *Measured._fields, "needs", "bound", "verdict", "label"])


def under_both_labels(run: Run) -> list[Run]:
    """The run, and the same under the papers' ROUGE-L, where that suits its task and is not its own rule."""
    if PAPERS_LABEL not in suitable_labels(run) or label_name(run) in PAPERS_RULE:
        return [run]
    other = run.relabel(PAPERS_LABEL)
    return [run, other] if labels(other).labelled.any() else [run]


def claims_under_both_labels(run: Run) -> pd.DataFrame:
    """The claims that need no other run, under each of `under_both_labels`."""
    return _tested_under(under_both_labels(run), [all_claims()] * 2)


def transfer_claims(runs: Mapping[str, Run], wanted: Iterable[str]) -> dict[str, pd.DataFrame]:
    """The same for the claim of transfer between these runs, for those that are wanted."""
    views = {name: under_both_labels(run) for name, run in runs.items()}
    claims = [_transfer_claims([own[index] for own in views.values()]) for index in (0, -1)]
    return {name: _tested_under(views[name], claims).assign(run=name) for name in wanted}


def _tested_under(views: Sequence[Run], claims: Sequence[Sequence[Claim]]) -> pd.DataFrame:
    """Each view has its own claims. `own_label` marks the first one's rows."""
    tables = [tested(view, own).assign(own_label=view is views[0]) for view, own in zip(views, claims, strict=False)]
    return pd.concat([table for table in tables if len(table)] or tables)


def by_claim(table: pd.DataFrame) -> pd.DataFrame:
    """Several runs' rows, in the order of the claims."""
    order = {claim.text: place for place, claim in enumerate(all_claims())}
    table = table.sort_values("claim", key=lambda texts: texts.map(order), kind="stable")
    return table.set_index(["claim", "run"]).reset_index()


def all_claims(transfer: Sequence[Run] = ()) -> list[Claim]:
    carried, noising_carried = _transfer_claims(transfer)
    # No sample shows two methods to be equal, so to match is to be at most 0.03 behind.
    matching, share, rise, times = -0.03, "Share under 0", "Rise in error rate", "Ratio of times"
    of_papers = [
        Claim("DUD beats perplexity", partial(_lead, _DUD, ["perplexity"])),
        Claim("DUD beats every likelihood score", partial(_lead, _DUD, _LIKELIHOODS)),
        Claim("DUD beats sampling", partial(_lead, _DUD, _SAMPLING)),
        Claim("DUD beats hidden-state probes", partial(_lead, _DUD, _PROBES)),
        Claim("Restoration scores are mostly negative", partial(_negative_share, _DUD), 0.5, unit=share),
        Claim("Both modules together beat either", partial(_gain_of_both, _DUD)),
        Claim("Errors rise from Q1 to Q4", partial(_rise_of_errors, _DUD), unit=rise),
        carried,
        Claim("FLUE matches semantic entropy", partial(_lead, ["flue"], ["semantic_entropy"]), matching),
        Claim("FLUE takes a fifth of its time", partial(_time_share, "flue"), 0.2, below=True, unit=times),
        Claim("The transition model beats a mean", partial(_lead, ["flue"], ["flue_mean"])),
        Claim("A proxy model works", partial(_flue_auroc, "flue"), 0.5, proxy=True, unit="AUROC"),
    ]
    of_variants = [
        Claim("Noising beats perplexity", partial(_lead, _NOISING, ["perplexity"])),
        Claim("Noising beats every likelihood score", partial(_lead, _NOISING, _LIKELIHOODS)),
        Claim("Noising beats sampling", partial(_lead, _NOISING, _SAMPLING)),
        Claim("Noising beats hidden-state probes", partial(_lead, _NOISING, _PROBES)),
        Claim("Noising scores are mostly negative", partial(_negative_share, _NOISING), 0.5, unit=share),
        Claim("Noising both modules beats either", partial(_gain_of_both, _NOISING)),
        Claim("Errors rise from Q1 to Q4 under noising", partial(_rise_of_errors, _NOISING), unit=rise),
        noising_carried,
        Claim("Tuned FLUE beats FLUE", partial(_lead, ["flue_tuned"], ["flue"])),
        Claim("Tuned FLUE matches semantic entropy", partial(_lead, ["flue_tuned"], ["semantic_entropy"]), matching),
        Claim("Tuned FLUE takes a fifth of its time", partial(_time_share, "flue_tuned"), 0.2, below=True, unit=times),
        Claim("A tuned proxy model works", partial(_flue_auroc, "flue_tuned"), 0.5, proxy=True, unit="AUROC"),
    ]
    return [*of_papers, *(replace(claim, of_variant=True) for claim in of_variants)]


def _transfer_claims(among: Sequence[Run]) -> list[Claim]:
    """The claims that need other runs than the one on which they are tested."""
    return [
        Claim(text, partial(_transfer_loss, kinds, among), 0.05, below=True, unit="Share lost")
        for text, kinds in (("Transfer loses under 5%", _DUD), ("Noising's transfer loses under 5%", _NOISING))
    ]


def _lead(kinds: Sequence[str], rival_kinds: Sequence[str], run: Run) -> Measured:
    """Over the strongest of the rivals."""
    method = run.first_of_kind(kinds)
    rivals = run.of_kind(*rival_kinds) or [run.first_of_kind(rival_kinds)]
    least = min((compare(run, method, rival).iloc[0] for rival in rivals), key=lambda row: row["difference"])
    return Measured(f"AUROC of {method} minus {least['other']}'s", *least[["n", "difference", "low", "high"]])


def _negative_share(kinds: Sequence[str], run: Run) -> Measured:
    method = run.first_of_kind(kinds)
    rows = np.flatnonzero(run.results(method)["scored"] & ~run.table["empty"])
    shares = (run.features(method) < 0).mean(1)
    return _resampled(run, f"Share of {method}'s scores under 0", rows, lambda chosen: shares[chosen].mean())


def _gain_of_both(kinds: Sequence[str], run: Run) -> Measured:
    method = run.first_of_kind(kinds)
    kept = {"both": None, **module_columns(run)}
    scores = [held_out(run, method, columns).score for columns in kept.values()]
    table = paired_aurocs(run, compared_rows(run)[method][0], scores).assign(features=list(kept))
    best = table.iloc[1:].nlargest(1, "auroc").iloc[0]
    return Measured(f"AUROC of both minus that of {best['features']}", best["n"], *-best[["difference", "high", "low"]])


def _rise_of_errors(kinds: Sequence[str], run: Run) -> Measured:
    table = quadrants(run, run.first_of_kind(kinds))
    wrong, quadrant = labels(run).wrong, table["quadrant"].cat.codes.reindex(run.table.index).to_numpy()

    def rise(chosen: np.ndarray) -> float:
        first, last = (wrong[chosen][quadrant[chosen] == number] for number in (0, len(QUADRANTS) - 1))
        return last.mean() - first.mean() if len(first) and len(last) else np.nan

    return _resampled(run, "Error rate in Q4 minus Q1's", table.index.to_numpy(), rise)


def _transfer_loss(kinds: Sequence[str], among: Sequence[Run], run: Run) -> Measured:
    method = run.first_of_kind(kinds)
    alike = next((group for group in by_model(among) if run in group), [])
    others = [transferred_scores(other, run, method) for other in alike if other is not run]
    if not (others := [scores for scores in others if scores is not None]):
        raise MechuqError("No other run trains the same probe.")
    own, wrong = raw_scores(run, method), labels(run).wrong

    def loss(chosen: np.ndarray) -> float:
        carried = np.mean([auroc(wrong[chosen], scores[chosen]) for scores in others])
        return float(1 - carried / (auroc(wrong[chosen], own[chosen]) or np.nan))

    what = f"Share of AUROC lost, trained on each of {len(others)} other runs"
    return _resampled(run, what, np.flatnonzero(compared_rows(run)[method][0]), loss)


def _time_share(kind: str, run: Run) -> Measured:
    ours, theirs = (run.results(run.first_of_kind([one]))["seconds"].to_numpy() for one in (kind, "semantic_entropy"))
    rows = np.flatnonzero(~np.isnan(ours + theirs))
    return _resampled(
        run, f"Seconds of {kind} over semantic_entropy's", rows, lambda at: ours[at].sum() / theirs[at].sum()
    )


def _flue_auroc(kind: str, run: Run) -> Measured:
    method = run.first_of_kind([kind])
    rows = compared_rows(run)[method][0]
    found = bootstrap(run, method, rows).named()
    return Measured(f"AUROC of {method}", rows.sum(), found["auroc"], found["auroc_low"], found["auroc_high"])


def _resampled(run: Run, what: str, rows: np.ndarray, statistic: Callable[[np.ndarray], float]) -> Measured:
    if not len(rows):
        raise MechuqError("No answer has a score.")
    value, draws = estimate(lambda chosen: statistic(rows[chosen]), run.table["group"].to_numpy()[rows], run.seed)
    return Measured(what, len(rows), float(value), *interval(draws))
