"""`explain`, and `generate` to act on what it finds.

1. Answer the question, and find the token at which the choice is made.
2. Delete each word of the prompt, ablate each attention layer, MLP and head, and measure every answer token.
3. Take each part's direct effect, and each head's attention.
4. Ablate the strongest parts together, beside random ones.
5. Read the answer without the passage, and through a lens.
"""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechuq.data.chats import text_of
from mechuq.data.segmenting import token_offsets
from mechuq.engine.case import Case
from mechuq.engine.model import Model
from mechuq.engine.projection import fixed_weights
from mechuq.errors import MechuqError
from mechuq.explaining.ablation import Ablator, Stretch, stretches
from mechuq.explaining.controls import Part, joint_ablations
from mechuq.explaining.result import Explanation
from mechuq.explaining.target import choose_token
from mechuq.flue.tuned import TunedLens, require_lens
from mechuq.hooks import Edit
from mechuq.model.chats import Message, holds
from mechuq.model.decoding import Decoding
from mechuq.model.lens import Lens
from mechuq.model.precision import in_float32
from mechuq.model.tasks import PromptStyle

MOST_TOKENS = 24
_AFTER, _ALTERNATIVES, _MOST_QUESTION_TOKENS = 8, 3, 64


@torch.no_grad()
def generate(
    model: Model | Lens,
    question: str | Sequence[Message],
    context: Any = None,
    *,
    edits: Iterable[Edit] = (),
    style: PromptStyle | None = None,
    decoding: Decoding | None = None,
    prepend_bos: bool | None = None,
) -> str:
    """The model's greedy answer, under any `edits`. The other arguments are those of `explain`."""
    case = Case.alone(model, question, context, style=style, decoding=decoding, prepend_bos=prepend_bos)
    if case.example.response is not None:
        raise MechuqError("The chat ends with the assistant's answer, so there is none to generate.")
    with case.model.edited([edits] if isinstance(edits, Edit) else edits):
        return case.answer.text


@torch.no_grad()
def explain(
    model: Model | Lens,
    question: str | Sequence[Message],
    context: Any = None,
    answer: str | None = None,
    *,
    token: int | str | None = None,
    rival: str | None = None,
    lens: TunedLens | None = None,
    style: PromptStyle | None = None,
    decoding: Decoding | None = None,
    prepend_bos: bool | None = None,
    float32: bool = True,
    seed: int = 0,
) -> Explanation:
    """Find the words, heads and MLPs that raise or lower the model's confidence in an answer, and test them.

    Args:
        model: From `mechuq.load`, or a TransformerBridge or HookedTransformer.
        question: A text, or a list of chat messages to use verbatim. A base model reads a text as it is, unless
            a `context` or a `style` is given.
        context: A passage to answer from, a list of passages, or a record.
        answer: Explain this in place of the model's own answer.
        token: The place of an answer token, or words that it begins. The default is where the choice is made.
        rival: Another answer, or other words in place of that token. The answer is then explained against it.
        lens: Read the layers through this in place of the logit lens.
        style: The words around the question.
        decoding: Where the answer ends.
        prepend_bos: Whether a base model's prompt starts with BOS. For a text as it is, the default is the lens's.
        float32: Compute a 16-bit model's effects in float32. False is faster on a GPU, but small ones are then noise.
        seed: Chooses the random parts that the strongest are set beside.
    """
    case = Case.alone(model, question, context, answer, style=style, decoding=decoding, prepend_bos=prepend_bos)
    wrapped, first = case.model, len(case.prompt.ids)
    require_lens(lens, wrapped)
    if not len(case.answer.ids):
        raise MechuqError("The answer is empty, so there is nothing to explain: give one with answer=.")
    pieces = wrapped.text.pieces(case.ids.tolist())
    at, other = choose_token(case, pieces[first:], token, rival)
    end = min(len(case.answer.ids), max(MOST_TOKENS, at + 1 + _AFTER))
    shown = slice(max(0, end - MOST_TOKENS), end)
    start, at, ids = first + shown.start, at - shown.start, case.answer.ids[shown]
    before, tokens = pieces[:start], pieces[first:][shown]
    states = case.clean.states[shown] if lens is None else lens.translate(case.clean.states[shown])

    with fixed_weights(), in_float32(wrapped.lens) if float32 else nullcontext():
        ablator = Ablator(wrapped, case.ids[:start], ids, None if other is None else (at, other), shown.start)
        words = stretches(ablator, before, _regions(case, pieces[:first]), at)
        heads = ablator.by_head()
        layers = torch.stack([ablator.by_module(where) for where in (_asked(case), ablator.answering)])
        parts = _parts(ablator, before, words, heads[..., at], layers[1, 1, :, at], at)
        direct, attention = ablator.directly()
        tested = joint_ablations(ablator, parts, at, seed)
    by_layer = [wrapped.readout(states[None, :, layer])[0].log_softmax(-1).cpu() for layer in range(wrapped.n_layers)]
    without = _without_context(case)
    return Explanation(
        answer=case.answer.text,
        tokens=tokens,
        token=at,
        rival=None if other is None else wrapped.text.decode([other]),
        log_probs=case.clean.log_probs[shown],
        alternatives=[_likeliest(wrapped, log_probs) for log_probs in by_layer[-1]],
        without_context=None if without is None else without[shown],
        prompt=before,
        ids=case.ids[: first + end],
        stretches=words,
        layers=layers,
        heads=heads,
        direct_layers=torch.stack([direct.attention.T, direct.mlps.T]),
        direct_heads=direct.heads.permute(1, 2, 0),
        attention=attention,
        lens=torch.stack([log_probs.gather(1, ids[:, None])[:, 0] for log_probs in by_layer]),
        lens_tokens=[_top_tokens(wrapped, log_probs, ids, tokens) for log_probs in by_layer],
        trials=tested,
        parts=parts,
        is_tuned=lens is not None,
        prompt_lengths=[first],
    )


