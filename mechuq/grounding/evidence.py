"""The sentence of the source on which each sentence of a response leans most."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from mechuq.data.segmenting import words_of
from mechuq.grounding.reading import LIKELIHOODS, Contrast
from mechuq.grounding.source import Source
from mechuq.grounding.words import vocabulary_of
from mechuq.text.offsets import owners, token_offsets


def attention_by_sentence(source: Source, found: Contrast) -> Float[np.ndarray, "token source_sentence"]:
    """How each token's attention on the source is shared among its sentences."""
    firsts = np.searchsorted(owners(found.source_offsets, source.sentences), np.arange(len(source.sentences) + 1))
    running = np.pad(found.pointer.cumsum(1, dtype=np.float32), [(0, 0), (1, 0)])
    return np.diff(running[:, firsts]) / (running[:, -1:] + 1e-9)


def leaned_on(source: Source, tokens: Sequence[str], found: Contrast, sentences: Sequence[slice]) -> list[int]:
    """For the tokens of each sentence.

    What the source adds to a token's log-probability is shared among the source's sentences that have its word, by the
    attention with which it was predicted. Attention alone finds text that matters less, and only breaks ties.
    """
    text, attention = "".join(tokens), attention_by_sentence(source, found)
    predicting, has_word = np.vstack([attention[:1], attention[:-1]]), np.zeros_like(attention)
    ends, stems = token_offsets(tokens, text)[:, 1], vocabulary_of(source).by_sentence
    for word in words_of(text):
        has_word[(word.start < ends) & (ends <= word.end)] = [word.stem in own for own in stems]
    given, bare = (found.likelihoods[:, LIKELIHOODS.index(name)] for name in ("log_prob", "bare_log_prob"))
    gain, shares = (given - bare).astype(np.float32).clip(0) + 1e-3, has_word * predicting
    credit = gain[:, None] * (shares / (shares.sum(1, keepdims=True) + 1e-9) + 1e-4 * predicting)
    return [int(credit[span].sum(0).argmax()) for span in sentences]
