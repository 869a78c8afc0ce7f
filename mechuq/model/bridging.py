"""Putting a Hugging Face model into a TransformerBridge, which changes the model."""

import copy
from importlib.util import find_spec
from typing import Any

from transformer_lens.model_bridge import TransformerBridge

from mechuq.model.adapters import reconnect_adapters
from mechuq.model.lens import Lens
from mechuq.model.quantised import blaming_quantisation


def bridge(inner: Any, tokenizer: Any, name: str, trust_remote_code: bool = False, **options: Any) -> Lens:
    """`options` are those of `boot_transformers`."""
    with blaming_quantisation(inner):
        _keep_the_bridge_from_running_code(inner, trust_remote_code)
        lens = TransformerBridge.boot_transformers(
            name,
            hf_model=inner,
            tokenizer=_own_copy(tokenizer),
            dtype=inner.dtype,
            trust_remote_code=trust_remote_code,
            **options,
        )
    reconnect_adapters(lens)
    return lens.eval()


def _own_copy(tokenizer: Any) -> Any:
    """TransformerLens changes the one it is given. 3.9 also reloads it, and fails on one that was built in memory."""
    own = copy.deepcopy(tokenizer)
    if "name_or_path" not in own.init_kwargs:
        own.init_kwargs |= {"name_or_path": "", "add_bos_token": True}
    return own


def _keep_the_bridge_from_running_code(inner: Any, trust_remote_code: bool) -> None:
    """Some of its adapters import the checkpoint's code, unasked, and one for images would run pip."""
    if not trust_remote_code:  # the configuration names the adapter
        inner.config.architectures = [type(inner).__name__]
        vars(inner.config).pop("original_architecture", None)
    if hasattr(inner.config, "vision_config") and not find_spec("torchvision"):
        raise ValueError("it reads images too, so install the torchvision that suits your torch")
