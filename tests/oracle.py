"""Causal tracing and ablation with Hugging Face forward hooks alone: no TransformerLens, and nothing of mechuq."""

from contextlib import ExitStack

import torch

_ATTENTION = ("self_attn", "attn", "attention", "linear_attn", "conv")


def blocks(model):
    body = _part(model, "model", "transformer", "gpt_neox", "base_model")
    return _part(getattr(body, "language_model", body), "layers", "h")


def _part(module, *names):
    return next(getattr(module, name) for name in names if hasattr(module, name))


def modules(model):
    """For each layer, the two modules whose outputs are added to the residual stream."""
    if hasattr(blocks(model)[0], "post_feedforward_layernorm"):
        return [(block.post_attention_layernorm, block.post_feedforward_layernorm) for block in blocks(model)]
    return [(_part(block, *_ATTENTION), _part(block, "mlp", "feed_forward")) for block in blocks(model)]


def without_head(block, head, of):
    def ablate(module, inputs):
        inputs[0].unflatten(-1, (of, -1))[..., head, :] = 0

    return _part(block.self_attn, "o_proj", "out_proj").register_forward_pre_hook(ablate)


def without_neuron(blocks, neuron):
    def ablate(module, inputs):
        inputs[0][..., neuron] = 0

    stack = ExitStack()
    for block in blocks:
        stack.enter_context(
            _part(_part(block, "mlp", "feed_forward"), "down_proj", "w2").register_forward_pre_hook(ablate)
        )
    return stack


@torch.no_grad()
def trace(model, prompt, answer, noise, restore="all", direction="restore"):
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
        own = output[0] if isinstance(output, tuple) else output
        own[..., start:, :] = clean[module][..., start:, :]  # Llama 4's experts drop the batch's axis

    def corrupt(module, inputs, output):
        output[:, : len(prompt)] += noise

    noisy, layers = [(model.get_input_embeddings(), corrupt)], modules(model)
    source, base = ([], noisy) if direction == "restore" else (noisy, [])
    run([*source, *((module, save) for layer in layers for module in layer)])
    restored = [torch.stack([run([*base, (layer[site], put_back)]) for layer in layers]) for site in (0, 1)]
    return run([]), run(noisy), torch.stack(restored)
