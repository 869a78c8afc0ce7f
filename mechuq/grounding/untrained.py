"""The best score that needs no training. It lies between 0 and 1, but is not calibrated."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy.ndimage import uniform_filter1d

from mechuq.grounding.reading import LIKELIHOODS, Contrast
from mechuq.grounding.source import Source
from mechuq.grounding.words import WORDS, word_features
from mechuq.text.offsets import token_offsets

Values = Float[np.ndarray, " token"]

WINDOW = 21
MARKED_FROM = 0.22  # for the best F1 on RAGTruth, with either SmolLM2


def ungrounded(source: Source, tokens: Sequence[str], found: Contrast) -> Values:
    """The share of nearby tokens that the source neither has, as content words, nor changed the prediction of."""
    text = "".join(tokens)
    is_new = word_features(source, text, token_offsets(tokens, text))[:, WORDS.index("new_content")]
    unchanged = np.exp(-found.likelihoods[:, LIKELIHOODS.index("kl")].astype(float).clip(0))
    return uniform_filter1d(is_new * unchanged, WINDOW, mode="nearest").clip(0, 1)
