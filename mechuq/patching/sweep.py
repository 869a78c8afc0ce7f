"""`patch`: from its arguments to a grid and trials, and from their outcomes to a result."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from tqdm.auto import tqdm

from mechuq.engine.model import Model, as_model
from mechuq.errors import MechuqError, require_choice
from mechuq.hooks.sites import BY_HEAD
from mechuq.metrics import Metric, measures
from mechuq.model.lens import Lens
from mechuq.model.precision import in_float32, is_widening
from mechuq.patching.alignment import Alignment, Columns
from mechuq.patching.corruption import mean_activations, mean_columns
from mechuq.patching.directions import Directions
from mechuq.patching.estimates import gradient_effects, gradient_sites, mean_splits
from mechuq.patching.exact import exact_effects, plain_effects
from mechuq.patching.grid import Grid
from mechuq.patching.pairs import Pair, paired, require_one_shape
from mechuq.patching.prompts import token_texts
from mechuq.patching.receivers import Path
from mechuq.patching.result import Patch
from mechuq.patching.screening import Budget, Method, screened_effects
from mechuq.patching.trials import Batch, Outcome, Trial, batches, same_tokens, weights_laid_out

METHODS: dict[str, Method] = {"exact": exact_effects, "reference": plain_effects, "gradient": gradient_effects}
MOST_VALUES = 100_000_000


@torch.inference_mode(False)  # in which gradients could not be taken
def patch(
    model: Model | Lens,
    clean: Any,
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
    heads: Any = None,
    neurons: Iterable[int] | int | None = None,
    to: Any = None,
    through_mlps: bool = False,
    along: Any = None,
    share: float = 0.15,
    last: int | None = None,
    restore: str = "all",
    prepend_bos: bool | None = None,
    float32: bool = True,
    memory: int | None = None,
) -> Patch:
    """Patch the activations of one pass into another, a cell at a time, and measure the logits.

    Args:
        model: From `mechuq.load`, or a TransformerBridge or HookedTransformer.
        clean: A prompt, or a list or a table's column of them. Each is a text, a chat, token ids, or `Marked` with
            named spans. A padded batch of ids or a tokenizer's output will do too.
        corrupt: Prompts of the same lengths but for spans that both are `Marked` with, a `Noise`, or hooks that are
            not random. None will do for ablation.
        metric: One of `mechuq.metrics`; or a function of one pass's logits, `[1, pos, vocab]`, or one for each prompt.
        sites: Any of `resid_pre`, `q`, `k`, `v`, `pattern`, `z`, `attn_out`, `resid_mid`, `post`, `mlp_out` and
            `resid_post`. The default is `z` for heads, `post` for neurons, `resid_pre` for directions, and otherwise
            `attn_out` and `mlp_out`.
        by: "layer", "position", "head", "neuron", "direction", or two, as in ("head", "position").
        method: "exact", "screened" (exact only where an estimate is large), "gradient" (to first order), or
            "reference" (the plain loop).
        direction: "restore" clean activations in the corrupted pass, or "corrupt" the clean pass.
        ablate: Set the clean pass's activations to "zero", or to their "mean" over `corrupt` or else the clean prompts.
        layers: Those to sweep. The default is all, or with `to` all that come before a receiver.
        window: How many layers around each to patch together.
        positions: Where to patch: positions, which may count from the end, names of spans or columns, or words.
        heads: Which to patch: the same in each layer, or `(layer, head)` pairs. At `k` and `v` they are key heads.
        neurons: Which to patch, or which of the directions.
        to: Let only these receivers see the patch: ("q", layer, head), the same with "k", "v" or "qkv", ("mlp", layer),
            "logits", or a list of those. At "k" and "v" the head is a key head. `(layer, head)`, or a table of heads,
            stands for "qkv".
        through_mlps: Let the MLPs between pass the change on, as Wang et al. do. The default is the direct path alone.
        along: Patch only along directions: a vector, a matrix's rows, or the features of a SAELens autoencoder, which
            also gives the site and the layer.
        share: What "screened" may spend, as a share of the exact sweep's arithmetic.
        last: Give a function only this many last positions. This is much faster than all of them.
        restore: "last" patches only those positions.
        prepend_bos: Whether a text starts with BOS. The default is that of `lens.to_tokens`.
        float32: Compute a 16-bit model's exact effects in float32. False is faster on a GPU, and far noisier.
        memory: A budget in bytes for one pass. The default is 1 GiB on a CPU, and an eighth of a GPU's free memory.
    """
    wrapped = as_model(model)
    direction = _direction(direction, ablate, corrupt)
    require_choice("tracing method", method, (*METHODS, "screened"))
    require_choice("restore", restore, ("all", "last"))
    if restore == "last" and positions is not None:
        raise MechuqError('restore="last" chooses the positions itself: give that or `positions`, and not both.')
    if not 0 < share <= 1:
        raise MechuqError(f"The share must lie above 0 and at most at 1, not {share}.")
    if method == "gradient" and direction != "restore" and isinstance(metric, Metric) and metric.reads_clean:
        raise MechuqError('KL has no slope at the clean pass, so one gradient gives zeros: take method="screened".')

    last = 1 if last is None and isinstance(metric, Metric) else last
    pairs = paired(wrapped, clean, corrupt, metric, last, prepend_bos)
    prompts = [pair.prompt for pair in pairs]
    whole = Alignment.of(prompts)
    wanted = slice(-last if last else None, None) if restore == "last" else positions
    chosen = whole.narrowed(prompts, wanted)
    path = None if to is None else Path.of(wrapped, to, through_mlps)
    directions = None if along is None else Directions.of(along, wrapped.device)
    grid = Grid.of(wrapped, chosen.labels, by, sites, layers, window, heads, neurons, directions, path)
    _require_meaningful(grid, pairs, method, ablate, through_mlps)
    exactly: Callable[[], AbstractContextManager[None]]
    exactly = partial(in_float32, wrapped.lens) if float32 and method != "gradient" else nullcontext
    with exactly():
        if ablate is None:
            trials = _patchings(wrapped, chosen.columns, pairs, metric, direction)
        else:
            trials = _ablations(grid, whole, chosen.columns, pairs, metric, ablate)
    if (size := len(trials) * math.prod(grid.shape)) > MOST_VALUES:
        raise MechuqError(f"This sweep has {size:,} values, and the limit is {MOST_VALUES:,}: choose fewer cells.")

    over_trials = _OverTrials(grid, trials, gradient_sites(grid) if method == "gradient" else grid.sites, memory)
    exact, screening = torch.full(grid.shape, method != "gradient"), None
    with weights_laid_out(grid, trials, method):
        if method == "screened":
            outcomes, exact, screening = screened_effects(over_trials, Budget.of(grid, trials, share), exactly)
        else:
            with exactly():
                outcomes = over_trials(METHODS[method])
    found = _averaged(grid, trials, outcomes, exact, len(prompts), direction, method)
    texts = [token_texts(wrapped, prompt.ids) for prompt in prompts]
    is_lone = len(prompts) == 1
    is_aligned = direction != "restore" or pairs[0].in_clean is None
    return replace(
        found,
        position_effects=found.position_effects if is_aligned else None,
        metric=metric.name if isinstance(metric, Metric) else Patch.metric,
        prompt="".join(texts[0]) if is_lone else ["".join(own) for own in texts],
        ids=pairs[0].clean.ids if is_lone else [pair.clean.ids for pair in pairs],
        tokens=token_texts(wrapped, pairs[0].clean.ids) if is_lone else [],
        prompt_lengths=[len(prompt.ids) for prompt in prompts],
        screening=screening,
        only=", ".join(str(one) for one in (grid.directions, path) if one),
    )


def _direction(direction: str, ablate: str | None, corrupt: Any) -> str:
    require_choice("direction", direction, ("restore", "corrupt"))
    if ablate is None and corrupt is None:
        raise MechuqError('With no corrupted pass, say how to ablate: ablate="zero" or ablate="mean".')
    if ablate is not None:
        require_choice("ablation", ablate, ("zero", "mean"))
    return ablate or direction


def _require_meaningful(grid: Grid, pairs: Sequence[Pair], method: str, ablate: str | None, through_mlps: bool) -> None:
    if through_mlps and not grid.path:
        raise MechuqError("through_mlps says which paths to patch, so say where they end, with `to`.")
    if grid.path and method not in ("exact", "reference"):
        raise MechuqError("Paths are patched exactly. To estimate all direct paths at once, take mechuq.circuit.")
    if "pattern" in grid.sites and not ablate and any(pair.in_clean is not None for pair in pairs):
        raise MechuqError("A pattern fits only a prompt whose spans have the same lengths: patch q, k or z.")
    if ablate == "mean" and ("pattern" in grid.sites or (grid.directions and grid.directions.autoencoder is not None)):
        raise MechuqError('Patterns and features have no mean here: take ablate="zero", or patch from other prompts.')


def _patchings(
    model: Model, columns: Sequence[Columns], pairs: Sequence[Pair], metric: Any, direction: str
) -> list[Trial]:
    """Prompt by prompt, and then draw by draw."""
    trials, is_base_clean = [], direction != "restore"
    for pair, measure, own in zip(pairs, measures(model, metric, [one.clean for one in pairs]), columns, strict=True):
        counterparts = pair.in_corrupt if is_base_clean else pair.in_clean
        for other in pair.others:
            base, source = (pair.clean, other) if is_base_clean else (other, pair.clean)
            same = same_tokens(model, pair.clean, other, counterparts)
            trials.append(
                Trial(base, source, measure, pair.by_token(own, is_base_clean), same, counterparts=counterparts)
            )
    return trials


def _ablations(
    grid: Grid, whole: Alignment, columns: Sequence[Columns], pairs: Sequence[Pair], metric: Any, ablate: str
) -> list[Trial]:
    model, cleans = grid.model, [pair.clean for pair in pairs]
    shared = mean_columns(whole)
    if ablate == "mean":
        each = zip(pairs, shared, strict=True)
        passes = [(row, own, pair.in_corrupt) for pair, own in each for row in pair.others or [pair.clean]]
        values = mean_activations(model, passes, grid.sites)
    else:
        leading = (model.n_layers, 1 + max(own.max() for own in shared))
        zeros = torch.zeros(*leading, 1, device=model.device)
        values = {site: zeros[..., None] if site in BY_HEAD else zeros for site in grid.sites}

    def at_tokens(own: Columns, site: str) -> Float[Tensor, "layer pos ..."]:
        return values[site][:, own.tolist()]

    parts = zip(pairs, shared, measures(model, metric, cleans), columns, strict=True)
    return [
        Trial(pair.clean, partial(at_tokens, pair.by_token(own)), measure, pair.by_token(chosen))
        for pair, own, measure, chosen in parts
    ]


class _OverTrials:
    """Applies a method to all trials, a batch at a time. A lone batch serves all methods of one precision."""

    def __init__(self, grid: Grid, trials: Sequence[Trial], sites: Sequence[str], memory: int | None) -> None:
        self._batches, self._count = partial(batches, grid, trials, sites, memory), len(trials)
        self._only: dict[bool, Batch] = {}

    def __call__(self, method: Method) -> list[Outcome]:
        outcomes: list[Outcome] = []
        with tqdm(desc="Patching", total=self._count, unit="trial", delay=10, leave=False) as progress:
            for batch in [self._only[is_widening()]] if is_widening() in self._only else self._batches():
                self._only = {is_widening(): batch} if len(batch.trials) == self._count else {}
                require_one_shape([source.metric for source in batch.sources])  # before the work, if it shows
                outcomes += method(batch)
                require_one_shape([outcome.base for outcome in outcomes])
                progress.update(len(batch.trials))
        return outcomes


def _averaged(
    grid: Grid,
    trials: Sequence[Trial],
    outcomes: Sequence[Outcome],
    exact: Bool[Tensor, "site layer ..."],
    prompts: int,
    direction: str,
    method: str,
) -> Patch:
    bases, each = torch.stack([one.base for one in outcomes]), torch.stack([one.effects for one in outcomes])
    sources = torch.stack([one.source.expand_as(one.base) for one in outcomes])
    is_there = torch.stack([grid.passes(trial.prompt_columns) > 0 for trial in trials])
    if not bases.isfinite().all() or not each[is_there].isfinite().all():
        raise MechuqError(f"The metric is not finite in {grid.model.dtype}: try a wider dtype, or another metric.")

    def by_cell(values: Float[Tensor, "trial ..."]) -> Float[Tensor, "site layer ..."]:
        """The mean over the trials that have each cell."""
        values = values if each.ndim > is_there.ndim else values.reshape(len(values), -1).mean(1)
        return torch.tensordot(is_there.float() / is_there.sum(0), values, dims=([0], [0]))

    base, source, effects = bases.mean(0), sources.mean(0), each.nanmean(0)
    position_effects, head_effects = mean_splits(outcomes) if prompts == 1 else (None, None)
    return Patch(
        clean=source if direction == "restore" else base,
        corrupt=base if direction == "restore" else source,
        restored=None if method == "gradient" else effects + by_cell(bases),
        effects=effects,
        axes=grid.axes,
        exact=exact,
        each=each.unflatten(0, (prompts, -1)),
        gaps=by_cell(sources.nan_to_num() - bases),
        position_effects=position_effects,
        head_effects=head_effects,
        direction=direction,
    )
