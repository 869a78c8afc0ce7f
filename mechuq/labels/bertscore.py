"""BERTScore (Zhang et al., 2020): each token is matched with the other text's nearest, by cosine at one layer."""

from collections.abc import Sequence
from typing import Any

from mechuq.errors import MechuqError
from mechuq.labels.pretrained import Pretrained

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


def bertscore(pairs: Sequence[tuple[str, str]], model: str | None = None, device: str | None = None) -> list[float]:
    """The raw F1 of each (prediction, reference), with no IDF weights or rescaling. An empty text scores 0.

    `model` is a name in `LAYERS`, with or without its owner, or any encoder as "name:layer".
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


def _unit_vectors(encoder: Pretrained, texts: Sequence[str], layer: int) -> dict[str, Any]:
    """For each text a tensor [tokens, width], from its start token to its end token."""
    import torch

    vectors = {}
    with torch.inference_mode():
        for batch, inputs in encoder.batches(texts):
            hidden = encoder.model(**inputs, output_hidden_states=True).hidden_states[layer]
            unit = torch.nn.functional.normalize(hidden, dim=-1).cpu()
            for text, row, length in zip(batch, unit, inputs["attention_mask"].sum(1).tolist(), strict=True):
                vectors[text] = row[:length]
    return vectors


def _greedy_f1(prediction: Any, reference: Any) -> float:
    """As in the original, the start and end tokens can be matched but are not themselves scored."""
    if min(len(prediction), len(reference)) <= 2:
        return 0.0
    cosines = prediction @ reference.T
    precision, recall = cosines.amax(1)[1:-1].mean(), cosines.amax(0)[1:-1].mean()
    return float(2 * precision * recall / (precision + recall))
