"""`patch`: from its arguments to trials and a grid, and from their effects to a result."""

import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mechuq.engine import Row
from mechuq.engine.projection import fixed_weights
from mechuq.errors import MechuqError, require_choice
from mechuq.hooks import MODULES
from mechuq.model.lens import Lens
from mechuq.model.model import Model, as_model
from mechuq.patching import whole_layers
from mechuq.patching.alignment import Alignment
from mechuq.patching.experiment import Experiment
from mechuq.patching.filling import fill
from mechuq.patching.grid import Grid
from mechuq.patching.metrics import Metric
from mechuq.patching.prompts import Tokens, tokenised
from mechuq.patching.result import Patch
from mechuq.patching.trials import Trial, corrupted, mean_activations, mean_columns, measures, same_tokens

METHODS = (*whole_layers.METHODS, "screened")
MOST_VALUES = 100_000_000
_LONG_SWEEP = 20_000  # cells times tokens
_LAYER_SITES = {*MODULES, "resid_pre", "resid_post"}


@torch.inference_mode(False)  # in which gradients could not be taken
def patch(
    model: Model | Lens,
    clean_ids: Any,
    corrupt: Any,
    metric: Any,
    *,
    sites: Sequence[str] | None = None,
    by: str | Sequence[str] = "layer",
    method: str = "exact",
    direction: str = "restore",
    ablate: str | None = None,
    layers: Iterable[int] | int | None = None,
    window: int = 1,
    positions: Any = None,
    heads: Iterable[int] | int | None = None,
    neurons: Iterable[int] | int | None = None,
    share: float = 0.15,
    last: int | None = None,
    restore: str = "all",
    memory: int | None = None,
) -> Patch:
    """Patch the activations of one pass into another, a cell at a time, and measure the logits.

    Args:
        model: From `mechuq.load`, or a TransformerBridge or HookedTransformer.
        clean_ids: A prompt, or a list of them. Each is a text, token ids, or `Marked` with named spans.
        corrupt: Prompts of the same lengths, a `Noise`, or hooks, which must not be random. None will do for ablation.
        metric: One of `mechuq.metrics`; or a function of one pass's logits, `[1, pos, vocab]`, or one for each prompt.
        sites: Any of `resid_pre`, `q`, `k`, `v`, `z`, `attn_out`, `resid_mid`, `post`, `mlp_out` and `resid_post`.
            The default is `z` for heads, `post` for neurons, and otherwise `attn_out` and `mlp_out`.
        by: "layer", "position", "head", "neuron", or two, as in ("head", "position"). They follow site and layer.
        method: "exact", "screened" (exact only where an estimate is large), "gradient" (to first order), or
            "reference" (the plain loop).
        direction: "restore" clean activations in the corrupted pass, or "corrupt" the clean pass.
        ablate: Set the clean pass's activations to "zero", or to their "mean" over `corrupt` or else the clean prompts.
        layers: Those to sweep. The default is all.
        window: How many layers around each to patch together.
        positions: Where to patch: positions, which may count from the end, names of spans or columns, or words.
        heads: Which to patch. At `k` and `v` they are key heads.
        neurons: Which to patch.
        share: What "screened" may spend, as a share of the exact sweep's arithmetic.
        last: Give a function only this many last positions. This is much faster than all of them.
        restore: "last" patches only those positions.
        memory: A budget in bytes for one pass. The default is 1 GiB on a CPU, and an eighth of a GPU's free memory.
    """
    wrapped = as_model(model)
    direction = _direction(direction, ablate, corrupt)
    require_choice("tracing method", method, METHODS)
    require_choice("restore", restore, ("all", "last"))
    if not 0 < share <= 1:
        raise MechuqError(f"The share must lie above 0 and at most at 1, not {share}.")
    if method == "gradient" and direction != "restore" and isinstance(metric, Metric) and metric.reads_clean:
        raise MechuqError('KL has no slope at the clean pass, so one gradient gives zeros: take method="screened".')
    prompts = tokenised(wrapped, clean_ids, "clean_ids")
    last = 1 if last is None and isinstance(metric, Metric) else last
    cleans = [_measured(Row(prompt.ids), last) for prompt in prompts]
    others = [[] for _ in prompts] if corrupt is None else corrupted(wrapped, prompts, corrupt)
    others = [[_measured(row, last) for row in rows] for rows in others]
    whole = Alignment.of(prompts)
    wanted = slice(-last if last else None, None) if restore == "last" and positions is None else positions
    grid = Grid.of(wrapped, whole.narrowed(prompts, wanted), by, sites, layers, window, heads, neurons)
    trials = _trials(grid, whole, cleans, others, metric, direction)
    if (size := len(trials) * math.prod(grid.shape)) > MOST_VALUES:
        raise MechuqError(f"This sweep has {size:,} values, and the limit is {MOST_VALUES:,}: choose fewer cells.")

    is_narrowed = window != 1 or any(choice is not None for choice in (layers, positions, neurons))
    is_by_layer = not (grid.by or is_narrowed) and {*grid.sites} <= _LAYER_SITES
    if (
        is_by_layer
        and len(trials) == 1
        and direction == "restore"
        and method != "screened"
        and not trials[0].base.edits
    ):
        found = _of_whole_layers(grid, trials[0], restore == "last", method, memory)
    else:
        with fixed_weights() if _is_worth_a_layout(grid, trials) else nullcontext():
            found = fill(grid, trials, method, direction, share, memory)
    name = metric.name if isinstance(metric, Metric) else Patch.metric
    return replace(found, metric=name, tokens=_texts(wrapped, prompts))


