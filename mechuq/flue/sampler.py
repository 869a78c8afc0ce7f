"""FLUE for one question.

1. Generate the answer, keeping every layer's state at each position that predicts a token.
2. Choose a block of layers from the similarity of those states.
3. Mix the block's logits (`hooks.Mixer`), and measure each token's uncertainty.
"""

import warnings
from collections.abc import Iterable, Sequence

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechuq import hooks
from mechuq.engine.lone import answer_alone
from mechuq.flue.layers import Block, States, choose_block, cosines
from mechuq.flue.result import LayerSample
from mechuq.model import Decoding, Model, Prompter, PromptStyle, as_model
from mechuq.model.chats import Message, lone_example
from mechuq.model.lens import Lens


def sample_layers(
    model: Model | Lens,
    question: str | Sequence[Message],
    context: str | None = None,
    answer: str | None = None,
    seed: int = 0,
    *,
    layers: str | Iterable[int] = "fixed",
    epsilon: float = 0.25,
    beta: float = 1.0,
    samples: int = 10,
    alpha: float = 1.0,
    style: PromptStyle | None = None,
    decoding: Decoding | None = None,
) -> LayerSample:
    """The model's answer, or a given one, with an uncertainty for every token.

    Args:
        model: From `mechuq.load`, or a TransformerBridge or HookedTransformer.
        question: A text, or a list of chat messages to use verbatim.
        context: A passage to answer from.
        answer: Score this, as a proxy for the system that wrote it.
        seed: Fixes the mixture weights.
        layers: "fixed" (one block, by `epsilon`), "adaptive" (a block for each token, by `beta`), or your own.
        epsilon: Layers in a fixed block have a cosine of `1 - epsilon` or more.
        beta: An adaptive block spans the layers more like the others than this multiple of the average.
        samples: The number of mixtures.
        alpha: The Dirichlet's concentration.
        style: The words around the question.
        decoding: Where the answer ends.
    """
    wrapped = as_model(model)
    mixer = hooks.Mixer(wrapped.readout, samples, alpha, seed)
    prompter, example = Prompter(wrapped.text, style), lone_example(question, context, answer)
    _, found, clean = answer_alone(wrapped, prompter, example, prompter.prompt(example), decoding or Decoding())
    states = clean.states
    similarity = cosines(states[: max(1, len(found.ids))]).mean(0)
    block = choose_block(layers, similarity, epsilon)
    warn_of_doubts(wrapped, block)
    states = states[: len(found.ids)]
    used = block.used(states, beta)
    measures = dict(zip(hooks.MEASURES, measure_tokens(mixer, states, used, found.ids).T, strict=True))
    return LayerSample(found.text, wrapped.text.pieces(found.ids.tolist()), measures, used, similarity, block.note)


def warn_of_doubts(model: Model, block: Block) -> None:
    if block.note:
        warnings.warn(block.note, stacklevel=3)
    if model.has_centred_logits:
        warnings.warn(
            "This model's unembedding is centred, which changes FLUE's mixtures of logits: "
            "load it without weight processing to get the checkpoint's own values.",
            stacklevel=3,
        )


def measure_tokens(
    mixer: hooks.Mixer, states: States, used: Bool[Tensor, "token layer"], tokens: Int[Tensor, " token"]
) -> Float[Tensor, "token 4"]:
    """The four measures of every token, reading out only the layers that some token uses."""
    if not len(tokens):
        return torch.zeros(0, len(hooks.MEASURES))
    layers = used.any(0).nonzero()[:, 0].tolist()
    return mixer.measure(states[:, layers], layers, tokens, used[:, layers])
