"""Telling one model from another, on any device, in any dtype and under any name.

A description holds hashes of every weight: as it is held, and rounded to each 16-bit dtype. Two descriptions are
compared at the finest precision that both have. Comparing them does not import torch.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import xxhash

if TYPE_CHECKING:
    from torch import Tensor

Description = dict[str, Any]
_ROUNDINGS = ("bfloat16", "float16")
_CPU_CHUNK, _GPU_CHUNK = 2**18, 2**24


def same_weights(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two descriptions are of one model. Other keys are ignored, so a manifest's `model` will do."""
    if not (first.get("weights") and second.get("weights")):  # an older one knows only a sample of the weights
        samples = [{one["fingerprint"], one.get("float16_fingerprint", one["fingerprint"])} for one in (first, second)]
        return not samples[0].isdisjoint(samples[1])
    first, second = first["weights"], second["weights"]
    if first["dtypes"] == second["dtypes"]:
        return first["exact"] == second["exact"]
    roundings = {*_ROUNDINGS} & {*first["dtypes"], *second["dtypes"]} or {"float16"}
    return any(first[dtype] == second[dtype] for dtype in roundings)


def other_model(stored: Mapping[str, Any], given: Mapping[str, Any], any_dtype: bool = False) -> str | None:
    """How a stored description of a model differs from the given one, if it does, apart from hooks and edits."""
    idle, adapter = given.get("idle_adapters"), stored.get("configuration", {}).get("adapter")
    if idle and adapter == idle["adapter"]:  # an older description, made with the same adapters switched off
        given = {**given, **idle, "configuration": given["configuration"] | {"adapter": adapter}}
    if not same_weights(stored, given):
        return f"another model ({stored['name']}, whose fingerprint differs)"
    if stored.get("tokenizer") != given.get("tokenizer"):
        what = "vocabulary, chat template or stop tokens"
        return f"another model ({stored['name']}, whose tokenizer differs in its {what})"
    if not any_dtype and stored.get("dtype") != given.get("dtype"):
        return f"another model ({stored['name']}, whose dtype is {stored['dtype']}, not {given['dtype']})"
    for key, then, now in _shared_settings(stored, given):
        if then != now:
            what = "adapter is switched or scaled otherwise" if key == "adapter" else f"{key} is {then}, not {now}"
            return f"another model ({stored['name']}, whose {what})"
    return None


def _shared_settings(stored: Mapping[str, Any], given: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Those that both descriptions have, with their two values. An older description has fewer, or none."""
    then, now = (model.get("configuration", {}) for model in (stored, given))
    yield from ((key, then[key], now[key]) for key in then if key in now)
    then, now = (model.get("settings") or {"transformers": None, "values": {}} for model in (stored, given))
    for key in sorted(then["values"].keys() & now["values"].keys()):
        values = then["values"][key], now["values"][key]
        # Another version of transformers may fill in a default, or hold a setting in another form.
        if then["transformers"] == now["transformers"] or _are_alike(*values):
            yield key, *values


def _are_alike(first: Any, second: Any) -> bool:
    return type(first) is type(second) or {type(first), type(second)} == {int, float}


def hash_all(tensors: Iterable[tuple[str, "Tensor"]]) -> dict[str, Any]:
    """A description's `weights`, from named tensors in any order."""
    hashes: dict[str, list[str]] = {}
    dtypes: Counter[str] = Counter()
    for name, tensor in tensors:
        if not name.endswith("bias") or tensor.any():  # a bridge gives the unembedding a bias of zeros
            hashes[name] = _hashes(tensor.detach())
            dtypes[str(tensor.dtype).removeprefix("torch.")] += 1
    totals = {
        key: xxhash.xxh3_64_hexdigest(repr([(name, hashes[name][index]) for name in sorted(hashes)]).encode())
        for index, key in enumerate(["exact", *_ROUNDINGS])
    }
    return totals | {"dtypes": dict(dtypes)}


def _hashes(tensor: "Tensor") -> list[str]:
    """Of the values as they are, and after each rounding."""
    import torch

    can_round = tensor.is_floating_point() and tensor.itemsize > 1
    dtypes = [tensor.dtype, *(getattr(torch, name) if can_round else tensor.dtype for name in _ROUNDINGS)]
    running = {dtype: xxhash.xxh3_64() for dtype in dtypes}
    for chunk in tensor.flatten().split(_CPU_CHUNK if tensor.is_cpu else _GPU_CHUNK):
        for dtype, hashed in running.items():
            hashed.update(chunk.to(dtype).contiguous().view(torch.uint8).cpu().numpy().data)
    return [running[dtype].hexdigest() for dtype in dtypes]


def hash_samples(parameters: Iterable["Tensor"]) -> Description:
    """The hashes of a sample of each matrix, which are all that older runs and detectors hold."""
    samples = [_sample(weight) for weight in parameters]
    return {"fingerprint": _hash(samples), "float16_fingerprint": _hash([sample.half() for sample in samples])}


def _sample(weight: "Tensor") -> "Tensor":
    import torch

    if weight.ndim < 2 or weight.is_meta:
        return torch.empty(0, device="cpu")
    values = weight.detach()
    if type(values).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # quantised, as by torchao or quanto
        values = values.dequantize()
    return values.flatten()[:: max(1, values.numel() // 1021)].cpu().float()


def _hash(samples: list["Tensor"]) -> str:
    digests = {hashlib.sha256(sample.bfloat16().float().numpy().tobytes()).digest() for sample in samples}
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]
