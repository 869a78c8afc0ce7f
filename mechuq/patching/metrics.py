"""Ready metrics for `mechuq.patch`, of the prediction at a prompt's last token.

A token is its id, or its text with any space before it, as in " Paris". With several prompts, give one for all or a
list with one for each.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from jaxtyping import Float
from torch import Tensor

from mechuq.errors import MechuqError
from mechuq.hooks import mixing
from mechuq.model.checks import require_in_vocabulary
from mechuq.model.model import Model

__all__ = ["Metric", "entropy", "kl", "log_probability", "logit_difference", "probability"]
Logits = Float[Tensor, "row vocab"]
Token = str | int | Sequence[str | int]


@dataclass(frozen=True)
class Metric:
    """A `formula` of the logits of many passes, those of the clean pass, and the ids of some `tokens`."""

    name: str
    formula: Callable[..., Float[Tensor, " row"]]
    tokens: Sequence[Token] = ()
    reads_clean: bool = False

    def ids(self, model: Model, prompt: int, prompts: int) -> list[int]:
        """Those of its tokens, for one of so many prompts."""
        chosen = []
        for given in self.tokens:
            listed: Any = given.tolist() if hasattr(given, "tolist") else given
            listed = [listed] * prompts if isinstance(listed, str | Integral) else listed
            if len(listed) != prompts:
                raise MechuqError(f"The metric has {len(listed)} tokens for {prompts} prompts.")
            chosen.append(_token_id(model, listed[prompt]))
        return chosen


def logit_difference(right: Token, wrong: Token) -> Metric:
    """The logit of one token minus that of another."""
    return Metric("Logit difference", lambda logits, clean, a, b: logits[:, a] - logits[:, b], (right, wrong))


def log_probability(token: Token) -> Metric:
    """In nats."""
    return Metric("Log-probability", lambda logits, clean, one: logits.log_softmax(-1)[:, one], (token,))


def probability(token: Token) -> Metric:
    """What ROME's causal tracing measures."""
    return Metric("Probability", lambda logits, clean, one: logits.softmax(-1)[:, one], (token,))


def kl() -> Metric:
    """KL(clean || patched), in nats."""
    return Metric("KL from the clean pass", _divergence, reads_clean=True)


def entropy() -> Metric:
    """Of the next token's distribution, in nats."""
    return Metric("Entropy", lambda logits, clean: mixing.entropy(logits.log_softmax(-1)))


def _divergence(logits: Logits, clean: Logits) -> Float[Tensor, " row"]:
    target = clean.log_softmax(-1)
    return (target.exp() * (target - logits.log_softmax(-1))).sum(-1)


def _token_id(model: Model, token: str | int) -> int:
    if isinstance(token, str):
        dropped, ids = model.text.encode_after("It is", token)
        ids = model.text.encode(token)[0] if dropped else ids
        if len(ids) != 1:
            raise MechuqError(f"{token!r} is {len(ids)} tokens, {model.text.pieces(ids)}, and a metric takes one.")
        return ids[0]
    require_in_vocabulary(model.lens, [token], "The metric")
    return token
