"""Direct effects: what each head, MLP and neuron adds straight to a logit, or to a difference of logits.

1. Read the prompts once, and keep what each part writes at the last token.
2. Take the metric's slope along the logits, and carry it back through the soft cap, the unembedding and the final norm.
3. Project each layer's output on that direction, and carry it on through any post-norm to the heads and neurons.

Every norm is held at the scale that it has in the pass, and a soft cap at the factor by which it shrinks each logit.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Unpack

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from mechuq import hooks
from mechuq.drawing.look import Look, Style
from mechuq.engine import Output, Row, forward
from mechuq.engine.model import Cacheable, Model, as_model
from mechuq.errors import MechuqError, require_choice
from mechuq.hooks import MODULES, hook_name
from mechuq.metrics import Metric, Target, log_probability
from mechuq.model.checks import is_close
from mechuq.model.lens import Lens, capped
from mechuq.model.linear import Norm, Vectors, Writer, stream_factor, unembedding
from mechuq.model.precision import in_float32
from mechuq.patching.figure import draw_sweep
from mechuq.patching.pairs import paired

Logits = Float[Tensor, "last vocab"]
Score = Callable[[Logits], Float[Tensor, " last"]]  # of one row, whose `last` positions are measured
_KINDS = ("layer", "head", "neuron")


@dataclass(frozen=True, repr=False, eq=False)
class Shares:
    """A metric's `total`, and what each part adds to it. A part that raises it has a positive share.

    Attributes:
        embed: The last token's embedding, with its position's.
        attention: Each layer's attention, or what a hybrid has in its place.
        heads: They add up to `attention`, but for its bias. NaN where a layer's output is not that of its heads.
        neurons: Likewise for `mlps`. NaN in a mixture of experts.
        bias: Those of the final norm and of the unembedding.
    """

    total: Float[Tensor, "*prompt"]
    embed: Float[Tensor, "*prompt"]
    attention: Float[Tensor, "*prompt layer"]
    mlps: Float[Tensor, "*prompt layer"]
    heads: Float[Tensor, "*prompt layer head"]
    neurons: Float[Tensor, "*prompt layer neuron"]
    bias: Float[Tensor, "*prompt"]

    @property
    def left_over(self) -> Float[Tensor, "*prompt"]:
        """What reaches the stream in another way, such as an edit, and the part of a metric that is not linear."""
        return self.total - self.embed - self.attention.sum(-1) - self.mlps.sum(-1) - self.bias

    def __repr__(self) -> str:
        parts = {"attention": self.attention.sum(-1), "MLPs": self.mlps.sum(-1), "embedding": self.embed}
        parts |= {"final biases": self.bias, "left over": self.left_over}
        listed = ", ".join(f"{name} {share.mean():+z.2f}" for name, share in parts.items())
        return f"{self.total.mean():+z.2f}: {listed}"


@dataclass(frozen=True, repr=False, eq=False)
class DirectEffects(Shares, Cacheable):
    """The shares as means over the prompts, on the CPU.

    Attributes:
        each: The same for each prompt, as in `each.heads[prompt, layer, head]`.
        predicted: Each prompt's likeliest token at the first position that is measured, by which to split the prompts.
        probability: That token's.
        metric: Its name.
        ids: The tokens that were read. A list, if there are several.
        prompt_lengths: How many of the `ids` are each prompt's own.
    """

    each: Shares
    predicted: Int[Tensor, " prompt"]
    probability: Float[Tensor, " prompt"]
    metric: str
    ids: Int[Tensor, " pos"] | list[Int[Tensor, " pos"]]
    prompt_lengths: Sequence[int] = ()

    def to_frame(self, by: str = "head") -> pd.DataFrame:
        """A row per "head", "neuron", or "layer" and module, with its `effect` and that's `spread` over the prompts."""
        require_choice("kind of part", by, _KINDS)
        each = self.each
        by_site = {"layer": dict(zip(MODULES, (each.attention, each.mlps), strict=True))}
        by_site |= {"head": {"z": each.heads}, "neuron": {"post": each.neurons}}
        values = torch.stack(list(by_site[by].values()), dim=1)
        if values.isnan().all():
            raise MechuqError(f"This result has no {by}s: the model has none to read, or they were not asked for.")
        labels = [list(by_site[by]), *map(range, values.shape[2:])]
        index = pd.MultiIndex.from_product(labels, names=["site", "layer", by][: len(labels)])
        by_prompt = pd.DataFrame(values.flatten(1).numpy())
        return pd.DataFrame({"effect": by_prompt.mean(), "spread": by_prompt.std()}).set_index(index).reset_index()

    def top(self, count: int = 10, by: str = "head") -> pd.DataFrame:
        """The rows of `to_frame` with the largest effects, of either sign."""
        return self.to_frame(by).sort_values("effect", key=abs, ascending=False, kind="stable").head(count)

    def plot(self, by: str = "head", **style: Unpack[Style]) -> go.Figure:
        """A map of the heads, bars of the strongest neurons, or curves by "layer"."""
        look, prompts = Look.of(**style), len(self.each.total)
        figure = draw_sweep(self.to_frame(by).assign(exact=True), [] if by == "layer" else [by], False, look)
        notes = [f"Mean of {prompts} prompts{', and standard deviation' * (by == 'layer')}."] * (prompts > 1)
        return look.headed(figure, f"{self.metric}: direct effects", *notes)

    def __repr__(self) -> str:
        mean = f", as a mean of {len(self.ids)} prompts" if isinstance(self.ids, list) else ""
        return f"<DirectEffects{mean}. {self.metric} {super().__repr__()}>"


