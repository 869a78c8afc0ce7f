"""DUD's causal tracing, as a call of the patching engine.

1. Teacher-force the answer after the clean prompt, and after the prompt with noise on its embeddings.
2. Repeat the noisy pass 2L times, each with one layer's attention or MLP output set back to its clean value.
3. Keep every answer token's probability in every pass; `Trace` turns them into scores.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq.dud.noise import Noise
from mechuq.dud.result import Trace
from mechuq.errors import MechuqError, require_choice
from mechuq.hooks import MODULES, hook_name
from mechuq.model import Decoding, Model, PrefixCache, Prompter, PromptStyle, as_model, generation
from mechuq.model.generation import Prefill, Reading
from mechuq.model.lens import Lens
from mechuq.patching import CleanPass, Experiment, run_experiment
from mechuq.patching.engine import METHODS, one_sequence
from mechuq.text.prompts import Message, lone_example

RESTORE = ("all", "answer")
# What each method needs of the clean pass, where that of generation can serve.
CLEAN_SITES = {"exact": MODULES, "gradient": (*MODULES, "z")}


def trace(
    model: Model | Lens,
    question: str | Sequence[Message],
    context: str | None = None,
    answer: str | None = None,
    *,
    noise: Noise | float | None = None,
    restore: str = "all",
    method: str = "exact",
    preset: str = "default",
    style: PromptStyle | None = None,
    decoding: Decoding | None = None,
    memory: int | None = None,
) -> Trace:
    """Trace the model's answer to a question, or a given answer.

    Args:
        model: From `mechuq.load`, or a TransformerBridge or HookedTransformer.
        question: A text, or a list of chat messages to use verbatim.
        context: A passage to answer from.
        answer: Trace this in place of the model's own answer.
        noise: A `Noise`, or just its level.
        restore: At "all" positions, or only at those that predict an "answer" token.
        method: "exact", "reference" (the plain loop) or "gradient" (to first order).
        preset: "paper" puts the noise on the whole prompt, unless `noise` is a `Noise`.
        style: The words around the question.
        decoding: Where the answer ends.
        memory: A budget in bytes for the branches, as in `mechuq.patch`.
    """
    wrapped = as_model(model)
    require_choice("preset", preset, ("default", "paper"))
    if not isinstance(noise, Noise):
        noise = Noise(Noise.level if noise is None else noise, "prompt" if preset == "paper" else Noise.span)
    prompter, example = Prompter(wrapped.text, style), lone_example(question, context, answer)
    prompt = prompter.prompt(example)
    wrapped.require_fit(len(prompt.ids))
    drawn, prefix = noise.draw(wrapped, prompt.mask(noise.span)), PrefixCache(wrapped)
    clean = None
    if example.response is None:
        prompter.require_answerable(example, decoding or Decoding())
        wanted = () if noise.span == "prompt" else CLEAN_SITES.get(method, ())
        sites = [site for site in wanted if wrapped.has_site(site)]
        start = generation.prefill(wrapped, prompt.ids, prefix.past(prompt.ids[: prompt.query_start]), sites=sites)
        found = generation.greedy(wrapped, start, decoding or Decoding())
        if sites:
            clean = clean_pass(wrapped, start, generation.read(wrapped, prompt.ids, found.ids, start.past, sites))
    else:
        found = prompter.answer(example, decoding)
    result = trace_ids(
        wrapped, prompt.ids, found.ids, drawn, restore, method, memory=memory, prefix=prefix, clean=clean
    )
    prompt_tokens = wrapped.text.pieces(prompt.ids.tolist()) if method == "gradient" else []
    return replace(
        result, answer=found.text, tokens=wrapped.text.pieces(found.ids.tolist()), prompt_tokens=prompt_tokens
    )


def clean_pass(model: Model, start: Prefill, reading: Reading) -> CleanPass | None:
    """The passes that wrote an answer, joined into one. A user's hook may act otherwise on a sequence in parts."""
    if model.has_user_hooks:
        return None
    # Other methods of a run may have kept other sites.
    names = (hook_name(site, layer) for site in CLEAN_SITES["gradient"] for layer in range(model.n_layers))
    joined = {
        name: torch.cat([start.activations[name][:, :-1], reading.activations[name][:, :-1]], dim=1)
        for name in names
        if name in start.activations
    }
    return CleanPass(reading.log_probs, joined, start.skipped)


