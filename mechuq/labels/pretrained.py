"""Pretrained encoders that compare two texts: BERTScore, and cross-encoders for entailment or similarity."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from mechuq.errors import MechuqError
from mechuq.model.hub import Source, blaming, load_tokenizer

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

NLI_MODEL = "cross-encoder/nli-deberta-v3-small"
SIMILARITY_MODEL = "cross-encoder/stsb-distilroberta-base"
RELATIONS = ["entailment", "neutral", "contradiction"]

Pairs = Sequence[tuple[str, str]]
T = TypeVar("T", str, tuple[str, str])
BATCH_SIZE = 32
BERTSCORE_MODEL = "FacebookAI/roberta-base"
# The layers that the authors' bert-score package uses.
LAYERS = {
    "roberta-base": 10,
    "roberta-large": 17,
    "distilroberta-base": 5,
    "xlm-roberta-base": 9,
    "xlm-roberta-large": 17,
    "bert-base-uncased": 9,
    "bert-base-multilingual-cased": 9,
    "deberta-xlarge-mnli": 40,
}
PAIRS_AT_ONCE = 512  # bounds the embeddings held in memory


class Pretrained:
    """A Hugging Face encoder in float32, with its tokenizer. By default it goes on the GPU if there is one."""

    def __init__(self, auto_class: str, name: str, device: str | None, **tokenizer_options: Any) -> None:
        import torch
        import transformers

        from mechuq.model.device import chosen_device, log_loaded, requiring_room

        device, verbosity = chosen_device(device, can_spread=False), transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # an encoder's unused head would print a table of warnings
        try:
            with blaming(f"The helper model {name!r} could not be loaded", Source(name)):
                model, loading = getattr(transformers, auto_class).from_pretrained(
                    name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
                )
                self.tokenizer = load_tokenizer(Source(name), trust_remote_code=False, **tokenizer_options)
        finally:
            transformers.logging.set_verbosity(verbosity)
        with requiring_room(name, device):
            self.model, self.untrained_weights = model.to(device).eval(), loading["missing_keys"]
        log_loaded(name, self.model)

    @property
    def window(self) -> int:
        """The most tokens that the model reads."""
        stated = self.tokenizer.model_max_length
        positions = getattr(self.model.config, "max_position_embeddings", 512)
        return stated if stated <= positions else positions - 2  # RoBERTa reserves two positions

    def batches(self, texts: Sequence[T]) -> Iterator[tuple[list[T], Any]]:
        """Each distinct text or pair once, with its batch's tensors. Sorting by length keeps the padding small."""
        distinct = sorted(dict.fromkeys(texts), key=lambda text: len("".join(text)))
        for start in range(0, len(distinct), BATCH_SIZE):
            batch = distinct[start : start + BATCH_SIZE]
            inputs = self.tokenizer(
                batch, padding=True, padding_side="right", truncation=True, max_length=self.window, return_tensors="pt"
            )
            yield batch, inputs.to(self.model.device)