def _regions(case: Case, pieces: Sequence[str]) -> list[range]:
    """The passage, the question, and every other turn of a chat, without the template's own tokens."""
    text, done, found = "".join(pieces), 0, [case.prompt.context, case.prompt.question]
    ends = token_offsets(pieces, text)[:, 1]
    for said in filter(None, (text_of(turn).strip() for turn in case.example.messages or [])):
        if (start := text.find(said, done)) >= 0:
            done = start + len(said)
            found.append(range(int(ends.searchsorted(start, "right")), int(ends.searchsorted(done)) + 1))
    regions: list[range] = []
    for region in sorted(filter(None, found), key=len, reverse=True):
        if not any(region.start < other.stop and other.start < region.stop for other in regions):
            regions.append(region)
    return regions


def _asked(case: Case) -> range:
    """The question's positions, but for the prompt's first, whose states are huge, and its last, which answers."""
    question = case.prompt.question or range(len(case.prompt.ids))
    return range(max(1, question.start), min(question.stop, len(case.prompt.ids) - 1))[-_MOST_QUESTION_TOKENS:]


def _parts(
    ablator: Ablator,
    pieces: Sequence[str],
    words: Sequence[Stretch],
    heads: Float[Tensor, "layer head"],
    mlps: Float[Tensor, " layer"],
    at: int,
) -> dict[str, list[Part]]:
    """Layer 0's MLP is left out: it acts as part of the embedding, so ablating it breaks any answer."""

    def text(stretch: Stretch) -> str:
        whole = "".join(pieces[stretch.positions.start : stretch.positions.stop]).strip()
        return repr(whole if len(whole) <= 40 else f"{whole[:39]}…")

    alike = [stretch for stretch in words if stretch.is_word and any(map(str.isalnum, text(stretch)))] or words
    return {
        "words": [Part(text(one), one.effects[at].item(), one.positions) for one in alike],
        "heads": [
            Part(f"{layer}.{head}", effect, ablator.head(layer, head), layer, head)
            for layer, effects in enumerate(heads.tolist())
            for head, effect in enumerate(effects)
            if not math.isnan(effect)
        ],
        "MLPs": [
            Part(str(layer), effect, ablator.module("mlp_out", layer), layer)
            for layer, effect in enumerate(mlps.tolist())
            if layer
        ],
    }


def _without_context(case: Case) -> Float[Tensor, " token"] | None:
    """The answer's log-probabilities without the passage, wherever a chat has it. A tool's result is a passage too."""
    example, ids, chat = case.example, case.answer.ids, case.example.messages or []
    if not example.context and not any(turn["role"] == "tool" for turn in chat):
        return None
    lines = (example.context or "").splitlines()
    held = lines if holds("\n".join(map(text_of, chat)), lines) else []
    passage = "|".join(r"\s+".join(map(re.escape, line.split())) for line in held if line.strip())
    chat = [{**turn, "content": "" if turn["role"] == "tool" else re.sub(passage, "", text_of(turn))} for turn in chat]
    bare = case.session.prompter.prompt(replace(example, context=None, messages=chat or None)).ids
    states = case.model.states(torch.cat([bare, ids[:-1]]), last=len(ids), prompt_length=len(bare))
    return case.model.log_probs(states, ids)[0].cpu()


def _likeliest(model: Model, log_probs: Float[Tensor, " vocab"]) -> list[tuple[str, float]]:
    values, ids = log_probs.topk(_ALTERNATIVES)
    return [(model.text.decode([one]), value) for one, value in zip(ids.tolist(), values.exp().tolist(), strict=True)]


def _top_tokens(model: Model, log_probs: Float[Tensor, "token vocab"], ids: Tensor, tokens: Sequence[str]) -> list[str]:
    tops = zip(log_probs.argmax(-1).tolist(), ids.tolist(), tokens, strict=True)
    return [text if top == own else model.text.decode([top]) for top, own, text in tops]
