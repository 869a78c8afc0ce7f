"""Where a model's modules lie: in the architectures that the fast path knows, and beneath a bridge's wrappers.

A new architecture needs a line in `ARCHITECTURES`, if its attention goes through transformers' `AttentionInterface`
and is causal but for the `sliding_window` and `softcap` that it passes there. Loading tests it against its bridge.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn

from mechuq.model.lens import HOOK_TABLES, Lens, hugging_face_model


@dataclass(frozen=True)
class Architecture:
    """The names of modules in a block.

    Attributes:
        attn_out: The one whose output attention adds to the stream.
        mlp_out: Likewise for the MLP.
        down: The MLP's own that reads its neurons. A mixture of experts has none.
        qkv_by_head: Whether a joint projection gives each head's query, key and value together.
    """

    attn_out: str = "self_attn"
    mlp_out: str = "mlp"
    down: str | None = "down_proj"
    qkv_by_head: bool = False


_LIKE_LLAMA = Architecture()
_EXPERTS = Architecture(down=None)
_NORMED_OUTPUTS = Architecture("post_attention_layernorm", "post_feedforward_layernorm")

ARCHITECTURES = {
    "gemma": _LIKE_LLAMA,
    "gemma2": _NORMED_OUTPUTS,
    "gemma3_text": _NORMED_OUTPUTS,
    "gpt2": Architecture("attn", down="c_proj"),
    "gpt_neox": Architecture("attention", down="dense_4h_to_h", qkv_by_head=True),
    "llama": _LIKE_LLAMA,
    "mistral": _LIKE_LLAMA,
    "mixtral": _EXPERTS,
    "olmo2": _NORMED_OUTPUTS,
    "phi3": _LIKE_LLAMA,
    "qwen2": _LIKE_LLAMA,
    "qwen3": _LIKE_LLAMA,
    "qwen3_moe": _EXPERTS,
}


def architecture_of(lens: Lens) -> Architecture | None:
    """None for a model that can run only through TransformerLens, as an offloaded one does."""
    inner = hugging_face_model(lens)
    if inner is None or any(parameter.is_meta for parameter in inner.parameters()):
        return None
    config = inner.config.get_text_config()
    return None if getattr(config, "use_bidirectional_attention", False) else ARCHITECTURES.get(config.model_type)


def bare(module: Any) -> Any:
    return getattr(module, "original_component", module)


def unwrapped(module: nn.Module, config: Any, substitute: Callable[[Any], nn.Module | None]) -> Any:
    """A copy of a module tree with the same weights, `config` for its configuration, and no bridges or hooks.

    A module for which `substitute` gives another is replaced by that. The original tree is not changed.
    """
    module = bare(module)
    if (other := substitute(module)) is not None:
        return other
    if not (isinstance(module, nn.ModuleList) or type(module).__module__.startswith("transformers.")):
        return module  # torch's own, or an adapter, whose switches must stay live
    twin = copy.copy(module)
    state = vars(twin)
    state.pop("forward", None)  # which the bridge or accelerate has put there
    state |= {table: OrderedDict() for table in HOOK_TABLES} | {"training": False}
    state["_modules"] = {
        name: child and unwrapped(child, config, substitute) for name, child in module._modules.items()
    }
    if "config" in state:
        state["config"] = config
    return twin


def is_adapted(module: nn.Module) -> bool:
    """Whether it is a layer of peft's, which adds an adapter to the layer inside it."""
    return hasattr(type(module), "get_base_layer")


def joint_projections(lens: Lens) -> Iterator[tuple[nn.Module, list[Any]]]:
    """Each joint projection that the bridge has split, with the bridges of its parts."""
    for block in lens.blocks:
        attention, mlp = (getattr(block._modules.get(name), "_modules", {}) for name in ("attn", "mlp"))
        gate_up = getattr(bare(block._modules.get("mlp")), "gate_up_proj", None)
        joints = [(attention.get("qkv"), [attention.get(name) for name in "qkv"])]
        joints.append((gate_up, [mlp.get("gate"), mlp.get("in")]))
        for joint, parts in joints:
            if joint is not None and all(part is not None for part in parts):
                yield bare(joint), parts


def layouts(lens: Lens, widths: list[int]) -> Iterator[list[Int[Tensor, " d_out"]]]:
    """Which of a joint projection's outputs may be whose: one part after another, or in turns for each head."""
    for groups in (1, lens.cfg.n_heads, lens.cfg.n_key_value_heads or 1):
        if all(width % groups == 0 for width in widths):
            by_group = torch.arange(sum(widths)).view(groups, -1).split([width // groups for width in widths], dim=1)
            yield [columns.flatten() for columns in by_group]


def are_apart(joint: Any, parts: list[Any]) -> bool:
    """Whether the parts are no views of their joint projection. It is the parts that the bridge computes with."""
    return any(
        own is not None and (whole is None or own.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr())
        for part in parts
        for own, whole in ((part.weight, joint.weight), (part.bias, joint.bias))
    )
