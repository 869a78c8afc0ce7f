"""A text that the model reads as it is, with no instruction or chat template around it."""

from typing import Any

from mechuq.text.tokens import Text


def lens_bos(lens: Any, text: Text, prepend_bos: bool | None = None) -> list[int]:
    """What `lens.to_tokens` puts before a text: one BOS token, or nothing."""
    if lens.tokenizer is None:
        bos = text.tokenizer.bos_token_id
        return [bos] if bos is not None and (text.adds_bos if prepend_bos is None else prepend_bos) else []
    asked, bare = (lens.to_tokens("a", prepend_bos=one)[0].tolist() for one in (prepend_bos, False))
    return asked[: len(asked) - len(bare)]


def encode_raw(
    lens: Any, text: Text, prompt: str, prepend_bos: bool | None = None
) -> tuple[list[int], list[tuple[int, int]]]:
    """The ids that `lens.to_tokens` gives, and the characters that each covers. A written BOS is not doubled."""
    (ids, offsets), bos = text.encode(prompt), lens_bos(lens, text, prepend_bos)
    return (ids, offsets) if ids[: len(bos)] == bos else (bos + ids, [(0, 0), *offsets])
