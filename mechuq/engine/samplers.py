"""Choosing each row's next token, on the model's device and without waiting for it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechuq.model.decoding import Decoding
from mechuq.model.device import send
from mechuq.model.network import Network
from mechuq.model.tokens import Text

Logits = Float[Tensor, "open vocab"]
Tokens = Int[Tensor, " open"]


class Sampler(Protocol):
    """Called once a step, with the rows that are not known to have ended.

    Attributes:
        may_lag: Whether its choices stay the same if it learns of a row's end a few steps late.
    """

    may_lag: bool

    def __call__(self, rows: Sequence[int], logits: Logits) -> Tokens: ...


class Greedy:
    """The likeliest token, under a repetition penalty as in Hugging Face's `generate`."""

    may_lag = True

    def __init__(self, prompts: Sequence[Int[Tensor, " pos"]] = (), penalty: float = 1.0) -> None:
        self.prompts, self.penalty = prompts, penalty
        self._seen: Bool[Tensor, "row vocab"] | None = None

    @classmethod
    def of_checkpoint(cls, model: Network, prompts: Sequence[Int[Tensor, " pos"]]) -> "Greedy":
        return cls(prompts, float(getattr(model.generation_config, "repetition_penalty", 1) or 1))

    def __call__(self, rows: Sequence[int], logits: Logits) -> Tokens:
        if self.penalty == 1:
            return logits.argmax(-1)
        if self._seen is None:
            seen = np.zeros((len(self.prompts), logits.shape[1]), dtype=bool)
            for row, ids in enumerate(self.prompts):
                seen[row, ids.numpy()] = True
            self._seen = send(seen, logits.device)
        index = send(np.array(rows), logits.device)
        penalised = torch.where(logits < 0, logits * self.penalty, logits / self.penalty)
        tokens = torch.where(self._seen[index], penalised, logits).argmax(-1)
        self._seen.index_put_((index, tokens), torch.ones_like(tokens, dtype=torch.bool))
        return tokens


class TemperatureSampler:
    """Sampling from the whole vocabulary, with `count` neighbouring rows for each seed.

    At each step, a seed's open rows take its next uniform numbers. Those are drawn on the CPU, so the samples are the
    same on every device and in any batch.
    """

    def __init__(
        self, model: Network, decoding: Decoding, seeds: Sequence[int], count: int, temperature: float
    ) -> None:
        self.model, self.decoding, self.count, self.temperature = model, decoding, count, temperature
        # A row takes a number only while it is open, so a GPU has to see for itself which tokens end one.
        self.may_lag = model.device.type != "cpu" and not (decoding.answer_after or decoding.stop_at)
        most = count * min(decoding.max_new_tokens, model.window)
        uniforms = torch.stack([torch.rand(most, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
        self._uniforms = send(uniforms, model.device)
        self._taken = torch.zeros(len(seeds), 1, dtype=torch.long, device=model.device)
        self._ended, self._begun = torch.zeros(2, len(seeds) * count, dtype=torch.bool, device=model.device)

    def __call__(self, rows: Sequence[int], logits: Logits) -> Tokens:
        index = send(np.array(rows), self._ended.device)
        is_open = (torch.zeros_like(self._ended).index_fill_(0, index, True) & ~self._ended).view(-1, self.count)
        turns = (self._taken + is_open.cumsum(1) - 1).clamp_min(0)
        self._taken += is_open.sum(1, keepdim=True)
        uniform = self._uniforms.gather(1, turns).view(-1, 1)[index].to(logits.device)
        cumulative = (logits / self.temperature).softmax(-1).cumsum(-1)
        tokens = torch.searchsorted(cumulative, uniform * cumulative[:, -1:])[:, 0].clamp_max(logits.shape[1] - 1)
        if self.may_lag:
            self._note_ends(index, tokens.to(index.device), logits.shape[1])
        return tokens

    def _note_ends(self, index: Tokens, tokens: Tokens, vocabulary: int) -> None:
        table = _token_table(self.model.text, self.model.stop_ids, vocabulary, index.device)
        stops, has_line_end, ends_own_line, has_word = table[:, tokens]
        ends = stops if self.decoding.multiline else stops | ends_own_line | (has_line_end & self._begun[index])
        self._ended[index] |= ends
        self._begun[index] |= has_word


@lru_cache(maxsize=2)
def _token_table(
    text: Text, stop_ids: frozenset[int], vocabulary: int, device: torch.device
) -> Bool[Tensor, "4 vocab"]:
    """What `Draft` asks of a token: if it is a stop, has a line end, has one after a word, and has a word."""
    known = len(text.tokenizer)
    pieces = [text.decode([token]) if token < known else "" for token in range(vocabulary)]
    rows = [
        (token in stop_ids, "\n" in piece, "\n" in piece.lstrip(), bool(piece.strip()))
        for token, piece in enumerate(pieces)
    ]
    return send(np.array(rows).T, device)