class CrossEncoder:
    """A sequence classifier from the hub or a folder. For NLI, a pair is (premise, hypothesis)."""

    def __init__(self, name: str, device: str | None = None) -> None:
        self.name = name
        self._encoder = Pretrained("AutoModelForSequenceClassification", name, device, truncation_side="left")
        if self._encoder.untrained_weights:
            raise MechuqError(f"{name!r} has no trained classifier: choose a cross-encoder such as {NLI_MODEL}.")
        self.model, self.tokenizer = self._encoder.model, self._encoder.tokenizer
        id2label = self.model.config.id2label
        self.labels: list[str] = [id2label[index].lower() for index in sorted(id2label)]

    def logits(self, pairs: Pairs) -> np.ndarray:
        """An array [pairs, labels]. A pair too long for the model loses the starts of its texts: answers come last."""
        import torch

        pairs = [(first, second) for first, second in pairs]
        by_pair: dict[tuple[str, str], list[float]] = {}
        with torch.inference_mode():
            for batch, inputs in self._encoder.batches(pairs):
                by_pair.update(zip(batch, self.model(**inputs).logits.tolist(), strict=True))
        return np.array([by_pair[pair] for pair in pairs], dtype=np.float32).reshape(len(pairs), len(self.labels))

    def relations(self, pairs: Pairs) -> list[str]:
        """For each pair the likeliest of "entailment", "neutral" and "contradiction"."""
        self._require_nli()
        return [self.labels[index] for index in self.logits(pairs).argmax(axis=1)]

    def entailment(self, pairs: Pairs) -> np.ndarray:
        """For each pair the probability that the first text entails the second."""
        from scipy.special import softmax

        self._require_nli()
        return softmax(self.logits(pairs), axis=1)[:, self.labels.index("entailment")]

    def similarity(self, pairs: Pairs) -> np.ndarray:
        """For each pair a similarity from 0 to 1: the sigmoid of the model's one logit."""
        from scipy.special import expit

        if len(self.labels) != 1:
            raise MechuqError(f"{self.name!r} is not a similarity model with one output, such as {SIMILARITY_MODEL}.")
        return expit(self.logits(pairs)[:, 0])

    def _require_nli(self) -> None:
        if sorted(self.labels) != sorted(RELATIONS):
            raise MechuqError(
                f"{self.name!r} is not an NLI model: its labels are {', '.join(self.labels)}, "
                f"not {', '.join(RELATIONS)}."
            )


def bertscore(pairs: Sequence[tuple[str, str]], model: str | None = None, device: str | None = None) -> list[float]:
    """The raw F1 of each (prediction, reference), with no IDF weights or rescaling. An empty text scores 0.

    `model` is a name in `LAYERS`, with or without its owner, or any encoder as "name:layer".

    The default reads layer 10, and `FacebookAI/roberta-large` gives the original's default, layer 17. Scores of
    different encoders are not on one scale. Each text gets a space before it for RoBERTa, which the bert-score package
    asks for too but does not get from transformers 5.
    """
    name, layer = _name_and_layer(model or BERTSCORE_MODEL)
    encoder = Pretrained("AutoModel", name, device, add_prefix_space=True)
    if layer > encoder.model.config.num_hidden_layers:
        raise MechuqError(f"{name!r} has {encoder.model.config.num_hidden_layers} layers, so no layer {layer}.")
    scores: list[float] = []
    for start in range(0, len(pairs), PAIRS_AT_ONCE):
        chunk = [(first.strip(), second.strip()) for first, second in pairs[start : start + PAIRS_AT_ONCE]]
        vectors = _unit_vectors(encoder, [text for pair in chunk for text in pair], layer)
        scores += [_greedy_f1(vectors[first], vectors[second]) for first, second in chunk]
    return scores


def _name_and_layer(model: str) -> tuple[str, int]:
    name, _, layer = model.rpartition(":")
    if name and layer.isdecimal():
        return name, int(layer)
    short_name = model.rpartition("/")[2]
    if short_name not in LAYERS:
        raise MechuqError(f"BERTScore has no usual layer for {model!r}: give one, as in '{model}:9'.")
    return model, LAYERS[short_name]


def _unit_vectors(encoder: Pretrained, texts: Sequence[str], layer: int) -> dict[str, Float[Tensor, "token width"]]:
    """For each text its vectors, from its start token to its end token."""
    import torch

    vectors = {}
    with torch.inference_mode():
        for batch, inputs in encoder.batches(texts):
            hidden = encoder.model(**inputs, output_hidden_states=True).hidden_states[layer]
            unit = torch.nn.functional.normalize(hidden, dim=-1).cpu()
            for text, row, length in zip(batch, unit, inputs["attention_mask"].sum(1).tolist(), strict=True):
                vectors[text] = row[:length]
    return vectors


def _greedy_f1(prediction: Float[Tensor, "token width"], reference: Float[Tensor, "other width"]) -> float:
    """As in the original, the start and end tokens can be matched but are not themselves scored."""
    if min(len(prediction), len(reference)) <= 2:
        return 0.0
    cosines = prediction @ reference.T
    precision, recall = cosines.amax(1)[1:-1].mean(), cosines.amax(0)[1:-1].mean()
    return float(2 * precision * recall / (precision + recall))
