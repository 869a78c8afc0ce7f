"""The architectures whose own blocks the engine can run, and where a block's sites lie.

A new one needs a line here, if its attention goes through transformers' `AttentionInterface` and is causal but for
the `sliding_window` and `softcap` that it passes there. Each model is also tried against its bridge when it loads.
"""

from dataclasses import dataclass

from mechuq.model.lens import Lens, hugging_face_model


@dataclass(frozen=True)
class Architecture:
    """The names of modules in a block.

    Attributes:
        attn_out: The one whose output attention adds to the stream.
        mlp_out: Likewise for the MLP.
        down: The MLP's own that reads its neurons. A mixture of experts has none.
        qkv_by_head: Whether a joint projection gives each head's query, key and value together.
    """

    attn_out: str = "self_attn"
    mlp_out: str = "mlp"
    down: str | None = "down_proj"
    qkv_by_head: bool = False


_LIKE_LLAMA = Architecture()
_EXPERTS = Architecture(down=None)
_NORMED_OUTPUTS = Architecture("post_attention_layernorm", "post_feedforward_layernorm")

ARCHITECTURES = {
    "gemma": _LIKE_LLAMA,
    "gemma2": _NORMED_OUTPUTS,
    "gemma3_text": _NORMED_OUTPUTS,
    "gpt2": Architecture("attn", down="c_proj"),
    "gpt_neox": Architecture("attention", down="dense_4h_to_h", qkv_by_head=True),
    "llama": _LIKE_LLAMA,
    "mistral": _LIKE_LLAMA,
    "mixtral": _EXPERTS,
    "olmo2": _NORMED_OUTPUTS,
    "phi3": _LIKE_LLAMA,
    "qwen2": _LIKE_LLAMA,
    "qwen3": _LIKE_LLAMA,
    "qwen3_moe": _EXPERTS,
}


def architecture_of(lens: Lens) -> Architecture | None:
    """None for a model that can run only through TransformerLens, as an offloaded one does."""
    inner = hugging_face_model(lens)
    if inner is None or any(parameter.is_meta for parameter in inner.parameters()):
        return None
    config = inner.config.get_text_config()
    return None if getattr(config, "use_bidirectional_attention", False) else ARCHITECTURES.get(config.model_type)
