"""Ready metrics for `mechuq.patch`, of the answer that follows a prompt.

An answer is a text with any space before it, as in " Paris"; one token's id; or a set of tokens that are all right. A
text with no space goes on with the prompt's last word. One of several tokens is teacher-forced. With several prompts,
give one answer for all or a list with one for each.
"""

from collections.abc import Callable, Iterable, Sequence, Set, Sized
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechuq.engine import Row, forward
from mechuq.engine.memory import in_groups
from mechuq.engine.model import Model
from mechuq.errors import MechuqError
from mechuq.hooks import mixing
from mechuq.model.checks import require_in_vocabulary

__all__ = ["Metric", "entropy", "kl", "log_probability", "logit_difference", "probability", "probability_difference"]
Logits = Float[Tensor, "row vocab"]
Values = Float[Tensor, " row"]
OneAnswer = str | int | Set[str | int]
Answer = OneAnswer | Sequence[OneAnswer]
States = Float[Tensor, "row last d_model"]
Measure = Callable[[States], Float[Tensor, "row ..."]]
# Alone, SentencePiece puts a space before a text. After a word, "land" may become part of "island".
_CONTEXTS = ("It is", "It is\n", "It is 0", "It is?")


class Target(NamedTuple):
    """A metric's answers to one prompt: the tokens `forced` after it, and then each answer's next token or set."""

    forced: list[int]
    ids: list[int | list[int]]


@dataclass(frozen=True)
class Metric:
    """A `formula` of the logits of many passes, those of the clean pass, and the ids of some `tokens`.

    Of longer answers, the formula sees the first token at which they differ, or a lone answer's last. `with_start`
    joins its value with the log-probability of the tokens before that.
    """

    name: str
    formula: Callable[..., Values]
    tokens: Sequence[Answer] = ()
    reads_clean: bool = False
    with_start: Callable[[Values, Values], Values] | None = None

    def target(self, model: Model, prompt: int, prompts: int) -> Target:
        """For one of so many prompts."""
        answers = [_for_prompt(given, prompt, prompts) for given in self.tokens]
        spelt = [[_alternatives(model, one)] if isinstance(one, Set) else _token_ids(model, one) for one in answers]
        shortest = min(map(len, spelt), default=1)
        at = next((at for at in range(shortest) if any(ids[at] != spelt[0][at] for ids in spelt)), shortest - 1)
        if len({*map(len, spelt)}) > 1 and all(ids[at] == spelt[0][at] for ids in spelt):
            raise MechuqError(f"Of {answers!r:.80}, one is the start of another: give the token that ends it too.")
        return Target(spelt[0][:at] if spelt else [], [ids[at] for ids in spelt])  # type: ignore[arg-type]

    def positions(self, target: Target) -> int:
        """How many last positions it reads."""
        return 1 + len(target.forced) if self.with_start else 1


def logit_difference(right: Answer, wrong: Answer) -> Metric:
    """The logit of one answer minus that of another, at the first token where they differ."""
    return Metric("Logit difference", lambda logits, clean, a, b: _of(logits, a) - _of(logits, b), (right, wrong))


def probability_difference(right: Answer, wrong: Answer) -> Metric:
    """The probability of one answer minus that of another, up to the first token where they differ."""

    def formula(logits: Logits, clean: None, a: int | list[int], b: int | list[int]) -> Values:
        return _log_probability(logits, clean, a).exp() - _log_probability(logits, clean, b).exp()

    return Metric("Probability difference", formula, (right, wrong), with_start=_times_exp)


def log_probability(token: Answer) -> Metric:
    """Of the whole answer, in nats."""
    return Metric("Log-probability", _log_probability, (token,), with_start=torch.add)


def probability(token: Answer) -> Metric:
    """Of the whole answer. It is what ROME's causal tracing measures."""
    return Metric("Probability", lambda *given: _log_probability(*given).exp(), (token,), with_start=_times_exp)


def kl() -> Metric:
    """KL(clean || patched), in nats."""
    return Metric("KL from the clean pass", _divergence, reads_clean=True)


def entropy() -> Metric:
    """Of the next token's distribution, in nats."""
    return Metric("Entropy", lambda logits, clean: mixing.entropy(logits.log_softmax(-1)))


def _divergence(logits: Logits, clean: Logits) -> Values:
    target = clean.log_softmax(-1)
    return (target.exp() * (target - logits.log_softmax(-1))).sum(-1)


def _of(logits: Logits, ids: int | list[int]) -> Values:
    """A set counts as one token with the probability of them all."""
    return logits[:, ids].logsumexp(-1) if isinstance(ids, list) else logits[:, ids]


def _log_probability(logits: Logits, clean: None, ids: int | list[int]) -> Values:
    return _of(logits.log_softmax(-1), ids)


