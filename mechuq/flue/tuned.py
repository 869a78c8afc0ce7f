"""A tuned lens: for each layer, a linear map from its `resid_post` to the last layer's, fitted without labels.

1. Read some texts, or sample them from the model, and scale every state to a root mean square of 1.
2. For each layer, add up the products of its states with themselves and with the last layer's.
3. Solve a ridge regression that shrinks toward the identity, which is the logit lens.

The idea is from Belrose et al., "Eliciting Latent Predictions from Transformers with the Tuned Lens". They train on the
KL divergence of the logits. Least squares on the states needs no gradient and no unembedding.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from mechuq.engine import Record, Row, forward, memory, prefill
from mechuq.engine.generation import Generation
from mechuq.engine.model import Model, as_model
from mechuq.engine.projection import fixed_weights
from mechuq.engine.samplers import TemperatureSampler
from mechuq.errors import MechuqError
from mechuq.flue.layers import States, parse_layers
from mechuq.hooks.mixing import Readout
from mechuq.model import configuration
from mechuq.model.checks import require_in_vocabulary
from mechuq.model.decoding import Decoding
from mechuq.model.fingerprint import Description, other_model
from mechuq.model.lens import Lens
from mechuq.model.prompts import Prompt
from mechuq.model.tensor_files import TensorFile
from mechuq.storing import require_format

FORMAT_VERSION = 1
_FILE = TensorFile("tuned_lens", "a lens that mechuq saved")
TOKENS_PER_DIMENSION = 4
# The lengths of a sampled text and of a piece of a given one, and how many tokens' states are held at once.
_SAMPLED, _PIECE, _AT_ONCE = 32, 256, 4096
_FIT_BYTES = 2**31
Text = str | Sequence[int] | Int[Tensor, " pos"]


@dataclass(frozen=True, repr=False, eq=False)
class TunedLens:
    """Translates a layer's `resid_post` into the last layer's, so that the model's own readout can read it.

    Made by `TunedLens.fit` or `TunedLens.load`.

    Attributes:
        maps: For each of `layers`, a matrix with its bias as a last row.
        layers: Those that it translates. The model's last needs no map, and is not among them.
        model: The name, settings and weights' fingerprint of the model that it was fitted on.
        tokens: How many it was fitted on.
    """

    maps: Float[Tensor, "layer d_model+1 d_model"]
    layers: list[int]
    model: Description
    tokens: int
    _on_device: dict[tuple[int, torch.device], Tensor] = field(default_factory=dict, init=False)

    @classmethod
    @torch.no_grad()
    def fit(
        cls,
        model: Model | Lens,
        texts: Iterable[Text] | None = None,
        *,
        layers: str | Iterable[int] | None = None,
        tokens: int | None = None,
        seed: int = 0,
    ) -> "TunedLens":
        """Fit a lens to the model as its weights are, without any hooks or edits that are on it.

        Args:
            model: From `mechuq.load`, or a TransformerBridge or HookedTransformer.
            texts: Texts, or token ids. Without them, the model samples its own, each from a random first token.
            layers: Those to translate, as in "20-30". The default is all.
            tokens: The most to fit on. The default is all of the texts, or else 4 times `d_model`. Sampled texts
                have up to 32 tokens each, and are not cut.
            seed: Fixes the sampled texts.
        """
        wrapped = as_model(model)
        last, size = wrapped.n_layers - 1, wrapped.d_model
        read = sorted({*parse_layers(range(last + 1) if layers is None else layers, last + 1), last})
        if (tokens is not None and not (isinstance(tokens, int) and tokens > 0)) or seed < 0:
            raise MechuqError(f"A lens needs a whole number of tokens >= 1 and a seed >= 0, not {tokens} and {seed}.")
        if texts is None:
            batches = _sampled(wrapped, read, tokens or TOKENS_PER_DIMENSION * size, seed)
        else:
            batches = _read(wrapped, read, texts, tokens)
        regression = _Regression(len(read) - 1, size)
        with _as_its_weights_are(wrapped), fixed_weights():
            for states in batches:
                regression.add(states)
        return cls(regression.solve(), read[:-1], _describe(wrapped), regression.count)

    def __repr__(self) -> str:
        return f"<TunedLens for {self.model['name']}: {len(self.layers)} layers, fitted on {self.tokens:,} tokens>"

    def translate(
        self, states: Float[Tensor, "*batch layer d_model"], layers: Sequence[int] | None = None
    ) -> Float[Tensor, "*batch layer d_model"]:
        """States of these layers, or of all, as the last layer's would be. Its own come back as they are."""
        layers = range(self.model["n_layers"]) if layers is None else layers
        if states.shape[-2:] != (expected := (len(layers), self.maps.shape[-1])):
            raise MechuqError(f"This lens takes states that end in the shape {expected}, not {tuple(states.shape)}.")
        self.require_layers(layers)
        pairs = zip(layers, states.unbind(-2), strict=True)
        return torch.stack([self._mapped(layer, own) if layer in self.layers else own for layer, own in pairs], dim=-2)

    def _mapped(self, layer: int, states: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        if (key := (layer, states.device)) not in self._on_device:
            self._on_device[key] = self.maps[self.layers.index(layer)].to(states.device)
        return (_inputs(states) @ self._on_device[key]).to(states.dtype)

    def only(self, layers: Iterable[int]) -> "TunedLens":
        """A smaller lens, for these layers."""
        self.require_layers(wanted := {*layers})
        kept = [layer for layer in self.layers if layer in wanted]
        return TunedLens(self.maps[[self.layers.index(layer) for layer in kept]], kept, self.model, self.tokens)

    def require_layers(self, layers: Iterable[int]) -> None:
        if missing := sorted({*layers} - {*self.layers, self.model["n_layers"] - 1}):
            raise MechuqError(f"This lens has no map for layer {missing[0]}: it was fitted for layers {self.layers}.")

    def require_model(self, model: Model | Lens) -> None:
        """Refuse a model with other weights or settings. Its name, device and dtype do not matter."""
        if difference := other_model(self.model, given := _describe(as_model(model))):
            raise MechuqError(f"This lens was fitted for {difference}, and not for {given['name']}: fit one for it.")

    def require_readout(self, readout: Readout) -> None:
        """`model.readout` shows its model. Any other function is taken on trust."""
        if isinstance(owner := getattr(readout, "__self__", None), Model):
            self.require_model(owner)

    def save(self, path: str | Path) -> None:
        """As one safetensors file, which replaces only another lens."""
        values = {name: getattr(self, name) for name in ("maps", "layers", "model", "tokens")}
        _FILE.save(path, {"format_version": FORMAT_VERSION, **values})

    @classmethod
    def load(cls, path: str | Path) -> "TunedLens":
        values = _FILE.load(path)
        require_format(path, values.pop("format_version"), FORMAT_VERSION)
        return cls(**values)


def require_lens(lens: Any, model: Model) -> None:
    """Check an argument `lens`, which may be None."""
    if isinstance(lens, TunedLens):
        lens.require_model(model)
    elif lens is not None:
        raise MechuqError(f"lens takes a TunedLens, from TunedLens.fit or TunedLens.load, not a {type(lens).__name__}.")


def affordable_layers(model: Model, needed: Iterable[int]) -> list[int]:
    """The needed layers, and as many others, evenly spaced, as a fit has memory for."""
    below, needed = range(model.n_layers - 1), {*needed}
    spare = _FIT_BYTES // (3 * 4 * model.d_model**2) - len(needed & {*below})  # three matrices a layer, in float32
    others = [layer for layer in below if layer not in needed]
    places = np.linspace(len(others) - 1, 0, max(0, min(spare, len(others)))).round().astype(int)
    return sorted({*needed, *(others[place] for place in places)})


@torch.no_grad()
def named(model: Model, states: States) -> Float[Tensor, " layer"]:
    """For each layer, the share of the tokens at which its likeliest token is the last layer's."""
    chunks = states.flatten(0, 1).split(model.readout_chunk)
    top = torch.cat([model.readout(chunk[None])[0].argmax(-1) for chunk in chunks]).view(states.shape[:2]).cpu()
    return (top == top[:, -1:]).float().mean(0)


def _describe(model: Model) -> Description:
    settings = {
        "configuration": configuration.adjustable(model.lens),
        "settings": configuration.all_settings(model.lens),
    }
    return {"name": model.name, "n_layers": model.n_layers, **model.describe_weights(), **settings}


def _root_mean_square(states: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch 1"]:
    return states.float().square().mean(-1, keepdim=True).sqrt().clamp_min(1e-12)


def _inputs(states: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model+1"]:
    return pad(states / _root_mean_square(states), (0, 1), value=1.0)


class _Regression:
    """The sums of the normal equations. They stay on the CPU, and do not grow with the number of tokens."""

    def __init__(self, layers: int, size: int) -> None:
        self.gram, self.cross = torch.zeros(layers, size + 1, size + 1), torch.zeros(layers, size + 1, size)
        self.count, self.total_scale = 0, 0.0

    def add(self, states: States) -> None:
        target = _inputs(states[:, -1])[:, :-1]
        for gram, cross, own in zip(self.gram, self.cross, states.unbind(1), strict=False):
            inputs = _inputs(own)
            gram += (inputs.T @ inputs).cpu()
            cross += (inputs.T @ target).cpu()
        self.count += len(states)
        self.total_scale += _root_mean_square(states[:, -1]).sum().item()

    def solve(self) -> Float[Tensor, "layer d_model+1 d_model"]:
        """The identity counts as much as `d_model` tokens. The maps give states of the last layer's usual size."""
        if not self.count:
            raise MechuqError("A lens needs tokens to fit on, and a text's first token does not count.")
        if not math.isfinite(self.total_scale):
            raise MechuqError("The model's states are not finite: try a wider dtype.")
        size = self.cross.shape[-1]
        prior = size * torch.eye(size + 1, size, dtype=torch.float64)  # none for the bias
        maps = torch.empty_like(self.cross)
        for own, gram, cross in zip(maps, self.gram, self.cross, strict=True):
            own.copy_(torch.linalg.solve(gram + pad(prior, (0, 1)), cross + prior))
        return maps.mul_(self.total_scale / self.count)


@contextmanager
def _as_its_weights_are(model: Model) -> Iterator[None]:
    """A lens is known by the weights alone, so nothing else may shape it."""
    edits, model.edits = model.edits, ()
    try:
        with model.undisturbed():
            yield
    finally:
        model.edits = edits


def _sampled(model: Model, layers: Sequence[int], tokens: int, seed: int) -> Iterator[States]:
    """From the passes that sample the texts. Each has a seed of its own, so the size of a batch changes none."""
    decoding = Decoding(min(_SAMPLED, model.window - 1 - len(_bos(model))), multiline=True)
    vocabulary = min(len(model.tokenizer), model.lens.cfg.d_vocab)
    seeds = np.random.default_rng(seed).integers(2**31, size=math.ceil(tokens / decoding.max_new_tokens)).tolist()
    at_once = min(memory.answers_at_once(model, _SAMPLED), _AT_ONCE // _SAMPLED)
    for some in memory.in_groups(seeds, lambda _: 1, at_once):
        firsts = [Prompt(torch.tensor([*_bos(model), own % vocabulary])) for own in some]
        starts = prefill(model, firsts, room=len(some) * decoding.max_new_tokens)
        generation = Generation(
            model, starts, decoding, TemperatureSampler(model, decoding, some, 1, 1.0), Record(layers)
        )
        places = np.concatenate([row.places[: len(row.draft.ids)] for row in generation.finish()])
        if len(places):
            yield generation.outputs.at(places).states


def _read(model: Model, layers: Sequence[int], texts: Iterable[Text], most: int | None) -> Iterator[States]:
    """Without each piece's first token, on which attention rests, and whose state is like no other."""
    pieces = _pieces(
        model, texts if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts], most or math.inf
    )
    for group in memory.in_groups(pieces, len, _AT_ONCE):
        outputs = forward(model, [Row(ids, last=len(ids) - 1) for ids in group], Record(layers))
        yield torch.cat([output.states for output in outputs])


def _pieces(model: Model, texts: Iterable[Text], left: float) -> Iterator[Int[Tensor, " pos"]]:
    bos, length = _bos(model), min(_PIECE, model.window)
    for text in texts:
        start, ids = (bos, model.text.encode(model.text.escape(text))[0]) if isinstance(text, str) else ([], _ids(text))
        require_in_vocabulary(model.lens, ids, "A text for the lens")
        for at in range(0, len(ids), length - len(start)):
            piece = [*start, *ids[at : at + length]][: int(min(length, left + 1))]
            if len(piece) > 1:
                yield torch.tensor(piece)
            if not (left := left - (len(piece) - 1)):
                return


def _bos(model: Model) -> list[int]:
    return [model.tokenizer.bos_token_id] if model.text.adds_bos else []


def _ids(text: Any) -> list[int]:
    ids = text.tolist() if isinstance(text, Tensor | np.ndarray) else text
    if not isinstance(ids, list | tuple) or not all(isinstance(token, int | np.integer) for token in ids):
        raise MechuqError(f"A lens is fitted on a list of texts, or of lists of token ids, and not on {text!r:.60}.")
    return list(ids)
