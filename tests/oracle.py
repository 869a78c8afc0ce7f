"""Causal tracing with Hugging Face forward hooks alone: no TransformerLens, and nothing of mechuq."""

import torch


def modules(model):
    """For each layer, the two modules whose outputs are added to the residual stream."""
    kind = model.config.model_type
    if kind == "gpt2":
        return [(block.attn, block.mlp) for block in model.transformer.h]
    if kind == "gpt_neox":
        return [(block.attention, block.mlp) for block in model.gpt_neox.layers]
    if kind == "gemma2":
        return [(block.post_attention_layernorm, block.post_feedforward_layernorm) for block in model.model.layers]
    return [(block.self_attn, block.mlp) for block in model.model.layers]


@torch.no_grad()
def trace(model, prompt, answer, noise, restore="all"):
    """The answer's log-probabilities: clean [T], corrupted [T] and restored [2, L, T]."""
    ids, first = torch.cat([prompt, answer])[None], len(prompt) - 1
    start, clean = first if restore == "answer" else 0, {}

    def run(hooks):
        handles = [module.register_forward_hook(function) for module, function in hooks]
        log_probs = model(ids, use_cache=False).logits[0, first:-1].log_softmax(-1)
        for handle in handles:
            handle.remove()
        return log_probs[range(len(answer)), answer]

    def save(module, inputs, output):
        clean[module] = (output[0] if isinstance(output, tuple) else output).clone()

    def put_back(module, inputs, output):
        (output[0] if isinstance(output, tuple) else output)[:, start:] = clean[module][:, start:]

    def corrupt(module, inputs, output):
        output[:, : len(prompt)] += noise

    noisy, layers = [(model.get_input_embeddings(), corrupt)], modules(model)
    p_clean = run([(module, save) for layer in layers for module in layer])
    restored = [torch.stack([run([*noisy, (layer[site], put_back)]) for layer in layers]) for site in (0, 1)]
    return p_clean, run(noisy), torch.stack(restored)