class Decomposed(NamedTuple):
    shares: Shares
    predicted: Int[Tensor, " row"]
    probability: Float[Tensor, " row"]
    outputs: list[Output]


@torch.inference_mode(False)  # in which the metric's slope could not be taken
@torch.no_grad()
def direct_effects(
    model: Model | Lens,
    prompts: Any,
    metric: Any,
    *,
    neurons: bool = True,
    prepend_bos: bool | None = None,
    float32: bool = True,
) -> DirectEffects:
    """What each head, MLP and neuron adds straight to the prediction at a prompt's last token, from one pass.

    Args:
        model: From `mechuq.load`, or a TransformerBridge or HookedTransformer.
        prompts: One or many, in any form that `mechuq.patch` takes.
        metric: `metrics.logit_difference`; or an answer, or one for each prompt, for its logit less the mean logit,
            summed over its tokens. Any other metric, or a function of the last logits, is taken to first order.
        neurons: False leaves them out, which saves four bytes for each neuron and prompt.
        prepend_bos: Whether a text starts with BOS. The default is that of `lens.to_tokens`.
        float32: Read a 16-bit model in float32. False is faster on a GPU, and leaves its rounding over.
    """
    wrapped = as_model(model)
    is_answer = not (isinstance(metric, Metric) or callable(metric) or _are_functions(metric))
    metric = replace(log_probability(metric), name="Logit") if is_answer else metric
    rows = [pair.clean for pair in paired(wrapped, prompts, None, metric, 1, prepend_bos)]
    scores, size = _scores(wrapped, metric, len(rows), is_answer), wrapped.readout_chunk
    with in_float32(wrapped.lens) if float32 else nullcontext():
        starts = range(0, len(rows), size)
        parts = [decompose(wrapped, rows[at : at + size], scores[at : at + size], neurons) for at in starts]

    def by_prompt(of_parts: Iterable[Tensor]) -> tuple[Tensor, ...]:
        return torch.cat(list(of_parts)).split([row.last for row in rows])

    each = {
        kind: torch.stack([own.sum(0) for own in by_prompt(getattr(part.shares, kind) for part in parts)])
        for kind in vars(parts[0].shares)
    }
    return DirectEffects(
        **{kind: values.mean(0) for kind, values in each.items()},
        each=Shares(**each),
        predicted=torch.stack([own[0] for own in by_prompt(part.predicted for part in parts)]),
        probability=torch.stack([own[0] for own in by_prompt(part.probability for part in parts)]),
        metric=getattr(metric, "name", "Metric"),
        ids=rows[0].ids if len(rows) == 1 else [row.ids for row in rows],
        prompt_lengths=[row.prompt_length or row.count for row in rows],
    )


def _are_functions(metric: Any) -> bool:
    return isinstance(metric, list | tuple) and any(map(callable, metric))


def _scores(model: Model, metric: Any, prompts: int, is_answer: bool) -> list[Score]:
    """A bare answer's is its logits less the mean logit, since a shift of all logits changes no probability."""
    if not isinstance(metric, Metric):
        functions = [metric] * prompts if callable(metric) else metric
        if len(functions) != prompts or not all(map(callable, functions)):
            raise MechuqError(f"Give one function of logits, or one for each of the {prompts} prompts.")
        return [
            partial(lambda own, logits: torch.as_tensor(own(logits[None])).float().mean()[None], own)
            for own in functions
        ]
    if metric.reads_clean:
        raise MechuqError("KL from the clean pass is 0 in that pass, so no part has a direct effect on it.")

    def score(logits: Logits, target: Target) -> Float[Tensor, " last"]:
        value, log_probs = metric.formula(logits[-1:], None, *target.ids), logits.log_softmax(-1)
        if target.forced and metric.with_start:
            value = metric.with_start(value, log_probs[range(len(target.forced)), target.forced].sum())
        return pad(value, (len(logits) - 1, 0)) - (log_probs.mean(-1) if is_answer else 0)

    return [partial(score, target=metric.target(model, index, prompts)) for index in range(prompts)]


