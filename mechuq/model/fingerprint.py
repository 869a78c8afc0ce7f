"""Telling one model's weights from another's, on any device and under any name."""

import hashlib
from typing import NamedTuple

import torch
from torch import Tensor

from mechuq.model.lens import Lens, hugging_face_model


class Fingerprints(NamedTuple):
    """Hashes of a sample of every weight matrix: rounded to bfloat16, and rounded to float16 before that.

    They differ, since float16 loses the smallest weights and rounding twice is not rounding once.
    """

    plain: str
    in_float16: str


def fingerprints(lens: Lens) -> Fingerprints:
    samples = [_sample(weight) for weight in (hugging_face_model(lens) or lens).parameters()]
    return Fingerprints(_hash(samples), _hash([sample.half() for sample in samples]))


def _sample(weight: Tensor) -> Tensor:
    if weight.ndim < 2 or weight.is_meta:
        return torch.empty(0, device="cpu")
    values = weight.detach()
    if type(values).__torch_dispatch__ is not Tensor.__torch_dispatch__:  # quantised, as by torchao or quanto
        values = values.dequantize()
    return values.flatten()[:: max(1, values.numel() // 1021)].cpu().float()


def _hash(samples: list[Tensor]) -> str:
    digests = {hashlib.sha256(sample.bfloat16().float().numpy().tobytes()).digest() for sample in samples}
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]
