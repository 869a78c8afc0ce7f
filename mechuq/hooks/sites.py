"""The names of TransformerLens hook points, and the types of a hook."""

from collections.abc import Callable
from typing import Any

Hook = tuple[str, Callable[..., Any]]

MODULES = ("attn_out", "mlp_out")
EVERYWHERE = slice(None)
_IN_ATTENTION = ("q", "k", "v", "z", "attn_scores", "pattern")


def hook_name(site: str, layer: int = 0) -> str:
    """The hook point of a site, such as `blocks.7.hook_mlp_out`. The site `embed` has no layer."""
    if site == "embed":
        return "hook_embed"
    return f"blocks.{layer}.attn.hook_{site}" if site in _IN_ATTENTION else f"blocks.{layer}.hook_{site}"
