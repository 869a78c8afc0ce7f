"""What a model's own modules are, beneath a bridge's wrappers. It is read off the model, and no family is listed."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor, nn
from transformers import AttentionMaskInterface

from mechuq.model.device import device_of
from mechuq.model.lens import HOOK_TABLES, Lens, hugging_face_model, path_of_blocks

_MASK_READER = "mechuq_reach"
_FARTHEST = 2**20


class Reach(NamedTuple):
    """How far back a layer attends: over a sliding window, within chunks, or to the start."""

    window: int | None = None
    chunk: int | None = None

    def hides(self, query: Int[Tensor, "..."], key: Int[Tensor, "..."]) -> Tensor:
        """Whether the key at one position is hidden from the query at another."""
        hidden = key > query
        if self.window:
            hidden |= key <= query - self.window
        if self.chunk:
            hidden |= key < query - query % self.chunk
        return hidden


class StandIn(nn.Module):
    """In place of a block. It tells `note` what the block would be given beside the stream."""

    def __init__(self, note: Callable[[tuple[Any, ...], dict[str, Any]], None]) -> None:
        super().__init__()
        self.note = note

    def forward(self, resid: Tensor, *arguments: Any, **options: Any) -> Tensor:
        self.note(arguments, options)
        return resid


def decoder_of(lens: Lens) -> Any:
    """The module that embeds tokens and calls the blocks. Llama 4's `get_decoder` gives the whole model."""
    return hugging_face_model(lens).get_submodule(path_of_blocks(lens).rpartition(".")[0])


def config_for(lens: Lens, implementation: str) -> Any:
    """A copy of the language model's configuration that names another implementation of attention."""
    config = copy.deepcopy(hugging_face_model(lens).config.get_text_config())
    config._attn_implementation = implementation
    return config


@torch.no_grad()
def reaches(lens: Lens) -> list[Reach | None]:
    """Each layer's, from the rule by which the model makes its mask. None for a layer that is given no such mask."""
    found: list[Reach | None] = []

    def note(arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        found.append(next((one for one in (*arguments, *options.values()) if isinstance(one, Reach)), None))

    stand_ins = {bare(block): StandIn(note) for block in lens.blocks} | {bare(lens.ln_final): nn.Identity()}
    stem = unwrapped(decoder_of(lens), config_for(lens, _MASK_READER), stand_ins.get)
    ones = torch.ones(1, 1, dtype=torch.long, device=device_of(lens.embed))
    stem(ones, attention_mask=ones, use_cache=False)
    return found


def _read_mask(
    mask_function: Callable[..., Tensor], device: torch.device, config: Any, local_size: int | None = None, **_: Any
) -> Reach | None:
    """The rule is tried on positions around the ends of a window, and far beyond, which takes no pass."""
    size = local_size or 1
    farthest = max(3 * size, min(config.max_position_embeddings, _FARTHEST))
    queries = torch.tensor([[0], [size - 1], [size], [2 * size + size // 2], [farthest - 1]], device=device)
    keys, first = torch.arange(farthest, device=device)[None], queries.new_zeros(1, 1)
    hidden = ~mask_function(first, first, queries, keys)
    candidates = (Reach(), Reach(window=local_size), Reach(chunk=local_size))
    return next((reach for reach in candidates if torch.equal(reach.hides(queries, keys), hidden)), None)


AttentionMaskInterface.register(_MASK_READER, _read_mask)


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


def owners(block: nn.Module) -> dict[object, tuple[nn.Module, str]]:
    """For each hook point in a bridge's block, the bridge that holds it and its name there, such as "hook_out"."""
    children = [(child, bridge, name) for bridge in block.modules() for name, child in bridge._modules.items()]
    return {child: (bridge, name) for child, bridge, name in children if child and name in ("hook_in", "hook_out")}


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
