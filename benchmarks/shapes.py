"""Models with random weights, which cost what trained ones of their shape do."""

import torch
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import AutoConfig, AutoModelForCausalLM

import mechuq

LLAMA_8B = {"layers": 32, "width": 4096, "mlp": 14336, "heads": 32, "key_heads": 8, "vocabulary": 128256}


def random_hugging_face(
    layers, width, mlp, heads, key_heads, vocabulary, device="cpu", dtype=torch.float32, kind="llama", attention="eager"
):
    config = AutoConfig.for_model(
        kind,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        head_dim=width // heads,
        vocab_size=vocabulary,
        max_position_embeddings=8192,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention).eval()


def random_llama(tokenizer=None, **shape):
    """Or of another `kind` that takes the same settings, such as gemma2."""
    inner = random_hugging_face(**shape)
    placed = {"hf_config": inner.config, "dtype": inner.dtype, "device": str(inner.device)}
    name = f"A random {inner.config.model_type} of {shape['layers']} layers, {shape['width']} wide"
    return mechuq.Model(build_bridge_from_module(inner, type(inner).__name__, **placed), tokenizer, name)
