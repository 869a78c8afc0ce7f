"""Entropy neurons (Stolfo et al., 2024), which set a model's confidence and hardly change its choice of token.

They lie in the last MLP, and write where the unembedding reads least. That lengthens the stream, so the final norm
shrinks every logit alike.
"""

import random
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from mechuq.engine import Row
from mechuq.engine.model import Model, as_model
from mechuq.errors import MechuqError
from mechuq.explaining.direct import read_last
from mechuq.hooks import Edit, hook_name, mixing
from mechuq.model.lens import Lens, capped
from mechuq.model.linear import Affine, Norm, Vectors, Writer, unembedding
from mechuq.model.precision import in_float32
from mechuq.patching.branches import final_states, trunks
from mechuq.patching.prompts import tokenised


@torch.no_grad()
def entropy_neurons(
    model: Model | Lens,
    prompts: Any = None,
    *,
    count: int = 10,
    controls: int = 10,
    seed: int = 0,
    prepend_bos: bool | None = None,
) -> pd.DataFrame:
    """The last layer's neurons whose weights move the logits least, best first.

    Args:
        model: From `mechuq.load`, or a TransformerBridge or HookedTransformer.
        prompts: Texts, or any prompts that `mechuq.patch` takes. With them, each neuron is tested: it is set to its
            mean over their tokens, with the final norm's scale free, and again with it held.
        count: How many neurons to list.
        controls: How many others, chosen by `seed`, to test and list after them.
        prepend_bos: Whether a text starts with BOS. The default is that of `lens.to_tokens`.

    Returns:
        Each neuron's `layer`, `neuron`, `weight_norm`, and `logit_variance`: that of the cosines between its output
        weights and the tokens' unembeddings. The test adds the mean absolute change of the next token's loss and of
        the entropy, in nats, as `loss_free`, `loss_held`, `entropy_free` and `entropy_held`. `through_scale` is
        1 - loss_held / loss_free, and a neuron is `confirmed` if that is larger than for every `control`.
    """
    wrapped = as_model(model)
    if not all(isinstance(one, Integral) and one > 0 for one in (count, controls)):
        raise MechuqError(
            f"`count` and `controls` are whole numbers from 1, unlike {count!r:.20} and {controls!r:.20}."
        )
    layer = wrapped.n_layers - 1
    wrapped.sites.require([name := hook_name("post", layer)])
    with in_float32(wrapped.lens):
        with wrapped.undisturbed():
            writer = Writer.of(wrapped, "post", layer, wrapped.sites.shapes[name][0])
            norm, unembed = Norm(wrapped, wrapped.lens.ln_final), unembedding(wrapped)
        table = _from_weights(writer, norm, unembed).sort_values("logit_variance", kind="stable", ignore_index=True)
        table.insert(0, "layer", layer)
        if prompts is None:
            return table.head(count)
        others = random.Random(seed).sample(rest := range(count, len(table)), min(controls, len(rest)))
        table = table.loc[[*table.index[:count], *sorted(others)]]
        ids = [prompt.ids for prompt in tokenised(wrapped, prompts, "prompts", prepend_bos)]
        changes = _ablated(wrapped, ids, table["neuron"].tolist(), norm, unembed)
    table[["loss_free", "entropy_free", "loss_held", "entropy_held"]] = changes.flatten(1).numpy()
    share = 1 - table["loss_held"] / table["loss_free"]
    is_control = table.index >= count
    return table.assign(through_scale=share, confirmed=share > share[is_control].max(), control=is_control)


def _from_weights(writer: Writer, norm: Norm, unembed: Affine) -> pd.DataFrame:
    """The norms' gains are folded in, and the unembedding is centred, since a shift of all logits changes nothing."""
    written = torch.cat(list(writer.projection.parts())).T
    written = norm.centred(writer.norm.gain * writer.norm.centred(written) if writer.norm else written)
    vocabulary = len(unembed.weight)
    centre = torch.stack([part.sum(0) for part in unembed.parts()]).sum(0) / vocabulary
    mean, moments = torch.zeros_like(centre), centre.new_zeros(len(centre), len(centre))
    for part in unembed.parts():
        tokens = normalize(norm.centred(norm.gain * (part - centre)))
        mean += tokens.sum(0) / vocabulary
        moments += tokens.T @ tokens / vocabulary
    unit, length = normalize(written), written.norm(dim=1)
    variance = ((unit @ moments * unit).sum(1) - (unit @ mean).square()).where(length > 0, torch.nan)
    return pd.DataFrame({"neuron": range(len(unit)), "logit_variance": variance.cpu(), "weight_norm": length.cpu()})


def _ablated(
    model: Model, prompts: Sequence[Tensor], neurons: Sequence[int], norm: Norm, unembed: Affine
) -> Float[Tensor, "neuron 2 2"]:
    """With the scale free and held, of the loss and the entropy. The first position is left out as an outlier."""
    if not (prompts := [ids for ids in prompts if len(ids) > 2]):
        raise MechuqError("The test needs a prompt of at least three tokens.")
    rows, layer = [Row(ids[:-1], last=len(ids) - 2) for ids in prompts], model.n_layers - 1
    [activations] = read_last(model, rows, [hook_name("post", layer)])[1].values()
    means, sums = activations.float().mean(0), torch.zeros(len(neurons), 2, 2)

    def measured(normed: Vectors, tokens: Tensor) -> Float[Tensor, "2 pos"]:
        found = []
        for some, own in zip(normed.split(model.readout_chunk), tokens.split(model.readout_chunk), strict=True):
            log_probs = capped(model.lens, unembed(some)).log_softmax(-1)
            found.append(torch.stack([-log_probs[range(len(own)), own.tolist()], mixing.entropy(log_probs)]))
        return torch.cat(found, dim=1).cpu()

    for row, ids in zip(rows, prompts, strict=True):
        [trunk] = trunks(model, [row], keep=False)
        edits = [Edit.ablate("post", layer, means[one], positions=range(1, row.count), neurons=one) for one in neurons]
        final, *ablated = trunk.output.final.float(), *final_states(model, [(trunk, trunk.branch([e])) for e in edits])
        with model.undisturbed():
            clean = measured(norm(final), ids[2:])
            for total, moved in zip(sums, ablated, strict=True):
                both = [measured(normed, ids[2:]) for normed in (norm(moved), norm.held(moved.float(), final))]
                total.add_((torch.stack(both) - clean).abs().sum(-1))
    return sums / len(activations)