def _direction(direction: str, ablate: str | None, corrupt: Any) -> str:
    require_choice("direction", direction, ("restore", "corrupt"))
    if ablate is None and corrupt is None:
        raise MechuqError('With no corrupted pass, say how to ablate: ablate="zero" or ablate="mean".')
    if ablate is not None:
        require_choice("ablation", ablate, ("zero", "mean"))
    return ablate or direction


def _measured(row: Row, last: int | None) -> Row:
    if not 0 < (last := row.count if last is None else last) <= row.count:
        raise MechuqError(f"Cannot measure the last {last} positions of {row.count} tokens.")
    return replace(row, last=last)


def _trials(
    grid: Grid, whole: Alignment, cleans: Sequence[Row], others: Sequence[Sequence[Row]], metric: Any, direction: str
) -> list[Trial]:
    """Prompt by prompt, and then draw by draw."""
    model, trials = grid.model, []
    averaged = [row for rows in others for row in rows] or cleans
    shared = mean_columns(whole)
    means = mean_activations(model, averaged, shared, grid.sites) if direction == "mean" else None
    for index, (clean, measure) in enumerate(zip(cleans, measures(model, metric, cleans), strict=True)):
        columns = grid.alignment.columns[index]
        if direction in ("zero", "mean"):
            fixed = partial(_at_columns, means, shared[index].tolist()) if means else None
            trials.append(Trial(clean, None, measure, columns, fixed=fixed))
            continue
        for other in others[index]:
            base, donor = (other, clean) if direction == "restore" else (clean, other)
            trials.append(Trial(base, donor, measure, columns, same_tokens(model, clean, other)))
    return trials


def _is_worth_a_layout(grid: Grid, trials: Sequence[Trial]) -> bool:
    """Laying the weights out takes as long as a few passes, and a hook may edit one."""
    has_hooks = grid.model.has_user_hooks or any(row and row.hooks for one in trials for row in (one.base, one.donor))
    return (
        not has_hooks and math.prod(grid.shape) * sum(trial.base.count - trial.same for trial in trials) > _LONG_SWEEP
    )


def _at_columns(means: dict[str, Tensor], columns: list[int], site: str) -> Tensor:
    return means[site][:, columns]


def _of_whole_layers(grid: Grid, trial: Trial, only_last: bool, method: str, memory: int | None) -> Patch:
    """DUD's experiment, which has shortcuts of its own."""
    base, clean = trial.base, trial.donor
    assert clean is not None
    asked = Experiment(
        grid.model, clean.ids, base.ids, trial.measure, base.last, None, base.hooks, grid.sites, only_last
    )
    return whole_layers.run_experiment(asked, method, memory=memory)


def _texts(model: Model, prompts: Sequence[Tokens]) -> list[str]:
    with suppress(MechuqError):  # it has no tokenizer
        return model.text.pieces(prompts[0].ids.tolist()) if len(prompts) == 1 else []
    return []