def read_last(model: Model, rows: Sequence[Row], names: Sequence[str]) -> tuple[list[Output], dict[str, Tensor]]:
    """`forward`, and the activations at these hook points, at the `last` positions of all rows end to end."""
    seen = [dict[str, Tensor]() for _ in rows]

    def keep(activation: Tensor, hook: object, store: dict[str, Tensor], name: str, last: int) -> None:
        store[name] = activation[0, -last:].to(model.device, copy=True)

    def keeping(row: Row, store: dict[str, Tensor]) -> list[hooks.Hook]:
        return [(name, partial(keep, store=store, name=name, last=row.last)) for name in names]

    outputs = forward(model, [replace(row, hooks=keeping(row, own)) for row, own in zip(rows, seen, strict=True)])
    return outputs, {name: torch.cat([own[name] for own in seen]) for name in names}


def decompose(model: Model, rows: Sequence[Row], scores: Sequence[Score], neurons: bool) -> Decomposed:
    """The rows' scores, at the `last` positions of all rows end to end."""
    for site in MODULES:
        model.require_site(site)
    layers, sites = range(model.n_layers), [*MODULES, "z", *["post"] * neurons]
    names = [hook_name("resid_pre"), *(hook_name(site, at) for site in sites for at in model.layers_with(site))]
    outputs, seen = read_last(model, rows, names)
    with in_float32(model.lens), model.undisturbed():
        logits, total, bias, last = _read_out(model, [output.final for output in outputs], scores)
        directions = [last * math.prod(stream_factor(model, later) for later in layers[at:]) for at in layers]
        attention, mlps = (
            torch.stack([(seen[hook_name(site, at)] * directions[at]).sum(-1) for at in layers], dim=1)
            for site in MODULES
        )
        heads, by_neuron = (
            _side_by_side([_of_units(model, seen, *pair, at, directions[at]) for at in layers])
            for pair in zip(("z", "post"), MODULES, strict=True)
        )
    embed = (seen[names[0]] * directions[0]).sum(-1)
    shares = Shares(*(one.cpu() for one in (total, embed, attention, mlps, heads, by_neuron, bias)))
    return Decomposed(shares, logits.argmax(-1).cpu(), logits.softmax(-1).amax(-1).cpu(), outputs)


def _read_out(
    model: Model, finals: Sequence[Vectors], scores: Sequence[Score]
) -> tuple[Tensor, Tensor, Tensor, Vectors]:
    """The logits, each score, what the last biases add to it, and the direction along which it reads the stream."""
    norm, unembed = Norm(model, model.lens.ln_final), unembedding(model)
    raw = unembed(norm(final := torch.cat(list(finals)).float()))
    logits = capped(model.lens, raw)
    with torch.enable_grad():
        leaves = [own.detach().requires_grad_() for own in logits.split([*map(len, finals)])]
        totals = torch.cat([score(leaf) for score, leaf in zip(scores, leaves, strict=True)])
        if not totals.requires_grad:
            raise MechuqError("This metric has no slope along the logits, so no part has a direct effect on it.")
        slopes = torch.cat(torch.autograd.grad(totals.sum(), leaves))
    slopes = slopes * (logits / raw).where(raw != 0, 1)
    normed = unembed.back(slopes)
    return logits, totals.detach(), normed @ norm.bias + slopes @ unembed.bias, norm.back(normed, final)


def _of_units(
    model: Model, seen: Mapping[str, Tensor], site: str, module: str, layer: int, directions: Vectors
) -> Float[Tensor, "row unit"]:
    """NaN unless the module's output is what its heads or neurons write: an edit may have changed it."""
    if (kept := seen.get(hook_name(site, layer))) is None:
        return directions.new_full((len(directions), model.lens.cfg.n_heads * (site == "z")), torch.nan)
    units = kept.flatten(1).float()
    writer = Writer.of(model, site, layer, units.shape[1])
    found = (units * writer.back(directions, units)).view(*kept.shape[:2], -1).sum(-1)
    return found if is_close(writer(units), seen[hook_name(module, layer)]) else found * torch.nan


def _side_by_side(layers: Sequence[Float[Tensor, "row unit"]]) -> Float[Tensor, "row layer unit"]:
    return pad_sequence([layer.T for layer in layers], padding_value=torch.nan).permute(2, 1, 0)
