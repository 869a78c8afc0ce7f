"""Loading a Hugging Face checkpoint into TransformerLens."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM, AutoTokenizer

from mechuq.errors import MechuqError, require_choice
from mechuq.hub import why_not
from mechuq.model.checks import require_unchanged, trial_logits
from mechuq.model.model import Model
from mechuq.text.missing_template import settle_template

_DTYPES = ("float32", "bfloat16", "float16")


def load(
    name: str | Path,
    device: str | torch.device | dict[str, int | str] | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    chat: bool = True,
    chat_template: str | Path | None = None,
) -> Model:
    """Load a causal language model by its hub name or from a folder.

    Args:
        name: Such as "HuggingFaceTB/SmolLM2-360M-Instruct".
        device: CUDA where there is one, and otherwise the CPU. "auto" spreads the model over all GPUs,
            and a dict is a `device_map` of Hugging Face's.
            Apple's MPS has given silently wrong results, so it is used only when named.
        dtype: The checkpoint's own on CUDA, and otherwise float32.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Whether to run code that comes with the checkpoint.
        chat: False gives plain-text prompts to a base model that ships a chat template, as Qwen's do.
        chat_template: A Jinja template, or a file with one, for a chat model that ships none.
    """
    name = os.path.expanduser(name)  # noqa: PTH111 (a Path would turn the slash of a hub name on Windows)
    device_map = device if isinstance(device, dict) else None
    place = "auto" if device_map else str(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    _require_device(place)
    if isinstance(dtype, str):
        require_choice("dtype", dtype, _DTYPES)
    on_gpu = place.startswith("cuda") or (place == "auto" and torch.cuda.is_available())
    source = {"revision": revision, "trust_remote_code": trust_remote_code}
    with _blaming(name):
        tokenizer = AutoTokenizer.from_pretrained(name, **source)
    settle_template(tokenizer, name, chat, chat_template)
    with _blaming(name):
        inner, loading = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=dtype or ("auto" if on_gpu else torch.float32),
            device_map=device_map or place,
            attn_implementation="eager",  # the bridge computes it so in any case, and needs the masks to match
            output_loading_info=True,
            **source,
        )
        if missing := sorted(loading["missing_keys"]):
            raise ValueError(f"its checkpoint lacks {missing[0]}, which would be random")
        _keep_the_bridge_from_running_code(inner, trust_remote_code)
        unbridged = trial_logits(inner)
        lens = TransformerBridge.boot_transformers(
            name,
            hf_model=inner,
            tokenizer=copy.deepcopy(tokenizer),  # TransformerLens changes the one it is given
            dtype=inner.dtype,
            device=None if place == "auto" else place,
            **source,
        )
    model = Model(lens.eval(), tokenizer, name)
    require_unchanged(inner, unbridged)
    return model


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, ValueError) as error:
        raise MechuqError(f"Cannot load the model {name!r}: {why_not(error)}.") from error


def _keep_the_bridge_from_running_code(inner: Any, trust_remote_code: bool) -> None:
    """Some of its adapters import the checkpoint's code, unasked, and one for images would run pip."""
    if not trust_remote_code:  # the configuration names the adapter
        inner.config.architectures = [type(inner).__name__]
        vars(inner.config).pop("original_architecture", None)
    if hasattr(inner.config, "vision_config") and not find_spec("torchvision"):
        raise ValueError("it reads images too, so install the torchvision that suits your torch")


def _require_device(place: str) -> None:
    if place != "auto":
        try:
            torch.empty(0, device=place)
        except (RuntimeError, AssertionError) as error:
            raise MechuqError(f"The device {place!r} is unknown or not available here.") from error
