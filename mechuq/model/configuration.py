"""What a checkpoint's configuration says, and TransformerLens does not."""

import inspect
import json
import re
import warnings
from typing import Any

import transformers
from transformers import PreTrainedConfig

from mechuq.model.adapters import describe_adapters
from mechuq.model.lens import Lens, hugging_face_model

# Hugging Face's `generate` follows these even without sampling.
_IGNORED = (
    "bad_words_ids", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id", "min_length",
    "min_new_tokens", "no_repeat_ngram_size", "sequence_bias", "stop_strings", "suppress_tokens",
)  # fmt: skip
# These serve training, generation or another head, or say how a thing is computed and not what.
_WITHOUT_EFFECT = re.compile(
    r"dropout|drop$|^init|_token_id$|^output_|^summary_|^use_cache$|_loss|jitter|^pretraining_tp$|_implementation$"
    r"|^(max_position_embeddings|n_positions|rope_parameters|rope_scaling)$"
)
_ROPE = (
    "rope_type", "rope_theta", "factor", "partial_rotary_factor", "original_max_position_embeddings",
    "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "short_factor",
    "long_factor", "low_freq_factor", "high_freq_factor",
)  # fmt: skip
# Models read these from a checkpoint even where their configuration's class does not declare them.
_UNDECLARED = ("is_causal", "layer_types", "attention_chunk_size")


def window(lens: Lens) -> int:
    """The most tokens that a pass may have."""
    rope, stated = _rope(lens), lens.cfg.n_ctx
    original = rope.get("original_max_position_embeddings") or stated
    if rope.get("rope_type") == "longrope":  # one token more changes every position's encoding, and so all cached keys
        return min(stated, original)
    return max(stated, int(original * (rope.get("factor") or 1))) if rope.get("rope_type") == "yarn" else stated


def reads_only_the_stream(lens: Lens) -> bool:
    """A layer of the smaller Gemma 4s also reads the embeddings, and the keys and values of a layer below."""
    return not any(_setting(_config(lens), name) for name in ("hidden_size_per_layer_input", "num_kv_shared_layers"))


def adjustable(lens: Lens) -> dict[str, Any]:
    """The settings that people edit in a checkpoint, which change its answers and not its weights."""
    found = {key: _rope(lens).get(key) for key in ("rope_type", "rope_theta", "factor")}
    found["sliding_window"] = _setting(_config(lens), "sliding_window")
    found["repetition_penalty"] = getattr(generation_config(lens), "repetition_penalty", None) or 1.0
    return found | {"adapter": describe_adapters(lens)}


def all_settings(lens: Lens) -> dict[str, Any]:
    """Every setting that bears on the logits, with the version of transformers, whose spelling they are in."""
    if (config := _config(lens)) is None:
        return {}
    own = inspect.signature(type(config)).parameters.keys() - inspect.signature(PreTrainedConfig).parameters.keys()
    names = [name for name in [*sorted(own), *_UNDECLARED] if not _WITHOUT_EFFECT.search(name)]
    found = {name: _setting(config, name) for name in names}
    # Gemma-3, for one, has a position encoding for each kind of layer.
    by_layer_type = {f"{kind}.": rope for kind, rope in _rope(lens).items() if isinstance(rope, dict)}
    for prefix, rope in (by_layer_type or {"": _rope(lens)}).items():
        found |= {f"rope_parameters.{prefix}{key}": rope.get(key) for key in _ROPE if rope}
        if rope.get("rope_type") in ("dynamic", "yarn", "longrope"):  # otherwise it only bounds the window
            found["max_position_embeddings"] = config.max_position_embeddings
    as_stored = json.loads(json.dumps(found, default=lambda nested: None))
    return {"transformers": transformers.__version__, "values": as_stored}


def generation_config(lens: Lens) -> Any:
    return getattr(hugging_face_model(lens), "generation_config", None)


def warn_of_ignored_settings(lens: Lens) -> None:
    if names := [name for name in _IGNORED if getattr(generation_config(lens), name, None)]:
        message = f"mechuq ignores this checkpoint's {', '.join(names)}, so answers may differ from Hugging Face's."
        warnings.warn(message, stacklevel=4)


def _config(lens: Lens) -> Any:
    inner = hugging_face_model(lens)
    return inner.config.get_text_config() if inner is not None else None


def _setting(config: Any, name: str) -> Any:
    """A list, if it differs from layer to layer, as the size of Gemma 4's heads does."""
    if name in (getattr(config, "per_layer_attributes", None) or ()):
        return [getattr(layer, name) for layer in config.per_layer_config]
    return getattr(config, name, None)


def _rope(lens: Lens) -> dict[str, Any]:
    return getattr(_config(lens), "rope_parameters", None) or {}
