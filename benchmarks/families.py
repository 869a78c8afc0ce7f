"""Exact tracing against the plain loop, on a mid-sized random model of each current family."""

import pandas as pd
import torch
import typer

import mechuq
from benchmarks.timing import against_the_loop, hardware
from benchmarks.workload import Workload
from tests import tiny

LAYERS = 16
SHAPE = {"num_hidden_layers": LAYERS, "hidden_size": 512, "intermediate_size": 1408, "vocab_size": 16384}
SHAPE |= {"num_attention_heads": 8, "head_dim": 64, "initializer_range": 0.02}
SLIDING = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * (LAYERS // 2)}
FAMILIES = {
    "llama": {},
    "smollm3": {},
    "olmo3": SLIDING,
    "gpt_oss": SLIDING | {"num_local_experts": 8, "intermediate_size": 512},
    "deepseek_v3": {"num_key_value_heads": 8, "n_routed_experts": 8, "moe_intermediate_size": 384, "head_dim": 32}
    | {"kv_lora_rank": 128, "q_lora_rank": 256, "qk_rope_head_dim": 32, "qk_nope_head_dim": 64, "v_head_dim": 64},
    "llama4_text": {"intermediate_size": 512, "intermediate_size_mlp": 1408, "attention_chunk_size": 256},
    "granite": {},
    "gemma4_text": SLIDING | {"global_head_dim": 128},
}


@torch.no_grad()
def main(names: str = ",".join(FAMILIES), repeats: int = 3):
    rows = {}
    for name in names.split(","):
        model = mechuq.Model(tiny.hf_model(name, **SHAPE | FAMILIES[name]), tiny.tokenizer())
        assert model.is_fast
        work = Workload(model)
        rows[name] = against_the_loop(work, {"dud": work.alone}, repeats)[1].loc["dud"]
    print(f"{hardware()}\n{pd.DataFrame(rows).T.to_string()}")


if __name__ == "__main__":
    typer.run(main)
