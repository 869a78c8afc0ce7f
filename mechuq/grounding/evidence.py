"""The sentence of the source on which each sentence of a response leans most."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from mechuq.grounding.reading import LIKELIHOODS, Contrast
from mechuq.grounding.source import Source
from mechuq.text.offsets import owners


def attention_by_sentence(source: Source, found: Contrast) -> Float[np.ndarray, "token source_sentence"]:
    """How each token's attention on the source is shared among its sentences."""
    firsts = np.searchsorted(owners(found.source_offsets, source.sentences), np.arange(len(source.sentences) + 1))
    running = np.pad(found.pointer.cumsum(1, dtype=np.float32), [(0, 0), (1, 0)])
    return np.diff(running[:, firsts]) / (running[:, -1:] + 1e-9)


def leaned_on(source: Source, found: Contrast, sentences: Sequence[slice]) -> list[int]:
    """For the tokens of each sentence. A token counts as much as the source changed the prediction that it made."""
    change = np.append(found.likelihoods[1:, LIKELIHOODS.index("kl")].clip(0), 0) + 1e-3
    weighted = attention_by_sentence(source, found) * change[:, None]
    return [int(weighted[tokens].sum(0).argmax()) for tokens in sentences]
