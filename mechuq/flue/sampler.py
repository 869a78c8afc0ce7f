"""FLUE's fast path, which reads the states that were kept while the answer was generated, and makes no pass.

It is tested equal to `flue.paper`. Only the layers that some token uses are read out.
"""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from plotly.graph_objects import Figure
from torch import Tensor

from mechuq.drawing.look import Style
from mechuq.drawing.pages import coloured_answer
from mechuq.engine.case import Case
from mechuq.engine.model import Cacheable, Model
from mechuq.errors import require_choice
from mechuq.flue.figure import similarity_figure, token_figure
from mechuq.flue.layers import LayerBlock, States, choose_block, cosines, last_two
from mechuq.flue.tuned import TunedLens, require_lens
from mechuq.hooks.mixing import MEASURES, Mixer, entropy
from mechuq.model.chats import Message
from mechuq.model.decoding import Decoding
from mechuq.model.lens import Lens
from mechuq.model.prompts import prompt_line
from mechuq.model.tasks import PromptStyle

_SWEPT_SIZES = (1, 2, 4, 8, 16)


@dataclass(frozen=True, repr=False)
class LayerSample(Cacheable):
    """An answer with an uncertainty for every token, in nats.

    Attributes:
        answer: Its text.
        tokens: The text of each token.
        prompt: The text of each of the prompt's tokens, as the model read it.
        ids: The prompt's tokens, and then the answer's.
        measures: `mean_entropy` of the sampled distributions, `total_entropy` of their mean, the difference
            (`mutual_information`), and the token's mean `surprisal`.
        used: The layers mixed for each token.
        similarity: The cosine between layers, averaged over the answer.
        note: Says so when no useful block exists.
        tuned: Whether the layers were read through a tuned lens.
        prompt_lengths: How many of the `ids` are the prompt's, as a list of one.
    """

    answer: str
    tokens: list[str]
    prompt: list[str]
    ids: Int[Tensor, " pos"]
    measures: dict[str, Float[Tensor, " token"]]
    used: Bool[Tensor, "token layer"]
    similarity: Float[Tensor, "layer layer"]
    note: str = ""
    tuned: bool = False
    prompt_lengths: Sequence[int] = ()

    @property
    def layers(self) -> list[int]:
        """Every layer that was used, counted from 0."""
        return self.used.any(0).nonzero()[:, 0].tolist()

    @property
    def token_uncertainty(self) -> Float[Tensor, " token"]:
        return self.measures["mean_entropy"]

    def to_frame(self) -> pd.DataFrame:
        """A row per token."""
        return pd.DataFrame({"token": self.tokens, **{name: values.numpy() for name, values in self.measures.items()}})

    def similarity_frame(self) -> pd.DataFrame:
        """The cosine map's data: a row per `layer` and `other` layer, with whether both are in the block."""
        pairs = pd.MultiIndex.from_product([range(len(self.similarity))] * 2, names=["layer", "other"]).to_frame(False)
        return pairs.assign(cosine=self.similarity.flatten().numpy(), in_block=pairs.isin(self.layers).all(axis=1))

    def plot(self, measures: str | Sequence[str] = "mean_entropy", **style: Unpack[Style]) -> Figure:
        """Each token's uncertainty, or some other of the four measures. `style` has `width`, `height` and `title`."""
        names = [measures] if isinstance(measures, str) else list(measures)
        for name in names or [""]:
            require_choice("token measure", name, MEASURES)
        shown = {name: self.measures[name].numpy() for name in names}
        return token_figure(self.tokens, shown, self._mixture, **style)

    def plot_similarity(self, **style: Unpack[Style]) -> Figure:
        """The cosine map of this answer, with the block boxed."""
        return similarity_figure(self.similarity.numpy(), self.layers, **style)

    @property
    def _mixture(self) -> str:
        count = f"{len(self.layers)} layer{'s' * (len(self.layers) != 1)}"
        return f"a mixture of {count}{', through a tuned lens' * self.tuned}"

    def _repr_html_(self) -> str:
        caption = self.note or f"Uncertainty in nats, from {self._mixture}"
        return coloured_answer(self.tokens, self.token_uncertainty.tolist(), caption, prompt_line(self.prompt))

    def __repr__(self) -> str:
        about = f"{len(self.tokens)} tokens, layers {self.layers}"
        return f"<LayerSample of {self.answer!r}: {about}. {prompt_line(self.prompt)}>"


