"""The names of TransformerLens hook points, and how their activations are laid out."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

from mechuq.errors import MechuqError

Hook = tuple[str, Callable[..., Any]]

MODULES = ("attn_out", "mlp_out")
EVERYWHERE = slice(None)
PATTERNS = ("attn_scores", "pattern")
# A mixture of experts routes the tokens of all rows as one list.
ROUTING = ("expert_weights", "expert_indices", "router_scores")
_HEADS_FIRST = (*PATTERNS, "q_normed", "k_normed")
_WITH_HEADS = ("q", "k", "v", "z", "rot_q", "rot_k", "result", *_HEADS_FIRST)
BY_HEAD = (*_WITH_HEADS, "attn_in", "q_input", "k_input", "v_input")

_MODULE_OF = (
    dict.fromkeys((*_WITH_HEADS, "cos", "sin", "hidden_states"), "attn.")
    | dict.fromkeys(("pre", "pre_linear", "mid", "post", *ROUTING), "mlp.")
    | dict.fromkeys(("normalized", "scale"), "ln_final.")
)
_OUTSIDE_BLOCKS = ("embed", "pos_embed", "unembed", "tokens", "rotary_emb", "ln_final", "normalized", "scale")
# Those of TransformerLens's `get_act_name`, and a bridge's own names for the sites that have heads or a skip.
_SYNONYMS = {
    "attn": "pattern", "attn_logits": "attn_scores", "query": "q", "key": "k", "value": "v",
    "mlp_pre": "pre", "mlp_mid": "mid", "mlp_post": "post",
    "attn.q.out": "q", "attn.k.out": "k", "attn.v.out": "v", "attn.o.in": "z",
}  # fmt: skip


def parse_site(site: str) -> tuple[str, int | None]:
    """The short name of a site, such as `z` or `ln1.normalized`, and the layer if it was a full hook name."""
    if not isinstance(site, str):
        raise MechuqError(f"A site is a name such as resid_pre, and not {site!r:.60}.")
    block = re.match(r"blocks\.(\d+)\.", site)
    short = site[block.end() if block else 0 :].replace("hook_", "")
    last = short.rpartition(".")[2]
    if short == _MODULE_OF.get(last, "") + last:
        short = last
    return _SYNONYMS.get(short, short), int(block[1]) if block else None


def is_in_blocks(site: str) -> bool:
    return site.partition(".")[0] not in _OUTSIDE_BLOCKS


@cache
def hook_name(site: str, layer: int = 0) -> str:
    """The hook point of a site, such as `blocks.7.hook_mlp_out`. A full name stays, and embeddings have no layer."""
    if site.startswith("blocks."):
        return site
    site, _ = parse_site(site)
    module, dot, last = (_MODULE_OF.get(site, "") + site).rpartition(".")
    block = f"blocks.{layer}." if is_in_blocks(site) else ""
    return f"{block}{module}{dot}hook_{last}"


def require_axes(site: str, positions: object, heads: object) -> None:
    """Refuse to choose along an axis that a site lacks. None chooses nothing."""
    if heads is not None and site not in BY_HEAD:
        raise MechuqError(f"The site {site} has no heads: z is what each head writes.")
    if positions is not None and site.endswith(ROUTING):
        raise MechuqError(f"The site {site} lists the tokens of all rows together, so it takes no positions.")


def require_real(site: str, hook: object) -> None:
    """Refuse a hook point that holds something other than its site's heads or neurons. `mechuq.Model` marks those."""
    point = getattr(hook, "_target", hook)  # compatibility mode shows a hook point under an alias
    if refusal := getattr(point, "refusals", {}).get(site):
        raise MechuqError(refusal)
    if site in ("pre", "post") and str(getattr(point, "name", "")).endswith(("mlp.hook_in", "mlp.hook_out")):
        raise MechuqError(
            f"In this model {site} holds no neurons, which lie inside a mixture of experts: take mlp_out."
        )
    if site in ("q", "k", "v") and getattr(point, "pos_dim", 1) == 2:
        raise MechuqError(f"In this model {site} does not hold one vector for each token and head: take z.")


def positions_first(site: str, activation: Tensor) -> Tensor:
    """An activation as [batch, position, ...], or back again. Attention patterns have their heads first."""
    if site.endswith(ROUTING):
        return activation[None] if activation.ndim == 2 else activation[0]
    has_heads_first = site in _HEADS_FIRST or site.startswith(("attn.q_norm.", "attn.k_norm."))
    return activation.transpose(1, 2) if has_heads_first and activation.ndim == 4 else activation


def written(site: str, activation: Tensor, new: Tensor) -> Tensor:
    """What a hook returns to replace `activation` by `new`, which has its positions first.

    A bridge's `resid_mid` is only the input of the MLP's norm. The skip connection holds the same tensor, so that
    one site is written in place. Anywhere else that would change tensors that earlier hooks have kept.
    """
    return activation.copy_(new) if site == "resid_mid" else positions_first(site, new)


def for_a_hook(name: object, activation: Tensor) -> Tensor:
    """A copy, in case the hook writes in place. At `resid_mid` it is meant to, as `written` says."""
    return activation if str(name).endswith("resid_mid") else activation.clone()
