"""What a checkpoint's configuration says, and TransformerLens does not."""

import warnings
from typing import Any

from mechuq.model.lens import Lens, hugging_face_model

# Hugging Face's `generate` follows these even without sampling.
_IGNORED = (
    "bad_words_ids", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id", "min_length",
    "min_new_tokens", "no_repeat_ngram_size", "sequence_bias", "stop_strings", "suppress_tokens",
)  # fmt: skip


def window(lens: Lens) -> int:
    """The most tokens that a pass may have."""
    rope, stated = _rope(lens), lens.cfg.n_ctx
    original = rope.get("original_max_position_embeddings") or stated
    if rope.get("rope_type") == "longrope":  # one token more changes every position's encoding, and so all cached keys
        return min(stated, original)
    return max(stated, int(original * (rope.get("factor") or 1))) if rope.get("rope_type") == "yarn" else stated


def adjustable(lens: Lens) -> dict[str, Any]:
    """The settings that people edit in a checkpoint, which change its answers and not its weights."""
    found = {key: _rope(lens).get(key) for key in ("rope_type", "rope_theta", "factor")}
    found["sliding_window"] = getattr(_config(lens), "sliding_window", None)
    return found | {"repetition_penalty": getattr(generation_config(lens), "repetition_penalty", None) or 1.0}


def generation_config(lens: Lens) -> Any:
    return getattr(hugging_face_model(lens), "generation_config", None)


def warn_of_ignored_settings(lens: Lens) -> None:
    if names := [name for name in _IGNORED if getattr(generation_config(lens), name, None)]:
        message = f"mechuq ignores this checkpoint's {', '.join(names)}, so answers may differ from Hugging Face's."
        warnings.warn(message, stacklevel=3)


def _config(lens: Lens) -> Any:
    inner = hugging_face_model(lens)
    return inner.config.get_text_config() if inner is not None else None


def _rope(lens: Lens) -> dict[str, Any]:
    return getattr(_config(lens), "rope_parameters", None) or {}
