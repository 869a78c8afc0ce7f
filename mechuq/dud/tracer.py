"""DUD's causal tracing at speed: the runs of `paper.py`, as a sweep of the patcher over attention and MLP outputs.

Each draw of noise on each answer is a trial. The passes that generated an answer serve as its clean run, and the tokens
before the first noised one are read once for all trials.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq.dud.paper import DIRECTIONS, three_runs
from mechuq.dud.result import Trace
from mechuq.engine import NO_PAST, Past, Prefill, PrefixCache, Reading, Row
from mechuq.engine.case import Case
from mechuq.engine.memory import in_groups, tokens_per_pass
from mechuq.engine.model import Model, as_model
from mechuq.engine.reading import shares_prefixes
from mechuq.errors import MechuqError, require_choice
from mechuq.hooks import MODULES
from mechuq.model.chats import Message
from mechuq.model.decoding import Decoding
from mechuq.model.lens import Lens, without_dropout
from mechuq.model.prompts import Prompt
from mechuq.model.tasks import PromptStyle
from mechuq.patching.corruption import Noise, noise_edits
from mechuq.patching.estimates import gradient_effects, gradient_sites, gradient_tokens, mean_splits
from mechuq.patching.exact import exact_effects
from mechuq.patching.grid import Grid
from mechuq.patching.prompts import Tokens, one_prompt, one_sequence
from mechuq.patching.trials import Batch, Outcome, SourcePass, Trial, same_tokens, tokens_held, weights_laid_out

METHODS, RESTORE = ("exact", "reference", "gradient"), ("all", "answer")
# What each method needs of the clean pass, where that of generation can serve.
CLEAN_SITES = {"exact": MODULES, "gradient": (*MODULES, "z")}
# The rows of a pass join it at about the same layer if there are several passes. More only delay the first result.
_CPU_PASSES, _GPU_PASSES = 8, 16


class Subject(NamedTuple):
    """An answer to trace, with its noise. The `clean` pass and the prompt's `past` save work where they are at hand."""

    prompt: Int[Tensor, " pos"]
    answer: Int[Tensor, " token"]
    draws: Float[Tensor, "draw pos d_model"]
    clean: SourcePass | None = None
    past: Past = NO_PAST


@torch.inference_mode(False)  # in which the gradient method could not work
def trace(
    model: Model | Lens,
    question: str | Sequence[Message],
    context: Any = None,
    answer: str | None = None,
    *,
    noise: Noise | float | None = None,
    restore: str = "all",
    method: str = "exact",
    direction: str = "restore",
    preset: str = "default",
    style: PromptStyle | None = None,
    decoding: Decoding | None = None,
    prepend_bos: bool | None = None,
    memory: int | None = None,
) -> Trace:
    """Trace the model's answer to a question, or a given answer.

    Args:
        model: From `mechuq.load`, or a TransformerBridge or HookedTransformer.
        question: A text, or a list of chat messages to use verbatim. A base model reads a text as it is, unless a
            `context` or a `style` is given.
        context: A passage to answer from, or a list of them.
        answer: Trace this in place of the model's own answer.
        noise: A `Noise`, or just its level.
        restore: At "all" positions, or only at those that predict an "answer" token.
        method: "exact", "reference" (the plain loop) or "gradient" (to first order).
        direction: "restore" a clean output in the noised pass, as the paper says, or "corrupt" the clean pass with a
            noised output, which is what its figures look like.
        preset: "paper" puts the noise on the whole prompt, unless `noise` is a `Noise`.
        style: The words around the question.
        decoding: Where the answer ends.
        prepend_bos: Whether a base model's prompt starts with BOS. For a bare text the default is `lens.to_tokens`'s.
        memory: A budget in bytes for the branches, as in `mechuq.patch`.
    """
    wrapped = as_model(model)
    require_choice("preset", preset, ("default", "paper"))
    if not isinstance(noise, Noise):
        noise = Noise(Noise.level if noise is None else noise, "prompt" if preset == "paper" else Noise.span)
    # Generation does not record the words before the query, so it cannot serve noise on the whole prompt.
    is_source = direction == "restore" and noise.span != "prompt"
    sites = [site for site in CLEAN_SITES.get(method, ()) if wrapped.has_site(site) and is_source]
    case = Case.alone(
        wrapped, question, context, answer, style=style, decoding=decoding, prepend_bos=prepend_bos, sites=sites
    )
    wrapped.require_fit(len(case.prompt.ids))
    drawn = _drawn(wrapped, case.prompt, noise)
    clean = clean_pass(wrapped, case.prefill, case.clean)
    subject = Subject(case.prompt.ids, case.answer.ids, drawn, clean, case.prefill.past)
    [found] = trace_batch(wrapped, [subject], restore, method, memory, direction=direction)
    tokens = wrapped.text.pieces(case.answer.ids.tolist())
    return replace(found, answer=case.answer.text, tokens=tokens, prompt_tokens=case.prompt_tokens)