def sample_layers(
    model: Model | Lens,
    question: str | Sequence[Message],
    context: Any = None,
    answer: str | None = None,
    seed: int = 0,
    *,
    layers: str | Iterable[int] | None = None,
    lens: TunedLens | None = None,
    epsilon: float = 0.25,
    beta: float = 1.0,
    samples: int = 10,
    alpha: float = 1.0,
    style: PromptStyle | None = None,
    decoding: Decoding | None = None,
    prepend_bos: bool | None = None,
) -> LayerSample:
    """The model's answer, or a given one, with an uncertainty for every token.

    Args:
        model: From `mechuq.load`, or a TransformerBridge or HookedTransformer.
        question: A text, or a list of chat messages to use verbatim. A base model reads a text as it is, unless
            a `context` or a `style` is given.
        context: A passage to answer from, a list of passages, or a record.
        answer: Score this, as a proxy for the system that wrote it.
        seed: Fixes the mixture weights.
        layers: "fixed" (one block, by `epsilon`), "adaptive" (a block for each token, by `beta`), or your own.
            The default is "fixed", or with a `lens` the last two.
        lens: Read the layers through this, as `flue_tuned` does.
        epsilon: Layers in a fixed block have a cosine of `1 - epsilon` or more.
        beta: An adaptive block spans the layers more like the others than this multiple of the average.
        samples: The number of mixtures.
        alpha: The Dirichlet's concentration.
        style: The words around the question.
        decoding: Where the answer ends.
        prepend_bos: Whether a base model's prompt starts with BOS. A text as it is follows `to_tokens`.
    """
    case = Case.alone(model, question, context, answer, style=style, decoding=decoding, prepend_bos=prepend_bos)
    require_lens(lens, case.model)
    mixer = Mixer(case.model.readout, samples, alpha, seed, lens)
    ids, states, first = case.answer.ids, case.clean.states, len(case.prompt.ids)
    similarity = cosines(states[: max(1, len(ids))]).mean(0)
    block = choose_block(last_two(len(similarity)) if lens and layers is None else layers, similarity, epsilon)
    warn_of_doubts(case.model, block)
    used = block.used(states[: len(ids)], beta)
    measures = dict(zip(MEASURES, measure_tokens(mixer, states[: len(ids)], used, ids).T, strict=True))
    pieces = case.model.text.pieces(case.ids.tolist())
    return LayerSample(
        case.answer.text,
        pieces[first:],
        pieces[:first],
        case.ids,
        measures,
        used,
        similarity,
        block.note,
        bool(lens),
        [first],
    )


def warn_of_doubts(model: Model, block: LayerBlock) -> None:
    if block.note:
        warnings.warn(block.note, stacklevel=3)
    if model.has_centred_logits:
        warnings.warn(
            "This model's unembedding is centred, which changes FLUE's mixtures of logits: "
            "load it without weight processing to get the checkpoint's own values.",
            stacklevel=3,
        )


def measure_tokens(
    mixer: Mixer, states: States, used: Bool[Tensor, "token layer"], tokens: Int[Tensor, " token"]
) -> Float[Tensor, "token 4"]:
    """The four measures of every token, reading out only the layers that some token uses."""
    if not len(tokens):
        return torch.zeros(0, len(MEASURES))
    layers = used.any(0).nonzero()[:, 0].tolist()
    return mixer.measure(states[:, layers], layers, tokens, used[:, layers])


def block_sizes(block: Sequence[int]) -> list[int]:
    """The sizes of the swept blocks, which all end where `block` does."""
    return sorted({len(block), *(size for size in _SWEPT_SIZES if size <= block[-1] + 1)})


@torch.no_grad()
def sweep(
    mixer: Mixer, states: States, block: Sequence[int]
) -> tuple[Float[Tensor, "token size"], Float[Tensor, "token sample"]]:
    """Each token's uncertainty for every one of `block_sizes`, and its entropy in each single sample of `block`."""
    sizes = block_sizes(block)
    swept = list(range(block[-1] + 1 - sizes[-1], block[-1] + 1))
    blocks = [list(block) if size == len(block) else swept[-size:] for size in sizes]
    layers = sorted({*swept, *block})
    found = [torch.zeros(0, len(blocks), mixer.samples, device=states.device)]
    for logits in mixer.chunks(states[:, layers]):
        by_block = [entropy(mixer.mix(logits[:, [layers.index(m) for m in own]], own)) for own in blocks]
        found.append(torch.stack(by_block, dim=1).to(states.device))
    entropies = torch.cat(found).cpu()
    return entropies.mean(-1), entropies[:, sizes.index(len(block))]
