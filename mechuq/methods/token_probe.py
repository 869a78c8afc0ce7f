"""`token_probe`: a probe on what changes, token by token, when the model reads an answer without its source."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float

from mechuq.data.segmenting import sentence_spans, token_offsets
from mechuq.engine.case import Case
from mechuq.engine.session import Session
from mechuq.flue.layers import parse_layers
from mechuq.methods.batch import Need
from mechuq.methods.contrast import Contrast, contrast
from mechuq.methods.registry import Signals, built_in
from mechuq.methods.source import WORDS, Source, vocabulary_of, word_features

_TOKENS_AT_ONCE = 4096
Block = Float[np.ndarray, "token feature"]

DEPTH = 0.6  # of the layer whose states are kept
_LEAST_LOG_PROB, _LEAST_GAIN = -12, -5
_LARGEST = float(np.finfo(np.float16).max)


def _layers(session: Session, layers: Any) -> list[int]:
    count = session.model.n_layers
    return default_layers(count) if layers is None else parse_layers(layers, count)


def _features(cases: Sequence[Case], layers: Sequence[int]) -> list[np.ndarray]:
    model, by_source, found = cases[0].model, defaultdict(list), {}
    for index, case in enumerate(cases):
        by_source[Source.of(case.example)].append(index)
    for source, indices in by_source.items():
        answers = [cases[index].answer.ids for index in indices]
        for index, ids, own in zip(indices, answers, contrast(model, source, answers, layers), strict=True):
            found[index] = token_features(source, model.text.pieces(ids.tolist()), own)
    return [found[index] for index in range(len(cases))]


@built_in(probe="tokens", prepare=_layers)
def token_probe(case: Case, layers: Any = None) -> Signals:
    """A probe on what changes at each token without the source. It reads the answer twice more.

    It reads with the prompts of `mechuq.check`, and not the run's, so that `check` can apply a probe on it.
    """
    if not len(case.answer.ids):
        return Signals(features=np.zeros((0, 0)))
    need = Need(
        ("token features", *case.prepared),
        partial(_features, layers=case.prepared),
        after=["answer"],
        applies=lambda one: len(one.answer.ids) > 0,
        size=lambda one: len(one.answer.ids),
        most=_TOKENS_AT_ONCE,
    )
    return Signals(features=case.get(need))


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
    """For each token, whether it opens a sentence, and then the blocks. In float16, which halves a run's folder."""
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
    pointer, shares = found.pointer.astype(np.float32), found.attention_by_sentence(source)
    total = pointer.sum(1) + 1e-9
    usual = np.concatenate([np.broadcast_to(shares[span].mean(0), shares[span].shape) for span in sentences])
    denied = pointer @ vocabulary_of(source).denials[found.source_offsets[:, 1] - 1] / total
    sharpness = [shares.max(1, initial=0), pointer.max(1, initial=0) / total, usual.max(1, initial=0)]
    agreement, similarity = (shares * usual).sum(1), found.similarity.mean(1)
    return np.column_stack([similarity, np.log(total), *sharpness, agreement, denied, denied * (1 - negated)])
