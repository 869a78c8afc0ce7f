"""Llamas with random weights, which cost what trained ones of their shape do."""

import torch
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import AutoModelForCausalLM, LlamaConfig

import mechuq

SMOLLM_135M = {"layers": 30, "width": 576, "mlp": 1536, "heads": 9, "key_heads": 3, "vocabulary": 49152}
LLAMA_8B = {"layers": 32, "width": 4096, "mlp": 14336, "heads": 32, "key_heads": 8, "vocabulary": 128256}


def random_llama(layers, width, mlp, heads, key_heads, vocabulary, device="cpu", dtype=torch.float32):
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
        max_position_embeddings=8192,
    )
    with torch.device(device):
        inner = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager").eval()
    lens = build_bridge_from_module(inner, "LlamaForCausalLM", hf_config=config, dtype=dtype, device=device)
    return mechuq.Model(lens, name=f"A random Llama of {layers} layers, {width} wide")
