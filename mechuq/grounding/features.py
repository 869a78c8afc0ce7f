"""What a token probe learns from: for each token of a response, whether it opens a sentence, and blocks of features."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from mechuq.data.segmenting import sentence_spans
from mechuq.grounding.evidence import attention_by_sentence
from mechuq.grounding.reading import Contrast
from mechuq.grounding.source import Source
from mechuq.grounding.words import WORDS, vocabulary_of, word_features
from mechuq.text.offsets import token_offsets

Block = Float[np.ndarray, "token feature"]

DEPTH = 0.6  # of the layer whose states are kept
_LEAST_LOG_PROB, _LEAST_GAIN = -12, -5
_LARGEST = float(np.finfo(np.float16).max)


def default_layers(n_layers: int) -> list[int]:
    return [int(DEPTH * n_layers)]


def blocks(source: Source, tokens: Sequence[str], found: Contrast) -> dict[str, Block]:
    """The first three are narrow, and have `mechuq.probes.tokens.NARROW` columns in all."""
    text, sentences = "".join(tokens), sentence_spans(tokens)
    words = word_features(source, text, token_offsets(tokens, text))
    states, bare = (x.reshape(len(tokens), -1).astype(np.float32) for x in (found.states, found.bare_states))
    return {
        "words": words,
        "likelihoods": _likelihoods(found),
        "alignment": _alignment(source, found, sentences, words[:, WORDS.index("negated")]),
        "attention": np.hstack([found.lookback, found.peak]),
        "state": states,
        "state change": states - bare,
    }


def token_features(source: Source, tokens: Sequence[str], found: Contrast) -> Block:
    """In float16, which halves a run's folder."""
    opens = np.zeros((len(tokens), 1), dtype=np.float32)
    opens[[span.start for span in sentence_spans(tokens)]] = 1
    return np.hstack([opens, *blocks(source, tokens, found).values()]).clip(-_LARGEST, _LARGEST).astype(np.float16)


def _likelihoods(found: Contrast) -> Block:
    given, entropy, top, bare, bare_entropy, bare_top, kl = found.likelihoods.astype(np.float32).T
    each_pass = [given.clip(_LEAST_LOG_PROB), entropy, top, bare.clip(_LEAST_LOG_PROB), bare_entropy, bare_top]
    gains = [np.log(kl.clip(0) + 0.01), np.tanh((given - bare) / 2), (given - bare).clip(_LEAST_GAIN, 0)]
    return np.column_stack([*each_pass, np.exp(given), np.exp(bare), *gains])


def _alignment(source: Source, found: Contrast, sentences: Sequence[slice], negated: np.ndarray) -> Block:
    """How firmly a token points at one place of the source, as its sentence does, and whether that place says no."""
    pointer, shares = found.pointer.astype(np.float32), attention_by_sentence(source, found)
    total = pointer.sum(1) + 1e-9
    usual = np.concatenate([np.broadcast_to(shares[span].mean(0), shares[span].shape) for span in sentences])
    denied = pointer @ vocabulary_of(source).denials[found.source_offsets[:, 1] - 1] / total
    sharpness = [shares.max(1, initial=0), pointer.max(1, initial=0) / total, usual.max(1, initial=0)]
    agreement, similarity = (shares * usual).sum(1), found.similarity.mean(1)
    return np.column_stack([similarity, np.log(total), *sharpness, agreement, denied, denied * (1 - negated)])
