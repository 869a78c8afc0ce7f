"""Loading a Hugging Face checkpoint into TransformerLens."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from mechuq.errors import MechuqError, require_choice
from mechuq.model.adapters import add_adapter
from mechuq.model.bridging import bridge, keep_four_bits_unpacked, text_only
from mechuq.model.chat_template import settle_template
from mechuq.model.checks import require_finite, require_unchanged, trial_logits
from mechuq.model.device import Place, chosen_device, chosen_dtype, log_loaded, requiring_room
from mechuq.model.fingerprint import Description
from mechuq.model.hub import Source, base_of, blaming_model, has_tokenizer, load_tokenizer
from mechuq.model.lens import Lens
from mechuq.model.network import Network
from mechuq.model.weights import describe_weights

Wrapper = TypeVar("Wrapper", bound=Network)
DTYPES = ("float32", "bfloat16", "float16")


def load_checkpoint(
    wrap: type[Wrapper],
    name: str | Path,
    device: str | torch.device | dict[str, int | str] | None,
    dtype: str | torch.dtype | None,
    revision: str | None,
    trust_remote_code: bool,
    chat: bool,
    chat_template: str | Path | None,
) -> Wrapper:
    """The work of `mechuq.load`, which describes the arguments."""
    name = os.path.expanduser(name)  # noqa: PTH111 (a Path would turn the slash of a hub name on Windows)
    place = device if isinstance(device, dict) else chosen_device(device)
    _require_no_offloading_from_gpu(place)
    if isinstance(dtype, str):
        require_choice("dtype", dtype, DTYPES)

    checkpoint = _Checkpoint(Source(name, revision), trust_remote_code)
    settle_template(checkpoint.tokenizer, checkpoint.base.name, chat, chat_template)
    dtype = chosen_dtype(dtype, place, checkpoint.config.dtype, checkpoint.count_weights)
    with requiring_room(name, place):
        saved_as = checkpoint.describe_unrounded() if dtype in ("float16", torch.float16) else None
        inner = checkpoint.weights(dtype, place)
        _require_no_offloading_from_gpu(getattr(inner, "hf_device_map", place))
        with blaming_model(checkpoint.source):
            unbridged = trial_logits(inner)
        require_finite(unbridged)
        inner = text_only(inner)
        model = wrap(checkpoint.bridge(inner, place), checkpoint.tokenizer, name)
        require_unchanged(inner, unbridged)
    model.saved_as, model.given_template = saved_as, checkpoint.tokenizer.chat_template if chat_template else None
    log_loaded(name, inner)
    return model


class _Checkpoint:
    """A model, or an adapter with its `base`."""

    def __init__(self, source: Source, trust_remote_code: bool) -> None:
        self.source, self.trust_remote_code = source, trust_remote_code
        with blaming_model(source):
            self.base = base_of(source)
            owner = source if self.base == source or has_tokenizer(source) else self.base
        with blaming_model(source, owner):
            self.tokenizer = load_tokenizer(owner, trust_remote_code=trust_remote_code)

    @cached_property
    def config(self) -> Any:
        with blaming_model(self.source, self.base):
            return self._read(AutoConfig, self.base)

    @property
    def _auto_class(self) -> Any:
        config = self.config
        is_only_for_images = hasattr(config, "text_config") and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
        has_code = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
        return AutoModelForImageTextToText if is_only_for_images and not has_code else AutoModelForCausalLM

    def count_weights(self) -> int:
        """Without reading them."""
        with blaming_model(self.source, self.base), torch.device("meta"):
            return self._auto_class.from_config(self.config, trust_remote_code=self.trust_remote_code).num_parameters()

    def weights(self, dtype: str | torch.dtype, place: Place) -> Any:
        with blaming_model(self.source, self.base):
            inner, loading = self._read(
                self._auto_class,
                self.base,
                dtype=dtype,
                device_map=place,
                attn_implementation="eager",  # the bridge computes it so in any case, and needs the masks to match
                output_loading_info=True,
            )
            _require_all_weights(loading["missing_keys"])
        if self.base != self.source:
            with blaming_model(self.source):
                _require_all_weights(add_adapter(inner, self.source))
        keep_four_bits_unpacked(inner)
        return inner.eval()

    def bridge(self, inner: Any, place: Place) -> Lens:
        device = None if isinstance(place, dict) or place == "auto" else place
        with blaming_model(self.source):
            return bridge(
                inner,
                self.tokenizer,
                self.base.name,
                self.trust_remote_code,
                device=device,
                revision=self.base.revision,
            )

    def describe_unrounded(self) -> Description | None:
        """The weights as they were saved, whose hashes cannot be worked out from a copy in float16."""
        if self.config.dtype == torch.float16 or hasattr(self.config, "quantization_config"):
            return None
        return describe_weights(self.bridge(text_only(self.weights("auto", "cpu")), "cpu"))

    def _read(self, auto_class: Any, source: Source, **options: Any) -> Any:
        return auto_class.from_pretrained(
            source.name, revision=source.revision, trust_remote_code=self.trust_remote_code, **options
        )


def _require_all_weights(missing: set[str]) -> None:
    if missing:
        raise ValueError(f"its checkpoint lacks {min(missing)}, which would be random")


def _require_no_offloading_from_gpu(place: Place) -> None:
    devices = {str(device) for device in place.values()} if isinstance(place, dict) else set()
    if devices & {"cpu", "disk"} and devices - {"cpu", "disk"}:
        raise MechuqError(
            "TransformerLens cannot run a model that is partly on a GPU and partly offloaded: "
            "use more GPUs, a 16-bit dtype or a quantised checkpoint, or else the CPU alone."
        )
