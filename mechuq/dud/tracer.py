"""DUD's causal tracing, as a call of the patching engine.

1. Teacher-force the answer after the clean prompt, and after the prompt with noise on its embeddings.
2. Repeat the noisy pass 2L times, each with one layer's attention or MLP output set back to its clean value.
3. Keep every answer token's probability in every pass; `Trace` turns them into scores.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechuq.data import lone_example
from mechuq.data.segmenting import token_offsets
from mechuq.dud.result import Trace
from mechuq.engine import NO_PAST, Past, Prefill, PrefixCache, Reading
from mechuq.engine.lone import answer_alone
from mechuq.engine.memory import in_groups
from mechuq.errors import MechuqError, require_choice
from mechuq.hooks import MODULES
from mechuq.model.chats import Message
from mechuq.model.decoding import Decoding
from mechuq.model.lens import Lens
from mechuq.model.model import Model, as_model
from mechuq.model.prompts import Prompt, Prompter
from mechuq.model.tasks import PromptStyle
from mechuq.patching import CleanPass, Experiment, Noise, Patch, run_experiments
from mechuq.patching.prompts import Tokens, one_sequence
from mechuq.patching.whole_layers import METHODS, tokens_at_once

RESTORE = ("all", "answer")
# What each method needs of the clean pass, where that of generation can serve.
CLEAN_SITES = {"exact": MODULES, "gradient": (*MODULES, "z")}


class Subject(NamedTuple):
    """An answer to trace, with its noise. The `clean` pass and the prompt's `past` save work where they are at hand."""

    prompt: Int[Tensor, " pos"]
    answer: Int[Tensor, " token"]
    draws: Float[Tensor, "draw pos d_model"]
    clean: CleanPass | None = None
    past: Past = NO_PAST


@torch.inference_mode(False)  # in which the gradient method could not work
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
    drawn = noise.draw(wrapped, _noised(wrapped, prompt, noise))
    # Generation does not record the words before the query, so it cannot serve noise on the whole prompt.
    sites = [site for site in CLEAN_SITES.get(method, ()) if wrapped.has_site(site) and noise.span != "prompt"]
    start, found, reading = answer_alone(wrapped, prompter, example, prompt, decoding or Decoding(), sites)
    subject = Subject(prompt.ids, found.ids, drawn, clean_pass(wrapped, start, reading), start.past)
    [result] = trace_batch(wrapped, [subject], restore, method, memory)
    prompt_tokens = wrapped.text.pieces(prompt.ids.tolist()) if method == "gradient" else []
    return replace(
        result, answer=found.text, tokens=wrapped.text.pieces(found.ids.tolist()), prompt_tokens=prompt_tokens
    )


def _noised(model: Model, prompt: Prompt, noise: Noise) -> Bool[Tensor, " pos"]:
    if noise.on is None:
        return prompt.mask(noise.span)
    pieces = model.text.pieces(prompt.ids.tolist())
    return Tokens(prompt.ids, {}, "".join(pieces), token_offsets(pieces, "".join(pieces)).tolist()).mask(noise.on)


def clean_pass(model: Model, start: Prefill, reading: Reading) -> CleanPass | None:
    """The passes that generated an answer, joined into one. A user's hook may act otherwise on a sequence in parts."""
    if model.has_user_hooks:
        return None
    joined = {
        site: torch.cat([prompt[:, :-1], reading.by_site[site][:, :-1]], dim=1)
        for site, prompt in start.by_site.items()
        if site in CLEAN_SITES["gradient"]  # other methods of a run may have kept other sites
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
    prompt, answer = one_sequence(wrapped, prompt_ids, "prompt_ids"), one_sequence(wrapped, answer_ids, "answer_ids")
    draws = _draws(wrapped, len(prompt), Noise() if noise is None else noise)
    return trace_batch(wrapped, [Subject(prompt, answer, draws, clean)], restore, method, memory, prefix)[0]


@torch.inference_mode(False)
def trace_batch(
    model: Model,
    subjects: Sequence[Subject],
    restore: str = "all",
    method: str = "exact",
    memory: int | None = None,
    prefix: PrefixCache | None = None,
) -> list[Trace]:
    """A trace of each subject. Every draw of noise is an experiment, and as many as fit share their passes."""
    require_choice("restore", restore, RESTORE)
    require_choice("tracing method", method, METHODS)
    prefix, by_subject = prefix or PrefixCache(model), [_experiments(model, one, restore) for one in subjects]
    every = (experiment for own in by_subject for experiment in own)
    groups = in_groups(every, lambda one: len(one.clean_ids) - one.shared, tokens_at_once(model, method))
    patches = (patch for group in groups for patch in run_experiments(group, method, prefix, memory))
    return [
        _trace(model, subject, [next(patches) for _ in own], method != "gradient")
        for subject, own in zip(subjects, by_subject, strict=True)
    ]


def _experiments(model: Model, subject: Subject, restore: str) -> list[Experiment]:
    prompt, answer, draws, clean, past = subject
    ids, measure = torch.cat([prompt, answer[:-1]]), partial(model.log_probs, tokens=answer)
    whole = Experiment(model, ids, ids, measure, len(answer), only_last=restore == "answer", clean=clean, past=past)
    return [replace(whole, noise=draw) for draw in draws] if len(answer) else []


def _trace(model: Model, subject: Subject, patches: Sequence[Patch], exact: bool) -> Trace:
    if not patches:
        nothing = torch.zeros(2, model.n_layers, 0)
        return Trace(nothing[0, 0], nothing[0, 0], nothing if exact else None, nothing.sum(-1))

    def stacked(name: str) -> Tensor:
        return torch.stack([getattr(found, name) for found in patches])

    clean, corrupt, effects = patches[0].clean, stacked("corrupt"), stacked("effects")
    if not torch.cat([clean, corrupt.flatten(), effects.flatten()]).isfinite().all():
        raise MechuqError(f"The trace has values that are not finite in {model.dtype}: try a wider dtype.")
    by_draw = [_trace(model, subject, [one], exact) for one in patches] if len(patches) > 1 else []
    return Trace(
        by_draw=torch.stack([one.profile for one in by_draw]) if by_draw else None,
        p_clean=clean.exp(),
        p_corrupt=corrupt.exp().mean(0),
        p_restored=stacked("restored").exp().mean(0) if exact else None,
        log_effects=effects.mean((0, -1) if exact else 0),
        position_effects=None if exact else stacked("position_effects").mean(0),
        head_effects=None if patches[0].head_effects is None else stacked("head_effects").mean(0),
        noise_ratio=_size(subject.draws) / model.embedding_spread,
    )


def _draws(model: Model, positions: int, noise: Noise | Tensor) -> Float[Tensor, "draw pos d_model"]:
    if not positions:
        raise MechuqError("The prompt has no tokens.")
    if isinstance(noise, Noise):
        if noise.span in ("context", "question"):
            raise MechuqError(f"Token ids do not show where the {noise.span} is: pass a noise tensor, or use `trace`.")
        return noise.draw(model, Tokens(torch.zeros(positions)).mask(noise.on))
    if not isinstance(noise, Tensor) or noise.ndim > 3 or noise.shape[-2:] != (positions, model.d_model):
        raise MechuqError(f"The noise must be a Noise, or a tensor of shape [{positions}, {model.d_model}].")
    return noise.detach().reshape(-1, positions, model.d_model)


def _size(draws: Float[Tensor, "draw pos d_model"]) -> float:
    """The root mean square of the noise, where there is any."""
    noised = draws[draws.any(-1)].float()
    return noised.square().mean().sqrt().item() if len(noised) else 0.0
