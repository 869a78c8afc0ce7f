"""Whether a text is clearly in another language than English."""

from functools import cache, lru_cache

import regex
from py3langid.langid import MODEL_FILE, LanguageIdentifier

from mechuq.data.segmenting import words_of

_LEAST_ODDS = 20  # against English
_ENGLISH_SHARE = 0.2  # of words such as "the", which show an English sentence around foreign terms
_PIECE, _MOST_PIECES = 400, 25
_LIKE_ENGLISH = ("en", "pcm", "la", "zxx")  # with Nigerian Pidgin, the Latin of science, and what is no language
_NAME = regex.compile(r"\b(?=\p{Latin})\p{Lu}\w*(?: (?:(?:d[aeiou]|del|l[ae]|v[ao]n|y) ){1,2}(?=\p{Lu}))?")


@lru_cache(maxsize=16)
def is_foreign(text: str) -> bool:
    """Most of it must be, both with its names and without them. A text that is too short to tell is not."""
    text = text.lower() if text.isupper() else text
    pieces = [text[start : start + _PIECE] for start in range(0, len(text), max(_PIECE, len(text) // _MOST_PIECES))]
    foreign = [piece for piece in pieces if _seems_foreign(piece) and _seems_foreign(_NAME.sub("", piece))]
    return 2 * sum(map(len, foreign)) > sum(map(len, pieces))


def _seems_foreign(text: str) -> bool:
    words = words_of(text)
    if sum(not word.is_content and word.end - word.start > 2 for word in words) >= max(2, _ENGLISH_SHARE * len(words)):
        return False
    ranked = _identifier().rank(text)
    return ranked[0][0] not in _LIKE_ENGLISH and ranked[0][1] > _LEAST_ODDS * dict(ranked)["en"]


@cache
def _identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