@torch.inference_mode(False)  # in which the gradient method could not work
def trace_ids(
    model: Model | Lens,
    prompt_ids: Int[Tensor, " pos"],
    answer_ids: Int[Tensor, " token"],
    noise: Noise | Float[Tensor, "*draw pos d_model"] | None = None,
    restore: str = "all",
    method: str = "exact",
    *,
    memory: int | None = None,
    prefix: PrefixCache | None = None,
    clean: CleanPass | None = None,
) -> Trace:
    """As `trace`, on token ids.

    Bare ids have no spans, so a `Noise` covers the whole prompt. For anything else, pass the tensor to add at
    `hook_embed`: its leading rows of zeros are the prefix that all passes share. Give several calls one `prefix`
    to compute that only once. A `clean` pass over the same prompt and answer, from `clean_pass`, saves another.
    """
    wrapped = as_model(model)
    require_choice("restore", restore, RESTORE)
    require_choice("tracing method", method, METHODS)
    prompt, answer = one_sequence(wrapped, prompt_ids, "prompt_ids"), one_sequence(wrapped, answer_ids, "answer_ids")
    draws = _draws(wrapped, len(prompt), Noise() if noise is None else noise)
    if not len(answer):
        nothing = torch.zeros(2, wrapped.n_layers, 0)
        return Trace(nothing[0, 0], nothing[0, 0], None if method == "gradient" else nothing, nothing.sum(-1))

    ids, prefix = torch.cat([prompt, answer[:-1]]), prefix or PrefixCache(wrapped)
    measure = partial(wrapped.log_probs, tokens=answer)
    experiment = Experiment(wrapped, ids, ids, measure, len(answer), only_last=restore == "answer", clean=clean)
    patches = [run_experiment(replace(experiment, noise=draw), method, prefix, memory) for draw in draws]

    def stacked(name: str) -> Tensor:
        return torch.stack([getattr(found, name) for found in patches])

    first, exact = patches[0], method != "gradient"
    if not all(stacked(name).isfinite().all() for name in ("clean", "corrupt", "effects")):
        raise MechuqError(f"The trace has values that are not finite in {wrapped.dtype}: try a wider dtype.")
    return Trace(
        p_clean=first.clean.exp(),
        p_corrupt=stacked("corrupt").exp().mean(0),
        p_restored=stacked("restored").exp().mean(0) if exact else None,
        log_effects=stacked("effects").mean((0, -1) if exact else 0),
        position_effects=None if exact else stacked("position_effects").mean(0),
        head_effects=None if first.head_effects is None else stacked("head_effects").mean(0),
        noise_ratio=_size(draws) / wrapped.embedding_spread,
    )


def _draws(model: Model, positions: int, noise: Noise | Tensor) -> Float[Tensor, "draw pos d_model"]:
    if not positions:
        raise MechuqError("The prompt has no tokens.")
    if isinstance(noise, Noise):
        if noise.span in ("context", "question"):
            raise MechuqError(f"Token ids do not show where the {noise.span} is: pass a noise tensor, or use `trace`.")
        return noise.draw(model, torch.ones(positions, dtype=torch.bool))
    if not isinstance(noise, Tensor) or noise.ndim > 3 or noise.shape[-2:] != (positions, model.d_model):
        raise MechuqError(f"The noise must be a Noise, or a tensor of shape [{positions}, {model.d_model}].")
    return noise.detach().reshape(-1, positions, model.d_model)


def _size(draws: Float[Tensor, "draw pos d_model"]) -> float:
    """The root mean square of the noise, where there is any."""
    noised = draws[draws.any(-1)].float()
    return noised.square().mean().sqrt().item() if len(noised) else 0.0
