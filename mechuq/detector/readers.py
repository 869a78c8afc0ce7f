"""`check` with a language model as its reader: by the user's own token probe, or by a score that needs no training."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy.ndimage import uniform_filter1d

from mechuq.data.segmenting import inside, sentence_spans, token_offsets, words_of
from mechuq.detector.claims import judged_tokens
from mechuq.detector.detector import Detector
from mechuq.detector.findings import Finding
from mechuq.engine.model import Model, as_model, load
from mechuq.errors import MechuqError
from mechuq.methods.contrast import LIKELIHOODS, Contrast, contrast, response_ids
from mechuq.methods.source import WORDS, Source, vocabulary_of, word_features
from mechuq.methods.token_probe import token_features
from mechuq.model.lens import Lens
from mechuq.probes.tokens import Marks, TokenLabels, Values
from mechuq.runs.manifest import describe_model

UNGROUNDED_WINDOW = 21
_UNGROUNDED_THRESHOLD = 0.22  # for the best F1 on RAGTruth, with SmolLM2-135M and with 360M

UNTRAINED = (
    "A reader that you name gives a score that needs no training, and is not calibrated: leave out the model for the "
    "trained detector."
)
_IN_PARTS = (
    "The source is too long to read at once, so it was read in parts, and each sentence got the one that fits it best."
)


def load_reader(model: Model | Lens | str | Path, **loading: Any) -> tuple[Model, dict[str, Any]]:
    """The model, and the description by which a detector knows it."""
    loaded = load(model, **loading) if isinstance(model, str | Path) else as_model(model)
    return loaded, describe_model(loaded)


kept_reader = lru_cache(maxsize=1)(load_reader)


def findings(model: Model, detector: Detector | None, source: Source, answers: Sequence[str]) -> list[Finding]:
    """For answers to one source."""
    ids = [response_ids(model, answer) for answer in answers]
    read = contrast(model, source, ids, detector.recipe.method["prepared"] if detector else [0])
    if not all(np.isfinite(found.likelihoods).all() for found in read):
        raise MechuqError(f"The reader's values are not finite in {model.dtype}: try a wider dtype.")
    tokens = [model.text.pieces(own.tolist()) for own in ids]
    return [_finding(detector, source, *each) for each in zip(answers, tokens, read, strict=True)]


def _finding(detector: Detector | None, source: Source, answer: str, tokens: list[str], found: Contrast) -> Finding:
    sentences, notes = sentence_spans(tokens), [_IN_PARTS] * (found.parts > 1)
    cited = [source.sentences[index] for index in evidence_of(source, tokens, found, sentences)]
    if detector:
        marks = detector.scorer.marks(token_features(source, tokens, found))
        return Finding(tokens, np.ones(len(tokens), dtype=bool), "token_probe", marks, cited, warnings=notes)
    values = ungrounded(source, tokens, found, judged := judged_tokens(source, answer, tokens))
    marks = Marks(values.max(), np.array([values[span].max() for span in sentences]), values, _UNGROUNDED_THRESHOLD)
    return Finding(tokens, judged, "ungrounded", marks, cited, warnings=[*notes, UNTRAINED])


def ungrounded(source: Source, tokens: Sequence[str], found: Contrast, judged: TokenLabels) -> Values:
    """An untrained score: the share of nearby tokens that are content words which the source neither has nor helps."""
    text = "".join(tokens)
    is_new = word_features(Source(source.text), text, token_offsets(tokens, text))[:, WORDS.index("new_content")]
    unchanged = np.exp(-found.likelihoods[:, LIKELIHOODS.index("kl")].astype(float).clip(0))
    return uniform_filter1d(is_new * unchanged * judged, UNGROUNDED_WINDOW, mode="nearest").clip(0, 1) * judged


def evidence_of(source: Source, tokens: Sequence[str], found: Contrast, sentences: Sequence[slice]) -> list[int]:
    """For each sentence of an answer, the index of the source's sentence on which it relies most.

    What the source adds to a token's log-probability is shared among the source's sentences that have its word, by the
    attention with which it was predicted. Attention alone finds text that matters less, and only breaks ties.
    """
    text, attention = "".join(tokens), found.attention_by_sentence(source)
    predicting, has_word = np.vstack([attention[:1], attention[:-1]]), np.zeros_like(attention)
    offsets, stems = token_offsets(tokens, text), vocabulary_of(source).by_sentence
    for word in words_of(text):
        has_word[inside(offsets, word.start, word.end)] = [word.stem in own for own in stems]
    given, bare = (found.likelihoods[:, LIKELIHOODS.index(name)] for name in ("log_prob", "bare_log_prob"))
    gain, shares = (given - bare).astype(np.float32).clip(0) + 1e-3, has_word * predicting
    credit = gain[:, None] * (shares / (shares.sum(1, keepdims=True) + 1e-9) + 1e-4 * predicting)
    return [int(credit[span].sum(0).argmax()) for span in sentences]
