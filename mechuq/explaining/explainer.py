"""`explain`, and `generate` to act on what it finds.

1. Answer the question, and find the token at which the choice is made.
2. Delete each word of the prompt, ablate each attention layer, MLP and head, and measure every answer token.
3. Read the answer without the passage, and through the logit lens.
4. Ablate the strongest parts together, beside random ones.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq.data import Example
from mechuq.data.chats import text_of
from mechuq.engine.cache import common_length
from mechuq.engine.lone import answer_alone
from mechuq.engine.projection import fixed_weights
from mechuq.errors import MechuqError
from mechuq.explaining.ablating import Ablator, RivalAblator
from mechuq.explaining.choice import deciding_token, named_token
from mechuq.explaining.passages import Stretch, stretches
from mechuq.explaining.result import Explanation
from mechuq.explaining.story import Part, trials
from mechuq.hooks import MODULES, Edit
from mechuq.model import Decoding, Model, Prompt, Prompter, PromptStyle, as_model
from mechuq.model.chats import Message, lone_example
from mechuq.model.lens import Lens
from mechuq.text.offsets import WORD, token_offsets

MOST_TOKENS = 24
_AFTER, _ALTERNATIVES, _MOST_QUESTION_TOKENS = 8, 3, 64


@torch.no_grad()
def generate(
    model: Model | Lens,
    question: str | Sequence[Message],
    context: str | None = None,
    *,
    edits: Iterable[Edit] = (),
    style: PromptStyle | None = None,
    decoding: Decoding | None = None,
) -> str:
    """The model's greedy answer, under any `edits`. The other arguments are those of `explain`."""
    wrapped, example = as_model(model), lone_example(question, context)
    if example.response is not None:
        raise MechuqError("The chat ends with the assistant's answer, so there is none to generate.")
    prompter = Prompter(wrapped.text, style)
    with wrapped.edited([edits] if isinstance(edits, Edit) else edits):
        return answer_alone(wrapped, prompter, example, prompter.prompt(example), decoding or Decoding()).answer.text


@torch.no_grad()
def explain(
    model: Model | Lens,
    question: str | Sequence[Message],
    context: str | None = None,
    answer: str | None = None,
    *,
    token: int | str | None = None,
    rival: str | None = None,
    style: PromptStyle | None = None,
    decoding: Decoding | None = None,
    seed: int = 0,
) -> Explanation:
    """Find the words, heads and MLPs that raise or lower the model's confidence in an answer, and test them.

    Args:
        model: From `mechuq.load`, or a TransformerBridge or HookedTransformer.
        question: A text, or a list of chat messages to use verbatim.
        context: A passage to answer from.
        answer: Explain this in place of the model's own answer.
        token: The place of an answer token, or words that it begins. The default is where the choice is made.
        rival: Another answer, or other words in place of that token. The answer is then explained against it.
        style: The words around the question.
        decoding: Where the answer ends.
        seed: Chooses the random parts that the strongest are set beside.
    """
    wrapped, example = as_model(model), lone_example(question, context, answer)
    prompter = Prompter(wrapped.text, style)
    prompt = prompter.prompt(example)
    _, found, clean = answer_alone(wrapped, prompter, example, prompt, decoding or Decoding())
    if not len(found.ids):
        raise MechuqError("The answer is empty, so there is nothing to explain: give one with answer=.")
    tokens = wrapped.text.pieces(found.ids.tolist())
    at = (
        deciding_token(tokens, clean.log_probs.tolist(), example.question)
        if token is None
        else named_token(tokens, token)
    )
    other = None
    if rival is not None:
        at, other = _fork(prompter, example, found.ids, tokens, at, rival)
    end = min(len(tokens), max(MOST_TOKENS, at + 1 + _AFTER))
    shown = slice(max(0, end - MOST_TOKENS), end)
    before, ids, at = torch.cat([prompt.ids, found.ids[: shown.start]]), found.ids[shown], at - shown.start

    with fixed_weights():
        ablator = Ablator(wrapped, before, ids) if other is None else RivalAblator(wrapped, before, ids, at, other)
        pieces = wrapped.text.pieces(before.tolist())
        words = stretches(ablator, pieces, _regions(prompt, example, pieces[: len(prompt.ids)]), at)
        heads = ablator.head_effects()
        layers = torch.stack([_layer_effects(ablator, where) for where in (_asked(prompt), ablator.answering)])
        parts = _parts(ablator, pieces, words, heads[..., at], layers[1, 1, :, at], at)
        tested = trials(ablator, parts, at, seed)
    states = clean.states[shown]
    by_layer = [wrapped.readout(states[None, :, layer])[0].log_softmax(-1).cpu() for layer in range(wrapped.n_layers)]
    without = _without_context(wrapped, prompter, example, found.ids)
    return Explanation(
        answer=found.text,
        tokens=tokens[shown],
        token=at,
        rival=None if other is None else wrapped.text.decode([other]),
        log_probs=clean.log_probs[shown],
        alternatives=[_likeliest(wrapped, log_probs) for log_probs in by_layer[-1]],
        without_context=None if without is None else without[shown],
        prompt=pieces,
        stretches=words,
        layers=layers,
        heads=heads,
        lens=torch.stack([log_probs.gather(1, ids[:, None])[:, 0] for log_probs in by_layer]),
        lens_tokens=[_top_tokens(wrapped, log_probs, ids, tokens[shown]) for log_probs in by_layer],
        trials=tested,
        parts=parts,
    )


