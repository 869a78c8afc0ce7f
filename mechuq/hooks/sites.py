"""The names of TransformerLens hook points, and the types of a hook."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

Hook = tuple[str, Callable[..., Any]]

MODULES = ("attn_out", "mlp_out")
EVERYWHERE = slice(None)
_IN_ATTENTION = ("q", "k", "v", "z", "rot_q", "rot_k", "attn_scores", "pattern", "result")
BY_HEAD = (*_IN_ATTENTION, "attn_in", "q_input", "k_input", "v_input")
_IN_MLP = ("pre", "pre_linear", "mid", "post")


def hook_name(site: str, layer: int = 0) -> str:
    """The hook point of a site, such as `blocks.7.hook_mlp_out`. The embeddings have no layer."""
    if site in ("embed", "pos_embed"):
        return f"hook_{site}"
    module = "attn." if site in _IN_ATTENTION else "mlp." if site in _IN_MLP else ""
    return f"blocks.{layer}.{module}hook_{site}"


def positions_first(site: str, activation: Tensor) -> Tensor:
    """An activation as [batch, position, ...], or back again. Attention patterns have their heads first."""
    return activation.transpose(1, 2) if site in ("attn_scores", "pattern") else activation
