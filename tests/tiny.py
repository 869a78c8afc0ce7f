"""Tiny random models of many architectures, a tokenizer for them, and their TransformerLens forms."""

import copy
from functools import cache
from importlib.metadata import version

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

LENS_3 = version("transformer-lens").startswith("3.")
N_LAYERS, D_MODEL, VOCABULARY = 4, 32, 320

CHAT = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}" + CHAT

_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": D_MODEL,
    "intermediate_size": 64,
    "num_hidden_layers": N_LAYERS,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    # Large weights, so that every module moves the output and a wrong patch cannot hide in the tolerance.
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
_GROUPED = {"num_key_value_heads": 2}
SUPPORTED = {
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | {"head_dim": 16},
    "gemma2": _GROUPED | {"head_dim": 8, "sliding_window": 6, "final_logit_softcapping": 3.0},
    "mistral": _GROUPED | {"sliding_window": 6},
    "mixtral": _GROUPED | {"num_local_experts": 3},
    "gpt2": {},
    "gpt_neox": {},
}
# These are tested against Hugging Face and the plain loop, and not in every other test too.
FURTHER = {
    "gemma": _GROUPED | {"head_dim": 8},
    "gemma3_text": _GROUPED
    | {"head_dim": 8, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "olmo2": _GROUPED,
    "phi3": _GROUPED | {"sliding_window": 6},
    "qwen3_moe": _GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}

# Windows and chunks hold 12 tokens, so only longer prompts test them.
WINDOW = 12
_CURRENT = _GROUPED | {"pad_token_id": 1}
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA = _CURRENT | _SLIDING | {"head_dim": 8}
_GEMMA_4 = _GEMMA | {"global_head_dim": 16, "final_logit_softcapping": 3.0, "hidden_size_per_layer_input": 0}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_LAYER_INPUTS = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
_QWEN_3_5 = _CURRENT | {
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_EYE = {"hidden_size": 16, "intermediate_size": 16}
_VIT = _EYE | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
# Current families, which have tests of their own. A name is a `model_type`, and what follows a dash a variant of it.
FAMILIES = {
    "smollm3": _CURRENT,
    "olmo3": _CURRENT | _SLIDING,
    "gpt_oss": _GEMMA | {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    "llama4_text": _CURRENT
    | {"head_dim": 8, "intermediate_size_mlp": 64, "num_local_experts": 4, "interleave_moe_layer_step": 2}
    | {"attention_chunk_size": WINDOW, "floor_scale": WINDOW},
    "deepseek_v3": {"num_key_value_heads": 4, "first_k_dense_replace": 1, "moe_intermediate_size": 16}
    | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
    | {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "granite": _CURRENT
    | {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 8.0, "attention_multiplier": 0.125},
    "gemma4_text": _GEMMA_4 | _KEYS_AS_VALUES,
    "gemma4_text-inputs": _GEMMA_4 | _LAYER_INPUTS | {"num_kv_shared_layers": 2},
    "qwen3_5_text": _QWEN_3_5,
    "lfm2": _CURRENT | {"layer_types": ["conv", "conv", "full_attention", "conv"], "block_multiple_of": 8},
    # These also read images.
    "gemma3": {"text_config": _GEMMA, "vision_config": _VIT, "mm_tokens_per_image": 4},
    "gemma4": {"text_config": _GEMMA_4 | _KEYS_AS_VALUES},
    "mistral3": {
        "text_config": _CURRENT | {"model_type": "mistral", "head_dim": 8, "sliding_window": None},
        "vision_config": _VIT | {"model_type": "pixtral", "head_dim": 8},
    },
    "qwen3_5": {
        "text_config": _QWEN_3_5,
        "vision_config": _EYE | {"depth": 1, "num_heads": 2, "out_hidden_size": D_MODEL, "num_position_embeddings": 16},
    },
}
# Every architecture as a bridge and, where TransformerLens has one, as a HookedTransformer.
MODELS = [*SUPPORTED, *(f"{architecture}-hooked" for architecture in SUPPORTED if LENS_3)]


def tokenizer(template=CHAT):
    """A byte-level tokenizer, in which a character outside ASCII spans several tokens."""
    tokenizer = copy.deepcopy(_trained_tokenizer())
    tokenizer.chat_template = template
    return tokenizer


@cache
def _trained_tokenizer():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "<|end|>", "<|start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "Question: What is the capital of the country? Answer: Context: system user assistant answer question short"
    core.train_from_iterator([text], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="<|end|>")


def hf_model(architecture="llama", seed=0, **overrides):
    """A fresh Hugging Face model. Wrapping changes a model, so an oracle needs a copy of its own."""
    architecture = architecture.removesuffix("-hooked")
    own = copy.deepcopy((SUPPORTED | FURTHER | FAMILIES).get(architecture, {}))
    if "text_config" in own:
        kind = transformers.AutoModelForImageTextToText
        settings = own | {"text_config": _SHAPE | own["text_config"] | overrides}
    else:
        kind, settings = transformers.AutoModelForCausalLM, _SHAPE | own | overrides
    config = transformers.AutoConfig.for_model(architecture.removesuffix("-inputs"), **settings)
    torch.manual_seed(seed)
    model = kind.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms and biases start at one or zero, which would hide their being skipped
                parameter += 0.1 * torch.randn_like(parameter)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):  # Gemma 4's starts at one too
                buffer.fill_(0.8)
    model.config.architectures = [type(model).__name__]
    return model


def save(folder, architecture="llama", template=CHAT, **overrides):
    hf_model(architecture, **overrides).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)


def save_helper(folder, *labels):
    """A cross-encoder with these outputs."""
    shape = {"vocab_size": VOCABULARY, "hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.BertConfig(**shape, intermediate_size=8, id2label=dict(enumerate(labels)))
    padding = tokenizer()
    padding.pad_token = "<|end|>"
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    padding.save_pretrained(folder)
    return str(folder)


def snapshot(model):
    """All of a Hugging Face model that wrapping or watching it could change."""
    modules = [
        (name, type(module), module.training, sorted(vars(module)), len(module._forward_hooks))
        for name, module in model.named_modules()
    ]
    weights = [(name, value.dtype, value.tolist()) for name, value in model.state_dict().items()]
    trained = [weight.requires_grad for weight in model.parameters()]
    settings = [model.config.to_dict(), model.config._attn_implementation, model.generation_config.to_dict()]
    return modules, weights, trained, settings


def random_ids(count, seed=0):
    return torch.randint(3, VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed))


def hooked_transformer(architecture, folder):
    """The same weights in TransformerLens 3's own implementation."""
    from transformer_lens import HookedTransformer, HookedTransformerConfig
    from transformer_lens.pretrained import weight_conversions

    source = hf_model(architecture)
    rotary = {"positional_embedding_type": "rotary", "rotary_dim": 8}
    llama = rotary | {"act_fn": "silu", "normalization_type": "RMS", "gated_mlp": True, "final_rms": True}
    llama |= {"n_key_value_heads": 2, "eps": getattr(source.config, "rms_norm_eps", None)}
    local = {"use_local_attn": True, "window_size": 6}
    gemma = {"act_fn": "gelu_pytorch_tanh", "attn_types": ["local", "global"] * 2, "attn_scale": 16.0}
    gemma |= {"attn_scores_soft_cap": 50.0, "output_logits_soft_cap": 3.0, "use_normalization_before_and_after": True}
    converter, settings = {
        "llama": ("llama", llama),
        "qwen2": ("qwen2", llama),
        "qwen3": ("qwen3", llama | {"d_head": 16, "rotary_dim": 16, "use_qk_norm": True}),
        "gemma2": ("gemma", llama | local | gemma),
        "mistral": ("mistral", llama | local | {"attn_types": ["local"] * N_LAYERS}),
        "mixtral": (
            "mixtral",
            llama | {"num_experts": 3, "experts_per_token": 2, "norm_topk_prob": True, "rotary_base": 1000000},
        ),
        "gpt2": ("gpt2", {"act_fn": "gelu_new", "d_mlp": 4 * D_MODEL}),
        "gpt_neox": ("neox", rotary | {"act_fn": "gelu", "rotary_dim": 2, "parallel_attn_mlp": True}),
    }[architecture]
    shape = {"n_layers": N_LAYERS, "d_model": D_MODEL, "n_heads": 4, "d_head": 8, "d_mlp": 64, "n_ctx": 1024}
    config = HookedTransformerConfig(
        **shape | settings, d_vocab=VOCABULARY, original_architecture=type(source).__name__, device="cpu"
    )
    lens = HookedTransformer(config, transformers.AutoTokenizer.from_pretrained(folder))
    weights = getattr(weight_conversions, f"convert_{converter}_weights")(source, config)
    lens.load_and_process_state_dict(
        weights, fold_ln=False, center_writing_weights=False, center_unembed=False, fold_value_biases=False
    )
    return lens
