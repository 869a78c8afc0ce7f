"""FLUE in a run: its layers, what its token uncertainty agrees with, and its numbers of layers and samples."""

import numpy as np
import pandas as pd

from mechuq.errors import MechuqError
from mechuq.evaluation.comparison import compared_rows
from mechuq.evaluation.heldout import calibrated, labels
from mechuq.evaluation.metrics import auroc, ece
from mechuq.runs import Run

FLUE_KINDS = ("flue", "flue_mean", "flue_tuned")
LENGTH_NORMALISED = "length_normalised"


def flue_method(run: Run, method: str | None) -> str:
    return run.first_of_kind(FLUE_KINDS, method)


def layer_similarity(run: Run, method: str | None = None) -> pd.DataFrame:
    """A row per `layer`: its `cosines` with each layer, and whether it is `in_block` and `in_tuned_block`.

    `named_raw` is the share of some answer `tokens` at which the layer's likeliest token is the model's own, and
    `named_tuned` the same through the tuned lens. They are NaN if the run lacks them, as it does the second without
    `flue_tuned`.
    """
    name = flue_method(run, method)
    own, tuned = run.methods[name].prepared, sorted(run.of_kind("flue_tuned"), key=lambda other: other != name)
    lensed = run.methods[tuned[0]].prepared if tuned else {}
    named, layers = lensed.get("named") or own.get("named", {}), np.arange(len(own["similarity"]))
    columns = {
        "layer": layers,
        "cosines": own["similarity"],
        "in_block": np.isin(layers, own["layers"] or []),
        "in_tuned_block": np.isin(layers, lensed.get("layers") or []),
        **{f"named_{way}": np.array(named.get(way, np.nan), dtype=float) for way in ("raw", "tuned")},
        "tokens": named.get("tokens", 0),
    }
    return pd.DataFrame(columns)


def token_pairs(run: Run, method: str | None = None, other: str = LENGTH_NORMALISED) -> pd.DataFrame:
    """A row per answer token, with the uncertainty that `flue` and the `other` method give it.

    The length-normalised method's token uncertainty is the entropy of the model's own distribution at that prefix.
    Its authors estimate that from samples; here it is exact.
    """
    ours = run.arrays(flue_method(run, method), "tokens")
    theirs = run.answers["entropy"] if other == LENGTH_NORMALISED else run.arrays(other, "tokens")
    both = [np.column_stack([a, b]) for a, b in zip(ours, theirs, strict=True) if a is not None and b is not None]
    return pd.DataFrame(np.concatenate([np.zeros((0, 2)), *both]), columns=["flue", "other"])


def correlations(pairs: pd.DataFrame) -> dict[str, float]:
    return {kind: pairs.corr(kind).iloc[0, 1] for kind in ("pearson", "spearman")}


def token_agreement(run: Run, method: str | None = None) -> pd.DataFrame:
    """FLUE's Pearson and Spearman correlation, over tokens, with the length-normalised method and with MC dropout."""
    table = []
    for other in [LENGTH_NORMALISED, *run.of_kind("mc_dropout")]:
        pairs = token_pairs(run, method, other)
        gap = (pairs["flue"] - pairs["other"]).abs().mean()
        table.append({"other": other, "tokens": len(pairs), **correlations(pairs), "mean_absolute_difference": gap})
    return pd.DataFrame(table)


def sweeps(run: Run, method: str | None = None) -> pd.DataFrame:
    """The AUROC and ECE of mean token uncertainty, by the number of layers mixed and by the number of samples."""
    method = flue_method(run, method)
    if not run.has_array(method, "by_size"):
        raise MechuqError(f"{method} has no sweeps: they need one block for all tokens, and the setting sweeps.")
    rows, wrong = compared_rows(run)[method][0], labels(run).wrong
    by_size, by_sample = (_answer_means(run.arrays(method, name), rows) for name in ("by_size", "by_sample"))
    counts = np.arange(1, by_sample.shape[1] + 1)
    settings = [("layers", size, by_size[:, i]) for i, size in enumerate(run.methods[method].prepared["sweep_sizes"])]
    settings += [("samples", count, by_sample[:, :count].mean(1)) for count in counts]
    table = [
        (parameter, value, auroc(wrong[rows], score[rows]), ece(wrong[rows], calibrated(run, score)[rows]))
        for parameter, value, score in settings
    ]
    return pd.DataFrame(table, columns=["parameter", "value", "auroc", "ece"])


def _answer_means(by_token: list[np.ndarray | None], rows: np.ndarray) -> np.ndarray:
    """[example, setting], NaN outside `rows`. An empty answer is the most uncertain, as it is for `flue_mean`."""
    present = [values for values in by_token if values is not None]
    most = max(values.max(initial=0) for values in present)
    means = np.full((len(by_token), present[0].shape[1]), np.nan)
    for row, values in enumerate(by_token):
        if rows[row] and values is not None:
            means[row] = values.mean(0) if len(values) else most + 1
    return means