def clean_pass(model: Model, start: Prefill, reading: Reading) -> SourcePass | None:
    """The passes that generated an answer, joined into one. A user's hook may act otherwise on a sequence in parts."""
    if model.has_user_hooks:
        return None
    joined = {
        site: torch.cat([prompt[:, :-1], reading.by_site[site][:, :-1]], dim=1)
        for site, prompt in start.by_site.items()
        if site in CLEAN_SITES["gradient"]  # other methods of a run may have kept other sites
    }
    return SourcePass(reading.log_probs, joined, start.skipped)


@torch.inference_mode(False)  # in which the gradient method could not work
def trace_ids(
    model: Model | Lens,
    prompt_ids: Int[Tensor, " pos"],
    answer_ids: Int[Tensor, " token"],
    noise: Noise | Float[Tensor, "*draw pos d_model"] | None = None,
    restore: str = "all",
    method: str = "exact",
    *,
    direction: str = "restore",
    memory: int | None = None,
    prefix: PrefixCache | None = None,
    clean: SourcePass | None = None,
) -> Trace:
    """As `trace`, on token ids. The prompt's pads are dropped, as in `mechuq.patch`.

    Bare ids have no spans, so a `Noise` covers the whole prompt. For anything else, pass the tensor to add at
    `hook_embed`: its leading rows of zeros are the prefix that all passes share. Give several calls one `prefix`
    to compute that only once. A `clean` pass over the same prompt and answer, from `clean_pass`, saves another.
    """
    wrapped = as_model(model)
    prompt, answer = one_prompt(wrapped, prompt_ids, "prompt_ids"), one_sequence(wrapped, answer_ids, "answer_ids")
    subject = Subject(prompt, answer, _draws(wrapped, prompt, Noise() if noise is None else noise), clean)
    return trace_batch(wrapped, [subject], restore, method, memory, prefix, direction)[0]


@torch.inference_mode(False)
def trace_batch(
    model: Model,
    subjects: Sequence[Subject],
    restore: str = "all",
    method: str = "exact",
    memory: int | None = None,
    prefix: PrefixCache | None = None,
    direction: str = "restore",
) -> list[Trace]:
    """A trace of each subject. As many as fit share their passes."""
    require_choice("restore", restore, RESTORE)
    require_choice("tracing method", method, METHODS)
    require_choice("direction", direction, DIRECTIONS)
    for site in MODULES:
        model.require_site(site)
    draws = [(subject, draw) for subject in subjects if len(subject.answer) for draw in subject.draws]
    outcomes: Iterator[Outcome]
    if method == "reference":
        outcomes = (_by_the_paper(model, subject, draw, restore, direction) for subject, draw in draws)
    else:
        prefix = prefix or PrefixCache(model)
        trials = (_trial(model, subject, draw, restore, direction, prefix) for subject, draw in draws)
        outcomes = _by_the_patcher(model, trials, method, memory)
    return [
        _trace(model, subject, [next(outcomes) for _ in subject.draws if len(subject.answer)], method, direction)
        for subject in subjects
    ]


def tokens_at_once(model: Model, method: str) -> int:
    """How many tokens, after their shared prefixes, the answers that are traced together should have in all."""
    if not model.is_fast:  # TransformerLens takes only rows of one shape together
        return 0
    if method == "gradient":
        return gradient_tokens(model)
    passes = _CPU_PASSES if model.device.type == "cpu" else _GPU_PASSES
    enough = passes * tokens_per_pass(model, is_fast=True, longest=0) // (2 * model.n_layers)
    return min(enough, tokens_held(model, MODULES))


def _by_the_paper(
    model: Model, subject: Subject, noise: Float[Tensor, "pos d_model"], restore: str, direction: str
) -> Outcome:
    prompt, answer = subject.prompt.to(model.device), subject.answer.to(model.device)
    model.begin_pass(len(prompt) + len(answer) - 1)
    standing = model.standing_hooks(len(prompt))
    positions = slice(-len(answer) if restore == "answer" else None, None)
    with model.lens.hooks(fwd_hooks=standing), without_dropout(model.modules):
        runs = three_runs(model.lens, prompt, answer, noise, positions, direction=direction)
    base, source = (runs.corrupt, runs.clean) if direction == "restore" else (runs.clean, runs.corrupt)
    return Outcome(base, source, runs.restored - base)


