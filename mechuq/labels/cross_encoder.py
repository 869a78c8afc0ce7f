"""A classifier that reads two texts at once, for entailment or for similarity."""

from collections.abc import Sequence

import numpy as np

from mechuq.errors import MechuqError
from mechuq.labels.pretrained import Pretrained

NLI_MODEL = "cross-encoder/nli-deberta-v3-small"
SIMILARITY_MODEL = "cross-encoder/stsb-distilroberta-base"
RELATIONS = ["entailment", "neutral", "contradiction"]

Pairs = Sequence[tuple[str, str]]


class CrossEncoder:
    """A sequence classifier from the hub or a folder. For NLI, a pair is (premise, hypothesis)."""

    def __init__(self, name: str, device: str | None = None) -> None:
        self.name = name
        self._encoder = Pretrained("AutoModelForSequenceClassification", name, device, truncation_side="left")
        if self._encoder.untrained_weights:
            raise MechuqError(f"{name!r} has no trained classifier: choose a cross-encoder such as {NLI_MODEL}.")
        self.model = self._encoder.model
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
