"""From final states to the probabilities of tokens, a few positions at a time."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq.engine.projection import wants_weight_gradients
from mechuq.hooks.mixing import entropy
from mechuq.model.devices import send
from mechuq.model.lens import Resid
from mechuq.model.model import Model

States = Float[Tensor, "token d_model"]


def likelihoods(logits: Float[Tensor, "token vocab"], tokens: Int[Tensor, " token"]) -> Float[Tensor, "2 token"]:
    """Each token's log-probability, and the entropy of its distribution."""
    every = logits.log_softmax(-1)
    return torch.stack([every.gather(-1, send(tokens, every.device)[:, None])[:, 0], entropy(every)])


def read_likelihoods(model: Model, states: States, tokens: Int[Tensor, " token"]) -> Float[Tensor, "2 token"]:
    chunks = zip(states.split(model.readout_chunk), tokens.split(model.readout_chunk), strict=True)
    return torch.cat([likelihoods(model.readout(some[None])[0], ids) for some, ids in chunks], dim=1)


def log_probs(model: Model, resid: Resid, tokens: Int[Tensor, " pos"]) -> Float[Tensor, "batch pos"]:
    flat, wanted = resid.flatten(0, 1), send(tokens.long(), resid.device).repeat(len(resid))
    chunks = zip(flat.split(model.readout_chunk), wanted.split(model.readout_chunk), strict=True)
    return torch.cat([_chunk(model, states, ids) for states, ids in chunks]).view(resid.shape[:2])


def _chunk(model: Model, states: States, tokens: Int[Tensor, " token"]) -> Float[Tensor, " token"]:
    """Each value depends on its own state alone. So its gradient is taken at once, and no logits are kept for it."""
    if wants_weight_gradients() or not (states.requires_grad and torch.is_grad_enabled()):
        return _log_probs(model, states, tokens)
    fixed = states.detach().requires_grad_()
    found = _log_probs(model, fixed, tokens)
    [slope] = torch.autograd.grad(found.sum(), [fixed])
    return found.detach() + ((states - states.detach()) * slope).sum(-1).to(found.device)


def _log_probs(model: Model, states: States, tokens: Int[Tensor, " token"]) -> Float[Tensor, " token"]:
    every = model.readout(states[None])[0].log_softmax(-1)
    return every.gather(-1, tokens[:, None].to(every.device))[:, 0]
