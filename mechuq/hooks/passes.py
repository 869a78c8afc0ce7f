"""Where a hook's pass lies in its sequence, and which of its tokens are pads. TransformerLens tells a hook neither."""

from traceback import walk_stack

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from mechuq.errors import MechuqError

Mask = Int[Tensor, "batch pos"]
Indices = Int[np.ndarray, " count"]


def is_generating() -> bool:
    """Whether the pass under way was started by a `generate` of TransformerLens or Hugging Face, so more may follow."""
    return any(frame.f_code.co_name in ("generate", "generate_stream") for frame, _ in walk_stack(None))


class PassCounter:
    """Follows `generate`, which reads the whole prompt and then one token a pass."""

    def __init__(self) -> None:
        self.read = 0
        self.prompt = 0  # the length of the last pass over several tokens

    def start(self, count: int) -> int:
        """The position at which a pass over `count` tokens starts. One of several tokens starts a new prompt."""
        start = self.read if count == 1 else 0
        self.read, self.prompt = start + count, self.prompt if count == 1 else count
        return start

    def is_generated(self, count: int) -> bool:
        """Whether the next pass is one token that follows a pass over several."""
        self.start(count)
        return count == 1 and self.prompt > 0


class Padding:
    """The pads of a batch of prompts, on either side. Tokens past the end of the mask are real."""

    def __init__(self, attention_mask: Mask | None) -> None:
        self.mask = None if attention_mask is None else np.atleast_2d(torch.as_tensor(attention_mask).bool().cpu())
        if self.mask is not None and (self.mask.ndim != 2 or not self.mask.any(-1).all()):
            raise MechuqError("An attention mask is [batch, position], with 1 for a token, and a token in every row.")

    def tokens(self, rows: int, count: int) -> list[Indices]:
        """For each row of a pass over `count` positions, those that hold a token."""
        if self.mask is None or count == 1:
            return [np.arange(count)] * rows
        if count < (width := self.mask.shape[1]):
            raise MechuqError(f"The attention mask has {width} positions, but the pass has {count}.")
        return [np.concatenate([np.flatnonzero(row), np.arange(width, count)]) for row in self._for(rows)]

    def positions(self, rows: int, count: int) -> Int[np.ndarray, "row count"]:
        """In a sequence of `count` columns, each token's position in its own row, and -1 for a pad."""
        is_real = np.ones((rows, count), dtype=bool)
        if self.mask is not None:
            is_real[:, : self.mask.shape[1]] = self._for(rows)[:, :count]
        return np.where(is_real, is_real.cumsum(1) - 1, -1)

    def pads(self, rows: int) -> list[int]:
        return [0] * rows if self.mask is None else (~self._for(rows)).sum(-1).tolist()

    def _for(self, rows: int) -> np.ndarray:
        """`generate` repeats each prompt for its beams or samples."""
        assert self.mask is not None
        if rows % len(self.mask):
            raise MechuqError(f"The attention mask has {len(self.mask)} rows, but the pass has {rows}.")
        return self.mask.repeat(rows // len(self.mask), axis=0)
