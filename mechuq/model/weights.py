"""Finding the weights that a model computes with, behind bridges, adapters, quantisation and offloading.

torch records no write through `.data`. So `describe_weights` reads all the weights once in each call, for a checksum,
and works out their hashes again only if that has changed.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
import xxhash
from jaxtyping import Int
from torch import Tensor, nn

from mechuq.model.adapters import active_adapters, all_strengths
from mechuq.model.architectures import bare, is_adapted, joint_projections, layouts
from mechuq.model.fingerprint import Description, hash_all, hash_samples
from mechuq.model.lens import Lens, hugging_face_model
from mechuq.storing import digest

Named = Iterator[tuple[str, Tensor]]
_WORDS_AT_ONCE = 2**22
_ADAPTED = ("base_layer", "original_module", "token_adapter")  # where peft keeps the layer that it wraps
_known: WeakKeyDictionary[Lens, tuple[object, Description]] = WeakKeyDictionary()


def describe_weights(lens: Lens, saved: Description | None = None) -> Description:
    """The weights as they are now. `saved` describes the checkpoint from which they were rounded to float16."""
    held = dict(chain(named_weights(lens, fetch=False), _split_weights(lens, only_edited=False)))
    is_offloaded = any(tensor.is_meta for tensor in held.values())
    state = None if is_offloaded else ([*held], checksums(held.values()))
    if is_offloaded or lens not in _known or _known[lens][0] != state:
        every = hash_all(chain(named_weights(lens), _split_weights(lens, only_edited=True)))
        _known[lens] = state, _hash_samples(lens) | {"weights": every}
    found = _known[lens][1]
    if saved and saved["weights"]["float16"] == found["weights"]["float16"]:  # rounding twice is not rounding once
        return saved | {"weights": found["weights"] | {"bfloat16": saved["weights"]["bfloat16"]}}
    return found | {"weights": dict(found["weights"])}


def named_weights(lens: Lens, fetch: bool = True) -> Named:
    """Under the names that they have without a bridge or an adapter. `fetch` reads those that are offloaded."""
    inner = hugging_face_model(lens)
    return lens.named_parameters() if inner is None else _of_module(inner, "", fetch)


def _of_module(module: Any, prefix: str, fetch: bool) -> Named:
    module = bare(module)
    for name, tensor in (module._parameters | module._buffers).items():
        if tensor is not None and name not in module._non_persistent_buffers_set:
            values = module._hf_hook.weights_map[name].to(tensor.dtype) if fetch and tensor.is_meta else tensor
            yield from _unpacked(prefix + name, values)
    for name, child in module._modules.items():
        if child is not None and not _holds_adapters(module):
            yield from _of_module(child, f"{prefix}{name}.", fetch)
        elif name in _ADAPTED:
            yield from _of_module(child, prefix, fetch)
        elif hasattr(child, "keys") and not getattr(module, "merged", False):
            yield from _of_adapters(child, active_adapters(module), f"{prefix}{name}.", fetch)


def _of_adapters(by_adapter: Any, active: list[str], prefix: str, fetch: bool) -> Named:
    """An adapter's name does not count, nor does one that is switched off."""
    for place, own in enumerate(by_adapter[adapter] for adapter in active if adapter in by_adapter):
        if isinstance(own, nn.Module):
            yield from _of_module(own, f"{prefix}{place}.", fetch)
        elif isinstance(own, Tensor):
            yield f"{prefix}{place}", own


def _holds_adapters(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def _unpacked(name: str, tensor: Any) -> Named:
    """A quantised weight is its packed values and its scales."""
    if hasattr(tensor, "__tensor_flatten__"):  # torchao and quanto
        for part in tensor.__tensor_flatten__()[0]:
            yield from _unpacked(f"{name}.{part}", getattr(tensor, part))
        return
    yield name, tensor
    state = getattr(tensor, "quant_state", None)  # bitsandbytes
    for part, scales in (state.as_dict() if state else {"SCB": getattr(tensor, "SCB", None)}).items():
        if isinstance(scales, Tensor):
            yield f"{name}.{part}", scales


def _split_weights(lens: Lens, only_edited: bool) -> Named:
    """Those of the parts into which a bridge has split joint projections.

    Parts that still equal their projection stay out of the hashes, so it does not matter what a bridge splits.
    """
    for place, (joint, bridges) in enumerate(joint_projections(lens) if hugging_face_model(lens) is not None else ()):
        for kind in ("weight", "bias"):
            parts = [getattr(bare(part), kind) for part in bridges]
            if any(part is None or part.is_meta for part in parts):
                continue
            if not (only_edited and _is_intact(lens, joint, kind, parts)):
                for index, part in enumerate(parts):
                    yield from _unpacked(f"split.{place}.{index}.{kind}", part)


def _is_intact(lens: Lens, joint: Any, kind: str, parts: list[Tensor]) -> bool:
    whole = dict(_of_module(joint, "", fetch=True)).get(kind)
    if whole is None or whole.numel() != sum(part.numel() for part in parts):
        return False
    is_linear = isinstance(joint.get_base_layer() if is_adapted(joint) else joint, nn.Linear)
    whole = whole.detach() if is_linear else whole.detach().t()
    return any(
        all(torch.equal(whole[rows].to(part), part) for rows, part in zip(layout, parts, strict=True))
        for layout in layouts(lens, [*map(len, parts)])
    )


def _hash_samples(lens: Lens) -> Description:
    """With all its adapters off a model is its base, but older runs and detectors sampled the adapters even then."""
    inner, strengths = hugging_face_model(lens) or lens, all_strengths(lens)
    found = hash_samples(inner.parameters())
    if any(strengths) or not strengths:
        return found
    return hash_samples(_without_adapters(inner)) | {"idle_adapters": found | {"adapter": digest(strengths)}}


def _without_adapters(module: nn.Module) -> Iterator[Tensor]:
    yield from module.parameters(recurse=False)
    for name, child in module.named_children():
        if name in _ADAPTED or not _holds_adapters(module):
            yield from _without_adapters(child)


def checksums(tensors: Iterable[Tensor]) -> list[object]:
    """Changes if any of the tensors does. It reads their memory once, where it lies, and depends on the device."""
    memories: dict[tuple[torch.device, int], Tensor] = {}
    views: list[object] = []
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if (place := (tensor.device, storage.data_ptr())) not in memories:
            memories[place] = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
        views.append((place, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()))
    sums = [mixed_sum(memory) for memory in memories.values() if not memory.is_cpu]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        hashes = [*pool.map(xxhash.xxh3_64_digest, [x.numpy().data for x in memories.values() if x.is_cpu])]
    return [views, hashes, sums and torch.cat([one.to(sums[0].device) for one in sums]).tolist()]


def mixed_sum(memory: Int[Tensor, " byte"]) -> Int[Tensor, " part"]:
    """A checksum that a GPU works out itself: each chunk's words times fixed odd numbers, summed with overflow."""
    whole = len(memory) // 8 * 8
    sums = [
        (words >> 32).add_(words).mul_(_odd_numbers(memory.device)[: len(words)]).sum()  # the shift keeps the top bit
        for words in memory[:whole].view(torch.int64).split(_WORDS_AT_ONCE)
    ]
    return torch.cat([torch.stack(sums), memory[whole:].long()])


@cache
def _odd_numbers(device: torch.device) -> Int[Tensor, " word"]:
    numbers = torch.randint(2**62, (_WORDS_AT_ONCE,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (2 * numbers + 1).to(device)
