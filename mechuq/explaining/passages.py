"""The effect of each stretch of a prompt. A long text goes by sentences, and by words only where those matter most."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from mechuq.data.segmenting import sentence_spans
from mechuq.explaining.ablating import Ablator
from mechuq.text.offsets import WORD

MOST_WORDS, MOST_SENTENCES, OPENED = 60, 40, 2


class Stretch(NamedTuple):
    """Tokens that were deleted together, and what that took from each answer token."""

    positions: range
    effects: Float[Tensor, " token"]
    is_word: bool


def stretches(ablator: Ablator, pieces: Sequence[str], regions: Sequence[range], token: int) -> list[Stretch]:
    """In order. The `OPENED` sentences of a region that matter most to the `token` are replaced by their words."""
    found = []
    for region in regions:
        if len(words := _words(pieces, region)) <= MOST_WORDS:
            found += _measured(ablator, words, True)
            continue
        spans = sentence_spans(pieces[region.start : region.stop])
        starts = [region[span.start] for span in spans[:: -(-len(spans) // MOST_SENTENCES)]]
        sentences = _measured(ablator, [range(*ends) for ends in pairwise([*starts, region.stop])], False)
        for rank, sentence in enumerate(sorted(sentences, key=lambda one: -abs(one.effects[token].item()))):
            opens = rank < OPENED and len(words := _words(pieces, sentence.positions)) <= MOST_WORDS
            found += _measured(ablator, words, True) if opens else [sentence]
    return sorted(found, key=lambda stretch: stretch.positions.start)


def _measured(ablator: Ablator, spans: Sequence[range], are_words: bool) -> list[Stretch]:
    effects = ablator.effects(spans)
    return [Stretch(span, own, are_words) for span, own in zip(spans, effects, strict=True)]


def _words(pieces: Sequence[str], region: range) -> list[range]:
    starts = [at for at in region if at == region.start or _is_between_words(pieces[at - 1], pieces[at])]
    return [range(*ends) for ends in pairwise([*starts, region.stop])]


def _is_between_words(before: str, after: str) -> bool:
    """Punctuation stands alone. A lone space belongs to the next word, and an empty piece to the next character."""
    return before not in ("", " ") and not WORD.fullmatch(before[-1] + after[:1])