def _times_exp(values: Values, log_probs: Values) -> Values:
    return values * log_probs.exp()


def _for_prompt(given: Any, prompt: int, prompts: int) -> Any:
    listed = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(listed, str | Set) or not isinstance(listed, Sized):
        return listed
    if len(listed) != prompts:
        raise MechuqError(
            f"The metric has {len(listed)} tokens for {prompts} prompts. Several right tokens are a set, in braces."
        )
    return listed[prompt]  # type: ignore[index]


def _alternatives(model: Model, tokens: Set[Any]) -> list[int]:
    spelt = {token: _token_ids(model, token) for token in tokens}
    if not spelt or (long := sorted(repr(token) for token, ids in spelt.items() if len(ids) > 1)):
        raise MechuqError("A set of answers holds single tokens" + (f", unlike {long[0]}." if spelt else ", not none."))
    return sorted({ids[0] for ids in spelt.values()})


def _token_ids(model: Model, token: Any) -> list[int]:
    if isinstance(token, list) and len(token) == 1:  # a row of `lens.to_tokens`
        [token] = token
    if isinstance(token, Integral):
        require_in_vocabulary(model.lens, [int(token)], "The metric")
        return [int(token)]
    if not isinstance(token, str):
        raise MechuqError(f"A metric takes a text, one token's id, or a set of tokens, and not {token!r:.60}.")
    encodings = [model.text.encode_after(context, token) for context in _CONTEXTS]
    ids = min((ids for replaced, ids in encodings if not replaced), key=len, default=[])
    if not ids or (model.tokenizer.unk_token_id in ids and token != model.tokenizer.unk_token):
        raise MechuqError(f"{token!r} is not in the model's vocabulary.")
    return ids


def measures(model: Model, metric: Any, cleans: Sequence[Row]) -> list[Measure]:
    """For each prompt, the metric as a function of final states."""
    if isinstance(metric, Metric):
        with torch.no_grad():
            finals = [output.final for output in forward(model, cleans)] if metric.reads_clean else [None] * len(cleans)
        targets = [metric.target(model, index, len(cleans)) for index in range(len(cleans))]
        return [_Ready(model, metric, target, final) for target, final in zip(targets, finals, strict=True)]
    functions = metric if isinstance(metric, list | tuple) else [metric] * len(cleans)
    if len(functions) != len(cleans) or not all(map(callable, functions)):
        raise MechuqError("The metric must be one of mechuq.metrics, a function of logits, or one for each prompt.")
    return [_of_each_pass(model, function) for function in functions]


def measured(each: Sequence[Measure], states: Sequence[States]) -> list[Float[Tensor, "row ..."]]:
    """Each measure of its own states. Ready metrics share their readings of the unembedding."""
    ready = [one for one in each if isinstance(one, _Ready)]
    if not ready or len(ready) < len(each):
        return [measure(own) for measure, own in zip(each, states, strict=True)]
    model, values = ready[0].model, []
    for some in in_groups(zip(ready, states, strict=True), lambda pair: len(pair[1]), model.readout_chunk):
        lasts = [own[:, -1] for _, own in some]
        logits = model.readout(torch.cat(lasts)[None])[0].split([*map(len, lasts)])
        values += [measure.of([part], own) for (measure, own), part in zip(some, logits, strict=True)]
    return values


@dataclass(frozen=True, eq=False)
class _Ready:
    """The measure of a `Metric` for one prompt."""

    model: Model
    metric: Metric
    target: Target
    clean: Float[Tensor, "last d_model"] | None

    def __call__(self, states: States) -> Values:
        chunks = states[None, :, -1].split(self.model.readout_chunk, dim=1)
        return self.of((self.model.readout(chunk)[0] for chunk in chunks), states)

    def of(self, last_logits: Iterable[Logits], states: States) -> Values:
        model, metric, (forced, ids) = self.model, self.metric, self.target
        clean = None if self.clean is None else model.readout(self.clean[None, -1:].to(states.dtype))[0].detach()
        values = torch.cat([metric.formula(logits, clean, *ids) for logits in last_logits])
        if not (forced and metric.with_start):
            return values
        start = model.log_probs(states[:, -1 - len(forced) : -1], torch.tensor(forced))
        return metric.with_start(values, start.sum(-1).to(values.device))


def _of_each_pass(model: Model, metric: Callable[[Tensor], Tensor]) -> Measure:
    def measure(states: States) -> Float[Tensor, "row ..."]:
        chunks = states.split(max(1, model.readout_chunk // states.shape[1]))
        # Cloned, since a metric that only indexes would keep all the logits alive.
        return torch.stack([torch.as_tensor(metric(row[None])).clone() for c in chunks for row in model.readout(c)])

    return measure
