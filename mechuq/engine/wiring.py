"""The residual stream as a graph: what each head writes to it, and what a head or an MLP makes of what it reads.

A receiver can so be given an input of its own, by setting its `q`, `k`, `v` or `mlp.in` to what it would read there.
No family is listed. Each layer's norms are those that reproduce a short pass, and a model with none is refused.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechuq.errors import MechuqError
from mechuq.hooks import hook_name
from mechuq.model import lens as lenses
from mechuq.model.architectures import bare, is_adapted, layouts
from mechuq.model.checks import is_close, trial_ids
from mechuq.model.device import device_of
from mechuq.model.linear import Affine, Norm, Writer
from mechuq.model.network import Network
from mechuq.model.precision import activation_dtype, in_float32

HEAD_INPUTS = ("q", "k", "v")
Stream = Float[Tensor, "token d_model"]
_REFUSAL = "A circuit needs a stream that is a sum of heads and MLPs, each reading it through at most a norm."


class Wiring:
    """Of one model, as its weights are now.

    Attributes:
        mlp_site: Where an MLP is given another input: `mlp.in`. A HookedTransformer lacks that, and has `mlp_out`.
        is_parallel: Whether a layer's MLP reads `resid_pre`, and so not that layer's heads.
    """

    def __init__(self, model: Network) -> None:
        self.model, self.is_parallel = model, bool(model.lens.cfg.parallel_attn_mlp)
        self.mlp_site = "mlp_out" if lenses.hugging_face_model(model.lens) is None else "mlp.in"
        for site in ("attn_out", "mlp_out", "z", *HEAD_INPUTS, self.mlp_site):
            _require(model.has_site(site), f"This model does not have the site {site} alike in every layer.")
        _require(model.is_additive, "This model's layers add something else to it, or scale it.")
        _require(
            not any(x.is_meta for x in model.lens.blocks.parameters()),
            "It also needs the weights at hand, not offloaded.",
        )
        self._writers: list[Writer] = []
        self._projections: dict[tuple[str, int], Affine] = {}
        self._norms: dict[tuple[str, int], Norm | None] = {}
        with torch.no_grad(), model.undisturbed(), in_float32(model.lens):
            for layer, seen in enumerate(self._trial()):
                self._learn(layer, seen)

    def read(self, site: str, layer: int, resid: Float[Tensor, "token *head d_model"]) -> Float[Tensor, "token ..."]:
        """What `q`, `k`, `v` or the `mlp_site` holds if it reads `resid`, which may be one for each of its heads."""
        block, norm = self.model.lens.blocks[layer], self._norms[site, layer]
        resid = resid.to(device_of(block), activation_dtype(self.model.dtype))
        normed = norm.module(resid) if norm else resid
        if site in HEAD_INPUTS:
            weight = self._weight(site, layer, normed)
            found = torch.einsum("thd,hed->the" if normed.ndim == 3 else "td,hed->the", normed, weight)
            return found + self._projections[site, layer].bias.to(found).view(weight.shape[:2])
        if site == "mlp.in":
            return normed
        return block._modules.get("ln2_post", torch.nn.Identity())(block.mlp(normed[None]))[0]

    def back(
        self,
        site: str,
        layer: int,
        resid: Float[Tensor, "step token d_model"],
        gradient: Float[Tensor, "step token ..."],
    ) -> Float[Tensor, "head token d_model"]:
        """From gradients at a site to those in what each of its heads reads, summed over several passes, in float32."""
        if site not in HEAD_INPUTS:
            with torch.enable_grad():
                own = resid.detach().flatten(0, 1).requires_grad_()
                [found] = torch.autograd.grad(self.read(site, layer, own), own, gradient.flatten(0, 1))
            return found.view_as(resid).float().sum(0, keepdim=True).to(self.model.device)
        resid, gradient = (x.to(self.model.device, torch.float32) for x in (resid, gradient))
        weight, norm = self._weight(site, layer, resid), self._norms[site, layer]
        if norm is None:
            return torch.einsum("the,hed->htd", gradient.sum(0), weight)
        # The norm's derivative, written out: autograd would normalise a copy of the stream for each head.
        inverse = norm.inverse_scale(resid.flatten(0, 1)).view(*resid.shape[:2], 1)
        unit, scaled = norm.centred(resid) * inverse, gradient * inverse[..., None]
        weight = norm.centred(weight * norm.gain)
        along = (torch.einsum("std,hed->sthe", unit, weight) * scaled).sum(-1) / resid.shape[-1]
        found = scaled.sum(0).transpose(0, 1) @ weight
        for amounts, direction in zip(along, unit, strict=True):  # what the norm's scale takes back
            found.addcmul_(amounts.T[..., None], direction, value=-1)
        return found

    def written(
        self, layer: int, z: Float[Tensor, "token head d_head"], attn_out: Stream
    ) -> Float[Tensor, "token head d_model"]:
        """Each head's share of `attn_out`, in float32, with an equal part of the bias.

        A norm after attention scales all of a token's heads alike, by the factor that it has in this pass.
        """
        writer, z = self._writers[layer], z.float()
        weight = writer.projection.weight.detach().to(z).T.unflatten(0, z.shape[1:])
        shares = torch.einsum("the,hed->thd", z, weight).add_(writer.projection.bias.to(z) / z.shape[1])
        if writer.norm is None:
            return shares if writer.multiplier == 1 else shares * writer.multiplier
        shares = shares * writer.norm.gain.to(z)
        total = shares.sum(1)
        return shares * ((total * attn_out).sum(-1) / total.square().sum(-1).clamp_min(1e-30))[:, None, None]

    def _weight(self, site: str, layer: int, like: Tensor) -> Float[Tensor, "head d_head d_model"]:
        heads = self.model.sites.shapes[hook_name(site, layer)]
        return self._projections[site, layer].weight.detach().to(like).unflatten(0, heads)

    def _trial(self) -> list[dict[str, Float[Tensor, "2 pos ..."]]]:
        """Each layer's sites, for two rows of other tokens. The second's heads and MLPs get the first's inputs."""
        model, ids = self.model, trial_ids(self.model.lens)[-4:].view(2, -1)
        seen: list[dict[str, Tensor]] = [{} for _ in range(model.n_layers)]

        def note(x: Tensor, hook: object, site: str, layer: int) -> Tensor:
            rows = x.reshape(*ids.shape, *model.sites.shapes.get(hook_name(site, layer), [-1]))
            seen[layer][site] = rows[:1].expand_as(rows) if site in (*HEAD_INPUTS, self.mlp_site) else rows
            return seen[layer][site].reshape(x.shape).clone()

        sites = dict.fromkeys(("resid_pre", *HEAD_INPUTS, "z", "attn_out", self.mlp_site, "mlp_out"))
        places = [(site, layer) for site in sites for layer in range(model.n_layers)]
        hooks = [(hook_name(site, layer), partial(note, site=site, layer=layer)) for site, layer in places]
        lenses.final_states(model.lens, ids.to(model.device), hooks)
        return seen

    def _learn(self, layer: int, both: dict[str, Float[Tensor, "2 pos ..."]]) -> None:
        model, block = self.model, self.model.lens.blocks[layer]
        seen = {site: rows[0].to(model.device) for site, rows in both.items()}
        has_no_other_input = all(is_close(*both[site]) for site in ("attn_out", "mlp_out"))
        _require(has_no_other_input, f"Layer {layer} of this model reads it in some further way.")
        self._writers.append(Writer.of(model, "z", layer, seen["z"][0].numel()))
        adds_up = is_close(self.written(layer, seen["z"], seen["attn_out"]).sum(1), seen["attn_out"])
        _require(adds_up, f"The heads of this model's layer {layer} do not add up to its attn_out.")
        self._projections |= {(site, layer): _projection(model, block.attn, site) for site in HEAD_INPUTS}
        self._find_norm(layer, HEAD_INPUTS, ["ln1"], seen["resid_pre"], seen)
        stream = seen["resid_pre"] if self.is_parallel else seen["resid_pre"] + seen["attn_out"]
        self._find_norm(layer, [self.mlp_site], ["ln2", "ln1"], stream, seen)

    def _find_norm(
        self, layer: int, sites: Sequence[str], names: list[str], resid: Stream, seen: dict[str, Tensor]
    ) -> None:
        modules, rows = self.model.lens.blocks[layer]._modules, resid.float()
        for norm in [*(Norm(self.model, bare(modules[name])) for name in names if name in modules), None]:
            self._norms |= {(site, layer): norm for site in sites}
            is_usual = norm is None or is_close(norm.held(rows, rows), norm(rows))
            if is_usual and all(is_close(self.read(x, layer, resid).flatten(1), seen[x].flatten(1)) for x in sites):
                return
        _require(False, f"In layer {layer} of this model, {', '.join(sites)} cannot be computed in that way.")


def _projection(model: Network, attention: Any, site: str) -> Affine:
    if lenses.hugging_face_model(model.lens) is None:
        own: Any = dict(attention.named_parameters())  # under grouping, only `_W_K` has each key head once
        weight, bias = (own.get(f"_{name}", own.get(name)) for name in (f"W_{site.upper()}", f"b_{site.upper()}"))
        return Affine(weight.mT.flatten(0, 1), bias.detach().flatten())
    if not is_adapted(joint := bare(attention._modules.get("qkv"))):
        return Affine.of(model, attention._modules[site], model.d_model)
    # The bridge's parts of a joint projection lack its adapter.
    whole, base = (Affine.of(model, module, model.d_model) for module in (joint, joint.get_base_layer()))
    parts = [bare(attention._modules[name]).weight for name in HEAD_INPUTS]
    orders = layouts(model.lens, [*map(len, parts)])
    rows = min(orders, key=lambda order: (base.weight[order[-1]] - parts[-1]).norm())[HEAD_INPUTS.index(site)]
    return Affine(whole.weight[rows], whole.bias[rows])


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise MechuqError(f"{_REFUSAL} {fault}")