def _by_the_patcher(model: Model, trials: Iterator[Trial], method: str, budget: int | None) -> Iterator[Outcome]:
    grid = Grid(model, MODULES, range(model.n_layers))
    sites, effects = (gradient_sites(grid), gradient_effects) if method == "gradient" else (MODULES, exact_effects)
    for some in in_groups(trials, lambda one: one.base.count - one.past.length, tokens_at_once(model, method)):
        with weights_laid_out(grid, some, method):
            outcomes = effects(Batch(grid, some, sites, budget))
        yield from outcomes


def _trial(
    model: Model,
    subject: Subject,
    noise: Float[Tensor, "pos d_model"],
    restore: str,
    direction: str,
    prefix: PrefixCache,
) -> Trial:
    ids, last_of_prompt = torch.cat([subject.prompt, subject.answer[:-1]]), len(subject.prompt) - 1
    clean = Row(ids, last=len(subject.answer), prompt_length=len(subject.prompt))
    corrupt = replace(clean, edits=noise_edits(noise, model.device))
    same = same_tokens(model, clean, corrupt)
    shared = min(same, last_of_prompt)
    past = subject.past.first(shared) if subject.past.length >= shared else prefix.past(ids[:shared])
    columns = np.where(np.arange(len(ids)) >= (last_of_prompt if restore == "answer" else 0), 0, -1)
    measure = partial(model.log_probs, tokens=subject.answer)
    if direction == "restore":
        return Trial(corrupt, clean, measure, columns, same, past, subject.clean)
    # The patched pass is the clean one, so all of the prompt's keys and values are its own.
    has_more = subject.past.length > past.length and shares_prefixes(model)
    return Trial(clean, corrupt, measure, columns, same, subject.past.first(last_of_prompt) if has_more else past)


def _trace(model: Model, subject: Subject, outcomes: Sequence[Outcome], method: str, direction: str) -> Trace:
    """From the outcome of each draw."""
    ids, exact = torch.cat([subject.prompt, subject.answer]), method != "gradient"
    traced = partial(Trace, ids=ids, direction=direction, prompt_lengths=[len(subject.prompt)])
    if not outcomes:
        nothing = torch.zeros(2, model.n_layers, 0)
        p_restored = nothing if exact else None
        return traced(nothing[0, 0], nothing[0, 0], p_restored, nothing.sum(-1))
    bases, sources = torch.stack([one.base for one in outcomes]), torch.stack([one.source for one in outcomes])
    clean, corrupt = (sources[0], bases) if direction == "restore" else (bases[0], sources)
    effects = torch.stack([one.effects for one in outcomes])
    if not torch.cat([clean, corrupt.flatten(), effects.flatten()]).isfinite().all():
        raise MechuqError(f"The trace has values that are not finite in {model.dtype}: try a wider dtype.")
    by_draw = (
        [_trace(model, subject, [one], method, direction).profile for one in outcomes] if len(outcomes) > 1 else []
    )
    position_effects, head_effects = mean_splits(outcomes)
    return traced(
        p_clean=clean.exp(),
        p_corrupt=corrupt.exp().mean(0),
        p_restored=(bases[:, None, None] + effects).exp().mean(0) if exact else None,
        log_effects=effects.mean((0, -1) if exact else 0),
        position_effects=position_effects,
        head_effects=head_effects,
        noise_ratio=_size(subject.draws) / model.embedding_spread,
        by_draw=torch.stack(by_draw) if by_draw else None,
    )


def _drawn(model: Model, prompt: Prompt, noise: Noise) -> Float[Tensor, "draw pos d_model"]:
    """Only noise on words needs the prompt's text."""
    return noise.draw(model, prompt.mask(noise.span) if noise.on is None else noise.mask(Tokens.of(model, prompt)))


def _draws(model: Model, prompt: Int[Tensor, " pos"], noise: Noise | Tensor) -> Float[Tensor, "draw pos d_model"]:
    if not (positions := len(prompt)):
        raise MechuqError("The prompt has no tokens.")
    if isinstance(noise, Noise):
        if noise.span in ("context", "question"):
            raise MechuqError(f"Token ids do not show where the {noise.span} is: pass a noise tensor, or use `trace`.")
        return _drawn(model, Prompt(prompt, question=range(positions)), noise)
    if not isinstance(noise, Tensor) or noise.ndim > 3 or noise.shape[-2:] != (positions, model.d_model):
        raise MechuqError(f"The noise must be a Noise, or a tensor of shape [{positions}, {model.d_model}].")
    return noise.detach().reshape(-1, positions, model.d_model)


def _size(draws: Float[Tensor, "draw pos d_model"]) -> float:
    """The root mean square of the noise, where there is any."""
    noised = draws[draws.any(-1)].float()
    return noised.square().mean().sqrt().item() if len(noised) else 0.0
