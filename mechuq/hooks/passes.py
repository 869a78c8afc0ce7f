"""Where a hook's pass lies in its sequence, which TransformerLens does not tell a hook."""

from jaxtyping import Int
from torch import Tensor


class PassCounter:
    """Follows `generate`, which reads the whole prompt and then one token a pass."""

    def __init__(self) -> None:
        self.read = 0

    def start(self, count: int) -> int:
        """The position at which a pass over `count` tokens starts. One of several tokens starts a new prompt."""
        start = self.read if count == 1 else 0
        self.read = start + count
        return start


def leading_pads(attention_mask: Int[Tensor, "batch pos"] | None, rows: int) -> list[int]:
    """How many pads come before each row's first token."""
    return [0] * rows if attention_mask is None else attention_mask.int().argmax(-1).expand(rows).tolist()
