"""Ready metrics for `mechuq.patch`, of the prediction at a prompt's last token.

A token is its id, or its text with any space before it, as in " Paris". A text with no space goes on with the prompt's
last word. With several prompts, give one token for all or a list with one for each.
"""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechuq.engine import Row, forward
from mechuq.engine.model import Model
from mechuq.errors import MechuqError
from mechuq.hooks import mixing
from mechuq.model.checks import require_in_vocabulary

__all__ = ["Metric", "entropy", "kl", "log_probability", "logit_difference", "probability"]
Logits = Float[Tensor, "row vocab"]
Token = str | int | Sequence[str | int]
Measure = Callable[[Float[Tensor, "row last d_model"]], Float[Tensor, "row ..."]]
# Alone, SentencePiece puts a space before a text. After a word, "land" may become part of "island".
_CONTEXTS = ("It is", "It is\n", "It is 0", "It is?")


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
            listed = [listed] * prompts if isinstance(listed, str) or not isinstance(listed, Sized) else listed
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


def _token_id(model: Model, token: Any) -> int:
    if isinstance(token, list) and len(token) == 1:  # a row of `lens.to_tokens`
        [token] = token
    if isinstance(token, Integral):
        require_in_vocabulary(model.lens, [int(token)], "The metric")
        return int(token)
    if not isinstance(token, str):
        raise MechuqError(f"A metric takes one token, as its id or its text, and not {token!r:.60}.")
    encodings = [model.text.encode_after(context, token) for context in _CONTEXTS]
    ids = min((ids for replaced, ids in encodings if not replaced), key=len, default=[])
    if ids == [model.tokenizer.unk_token_id] and token != model.tokenizer.unk_token:
        raise MechuqError(f"{token!r} is not in the model's vocabulary.")
    if len(ids) != 1:
        raise MechuqError(f"{token!r} is {len(ids)} tokens, {model.text.pieces(ids)}, and a metric takes one.")
    return ids[0]


def measures(model: Model, metric: Any, cleans: Sequence[Row]) -> list[Measure]:
    """For each prompt, the metric as a function of final states."""
    if isinstance(metric, Metric):
        with torch.no_grad():
            finals = [output.final for output in forward(model, cleans)] if metric.reads_clean else [None] * len(cleans)
        return [_ready(model, metric, metric.ids(model, index, len(cleans)), own) for index, own in enumerate(finals)]
    functions = metric if isinstance(metric, list | tuple) else [metric] * len(cleans)
    if len(functions) != len(cleans) or not all(map(callable, functions)):
        raise MechuqError("The metric must be one of mechuq.metrics, a function of logits, or one for each prompt.")
    return [_of_each_pass(model, function) for function in functions]


def _ready(model: Model, metric: Metric, ids: Sequence[int], clean: Tensor | None) -> Measure:
    def measure(states: Float[Tensor, "row last d_model"]) -> Float[Tensor, " row"]:
        target = None if clean is None else model.readout(clean[None, -1:].to(states.dtype))[0].detach()
        chunks = states[None, :, -1].split(model.readout_chunk, dim=1)
        return torch.cat([metric.formula(model.readout(chunk)[0], target, *ids) for chunk in chunks])

    return measure


def _of_each_pass(model: Model, metric: Callable[[Tensor], Tensor]) -> Measure:
    def measure(states: Float[Tensor, "row last d_model"]) -> Float[Tensor, "row ..."]:
        chunks = states.split(max(1, model.readout_chunk // states.shape[1]))
        # Cloned, since a metric that only indexes would keep all the logits alive.
        return torch.stack([torch.as_tensor(metric(row[None])).clone() for c in chunks for row in model.readout(c)])

    return measure
