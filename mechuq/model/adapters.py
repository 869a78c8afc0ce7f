"""Adapters of the peft library, such as LoRA, which stay unmerged.

The bridge splits a joint projection, such as GPT-2's of queries, keys and values, into copies of its plain weights, and
so loses an adapter that sits on it. Here each copy is replaced by a view of the joint projection's output.
"""

from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechuq.errors import MechuqError
from mechuq.model.architectures import bare, is_adapted, joint_projections, layouts
from mechuq.model.checks import is_close
from mechuq.model.hub import Source
from mechuq.model.lens import Lens, all_modules, hugging_face_model
from mechuq.storing import digest

_MERGE = "merge the adapter with merge_and_unload() before making the bridge"


def add_adapter(inner: Any, source: Source) -> set[str]:
    """Put an adapter into a model, and return the weights that its file lacks. transformers' loader drops DoRA's."""
    import peft

    config = peft.PeftConfig.from_pretrained(source.name, revision=source.revision)
    require_plain_adapter(config)
    adapted = peft.PeftModel(inner, config, autocast_adapter_dtype=False)
    try:
        loading = adapted.load_adapter(
            source.name, "default", torch_device="cpu", autocast_adapter_dtype=False, revision=source.revision
        )
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        raise ValueError("its weights have other shapes than those of its base model") from error
    return set(loading.missing_keys)


def require_plain_adapter(config: Any) -> None:
    if config.is_prompt_learning or config.is_adaption_prompt or getattr(config, "alora_invocation_tokens", None):
        raise ValueError("its adapter adds to the prompt or depends on it, and mechuq runs only those that do neither")


class _Columns(nn.Linear):
    """Some of a joint projection's outputs. It keeps the part's plain weights, which the bridge shows as `W_Q`."""

    joint: nn.Module

    def __init__(self, part: nn.Linear, joint: nn.Module, columns: Int[Tensor, " d_out"]) -> None:
        super().__init__(part.in_features, part.out_features, device="meta")
        self.weight, self.bias, self.columns = part.weight, part.bias, columns.to(part.weight.device)
        vars(self)["joint"] = joint  # not as a child, which would put it in the state dict again

    def forward(self, x: Float[Tensor, "... d_in"]) -> Float[Tensor, "... d_out"]:
        return self.joint(x)[..., self.columns]


def reconnect_adapters(lens: Lens) -> bool:
    """Make the bridge compute the adapters that it lost, and say whether there were any."""
    if hugging_face_model(lens) is None or not any(map(is_adapted, all_modules(lens))):
        return False
    if getattr(lens, "_weights_processed", False):
        raise MechuqError(f"Compatibility mode has processed the weights without their adapter: {_MERGE}.")
    lost = [
        (joint, parts)
        for joint, parts in joint_projections(lens)
        if is_adapted(joint) and not isinstance(bare(parts[0]), _Columns)
    ]
    for joint, parts in lost:
        for part, columns in zip(parts, _layout(lens, joint, [*map(bare, parts)]), strict=True):
            part.set_original_component(_Columns(bare(part), joint, columns).train(part.training))
    return bool(lost)


@torch.no_grad()
def _layout(lens: Lens, joint: Any, parts: list[Any]) -> list[Int[Tensor, " d_out"]]:
    x = torch.randn(2, lens.cfg.d_model, generator=torch.Generator().manual_seed(0)).to(parts[0].weight)
    whole = joint.get_base_layer()(x)
    for layout in layouts(lens, [len(part.weight) for part in parts]):
        if all(is_close(part(x), whole[:, columns]) for part, columns in zip(parts, layout, strict=True)):
            return layout
    raise MechuqError(f"The bridge's split projections differ from those that the adapter is on: {_MERGE}.")


def describe_adapters(lens: Lens) -> str | None:
    """A digest of what the weights do not show: which adapters are switched on, and how strongly."""
    strengths = all_strengths(lens)
    return digest(strengths) if any(strengths) else None


def all_strengths(lens: Lens) -> list[list[tuple[str, float]]]:
    return [[*adapter_strengths(module)] for module in all_modules(lens) if is_adapted(module)]


def active_adapters(layer: Any) -> list[str]:
    return [] if layer.disable_adapters else layer.active_adapters


def adapter_strengths(layer: Any) -> Iterator[tuple[str, float]]:
    for name in active_adapters(layer):
        scaling = getattr(layer, "scaling", 1.0)
        yield name, float(scaling.get(name, 0.0) if isinstance(scaling, dict) else scaling)