def _fork(
    prompter: Prompter, example: Example, ids: Tensor, tokens: Sequence[str], at: int, rival: str
) -> tuple[int, int]:
    """Where the rival first differs from the answer, and its token there. It is a whole answer if it begins alike."""
    text, rival = "".join(tokens), rival.strip()
    if text.split()[:1] != rival.split()[:1]:
        end = len("".join(tokens[: at + 1]))
        rival = text[: next((word.start() for word in WORD.finditer(text) if word.end() >= end), 0)] + rival
    whole = prompter.answer(replace(example, response=rival)).ids
    if (shared := common_length(ids, whole)) == min(len(ids), len(whole)):
        raise MechuqError(f"The rival {rival!r:.60} does not differ from the answer at any token that both have.")
    return shared, int(whole[shared])


def _regions(prompt: Prompt, example: Example, pieces: Sequence[str]) -> list[range]:
    """The passage, the question, and every other turn of a chat, without the template's own tokens."""
    text, done, found = "".join(pieces), 0, [prompt.context, prompt.question]
    ends = token_offsets(pieces, text)[:, 1]
    for said in filter(None, (text_of(turn).strip() for turn in example.messages or [])):
        if (start := text.find(said, done)) >= 0:
            done = start + len(said)
            found.append(range(int(ends.searchsorted(start, "right")), int(ends.searchsorted(done)) + 1))
    regions: list[range] = []
    for region in sorted(filter(None, found), key=len, reverse=True):
        if not any(region.start < other.stop and other.start < region.stop for other in regions):
            regions.append(region)
    return regions


def _asked(prompt: Prompt) -> range:
    question = prompt.question or range(len(prompt.ids))
    return question[-_MOST_QUESTION_TOKENS:]


def _layer_effects(ablator: Ablator, positions: range) -> Float[Tensor, "2 layer token"]:
    edits = (ablator.module(site, layer, positions) for layer in range(ablator.model.n_layers) for site in MODULES)
    return ablator.effects(edits).unflatten(0, (-1, len(MODULES))).transpose(0, 1)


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
            Part(f"{layer}.{head}", effect, ablator.head(layer, head))
            for layer, effects in enumerate(heads.tolist())
            for head, effect in enumerate(effects)
        ],
        "MLPs": [
            Part(str(layer), effect, ablator.module("mlp_out", layer))
            for layer, effect in enumerate(mlps.tolist())
            if layer
        ],
    }


def _without_context(
    model: Model, prompter: Prompter, example: Example, ids: Int[Tensor, " token"]
) -> Float[Tensor, " token"] | None:
    """A tool's result is a passage too."""
    chat: Any = example.messages
    if not example.context and not any(turn["role"] == "tool" for turn in chat or []):
        return None
    chat = chat and [
        {**turn, "content": "" if turn["role"] == "tool" else text_of(turn).replace(example.context or "\0", "")}
        for turn in chat
    ]
    bare = prompter.prompt(replace(example, context=None, messages=chat)).ids
    return model.log_probs(model.states(torch.cat([bare, ids[:-1]]), last=len(ids)), ids)[0].cpu()


def _likeliest(model: Model, log_probs: Float[Tensor, " vocab"]) -> list[tuple[str, float]]:
    values, ids = log_probs.topk(_ALTERNATIVES)
    return [(model.text.decode([one]), value) for one, value in zip(ids.tolist(), values.exp().tolist(), strict=True)]


def _top_tokens(model: Model, log_probs: Float[Tensor, "token vocab"], ids: Tensor, tokens: Sequence[str]) -> list[str]:
    tops = zip(log_probs.argmax(-1).tolist(), ids.tolist(), tokens, strict=True)
    return [text if top == own else model.text.decode([top]) for top, own, text in tops]
