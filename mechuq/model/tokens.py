"""Between text and token ids, with the model's own tokenizer."""

import re
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

from transformers import AutoTokenizer

from mechuq.errors import MechuqError
from mechuq.model.hub import require_vocabulary

_PRIVATE_USE = 0x100000
_DECODED_BEFORE = 16
_ENCODED_BEFORE = 64


class Text:
    """A tokenizer's conventions. Users' text never becomes a special token."""

    def __init__(self, tokenizer: Any, adds_bos: bool) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise MechuqError(
                f"{type(tokenizer).__name__} cannot say where its tokens lie: a fast tokenizer is needed."
            )
        self.tokenizer, self.adds_bos = require_vocabulary(tokenizer), adds_bos

    @classmethod
    def of_tokenizer(cls, tokenizer: Any) -> "Text":
        return cls(tokenizer, tokenizer.encode("a")[:1] == [tokenizer.bos_token_id])

    @classmethod
    def of_lens(cls, lens: Any) -> "Text":
        """TransformerLens makes every tokenizer add BOS, so only the saved one knows whether it should."""
        try:
            saved = AutoTokenizer.from_pretrained(
                lens.tokenizer.name_or_path, local_files_only=True, trust_remote_code=False
            )
            adds_bos = cls.of_tokenizer(saved).adds_bos
        except (OSError, ValueError):  # it was built in memory, or has code of its own
            adds_bos = lens.cfg.default_prepend_bos
        return cls(lens.tokenizer, adds_bos)

    @property
    def has_chat(self) -> bool:
        return bool(self.tokenizer.chat_template)

    @cached_property
    def _stand_ins(self) -> dict[str, str]:
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        special = sorted({*added, *self.tokenizer.all_special_tokens}, key=lambda token: (-len(token), token))
        return {token: chr(_PRIVATE_USE + index) for index, token in enumerate(special)}

    @cached_property
    def _special(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self._stand_ins)) or "(?!)")

    def escape(self, text: str) -> str:
        """Hide each special token behind one private character, which `encode` spells out as plain text."""
        return self._special.sub(lambda match: self._stand_ins[match[0]], text)

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Token ids, with no BOS added, and the characters that each token covers."""
        hidden = {character: token for token, character in self._stand_ins.items()}
        ids: list[int] = []
        offsets: list[tuple[int, int]] = []
        for match in re.finditer("[\U00100000-\U0010ffff]|[^\U00100000-\U0010ffff]+", text):
            piece = match[0]
            if piece in hidden:
                found = self.tokenizer(hidden[piece], add_special_tokens=False, split_special_tokens=True)
                offsets += [match.span()] * len(found["input_ids"])
            else:
                found = self.tokenizer(piece, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
                spans, shift = found["offset_mapping"], match.start()
                # In place, since a copy of a huge text's spans takes hundreds of megabytes.
                for index, (start, end) in enumerate(spans):
                    spans[index] = (shift + start, shift + end)
                offsets += spans
            ids += found["input_ids"]
        return ids, offsets

    def encode_after(self, before: str, text: str) -> tuple[int, list[int]]:
        """The tokens of a text that follows another, and how many of the other's last tokens they replace.

        Alone, a text may be encoded otherwise: SentencePiece puts a space before it, and a space that ends `before`
        would not join its first word.
        """
        end = before[-_ENCODED_BEFORE:]
        alone, together = self.encode(end)[0], self.encode(end + text)[0]
        kept = len(alone)
        while alone[:kept] != together[:kept]:
            kept -= 1
        return len(alone) - kept, together[kept:]

    def encode_answer(self, answer: str) -> list[int]:
        """An answer without its prompt. `Prompter.answer` gives the tokens that it has after one."""
        answer = self.escape(answer.strip())
        if self.has_chat or not answer:
            return self.encode(answer)[0]
        # Tokenizers differ on a leading space, so encode it in place.
        return self.encode(f"Answer: {answer}")[0][len(self.encode("Answer:")[0]) :]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    @cached_property
    def piece(self) -> Callable[[int], str]:
        """The text of one token by itself, remembered, since generation asks for it at every step of every row."""
        return cache(lambda token: self.decode([token]))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """The text of each token. A character that spans tokens goes to the one that completes it."""
        pieces, done, start, boundary = [], 0, 0, 0
        for count in range(1, len(ids) + 1):
            whole = self.decode(ids[start:count])
            text = whole if count == len(ids) else whole.rstrip("\ufffd")
            pieces.append(text[done:])
            done = max(done, len(text))
            # A token's text depends on those just before it. Decoding all of them would take quadratic time.
            if text == whole and count - boundary >= _DECODED_BEFORE:
                start, boundary, done = boundary, count, len(self.decode(ids[boundary:count]))
        return pieces

    def end_of_turn(self) -> set[int]:
        """The special token with which the chat template closes a reply, if it has one."""
        if not self.has_chat:
            return set()
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\0"}]
        closing = self._special.search(self.tokenizer.apply_chat_template(chat, tokenize=False).rpartition("\0")[2])
        return {self.tokenizer.convert_tokens_to_ids(closing[0])} if closing else set()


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
