"""Writing answers, greedily or by sampling, and reading the model's own view of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor

from mechuq import hooks as hook_library
from mechuq.errors import MechuqError
from mechuq.hooks import Hook, hook_name
from mechuq.hooks.mixing import entropy
from mechuq.model.model import NO_PAST, Model
from mechuq.model.past import Past
from mechuq.model.prefix import common_length

Choose = Callable[[Int[Tensor, "row pos"], Float[Tensor, "row vocab"]], Int[Tensor, " row"]]


@dataclass(frozen=True)
class Decoding:
    """An answer ends at a stop token, after `max_new_tokens`, or at a line end unless `multiline`."""

    max_new_tokens: int = 32
    multiline: bool = False

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise MechuqError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}.")


@dataclass(frozen=True)
class Answer:
    """An answer's text, and the ids that are scored. The stop token is not among them; a blank answer has none."""

    text: str
    ids: Int[Tensor, " token"]
    truncated: bool = False


@dataclass(frozen=True)
class Prefill:
    """A prompt that the model has read, from which any number of answers can start.

    Attributes:
        activations: Those that were asked for, by hook name. They leave out the `skipped` tokens of a cached prefix.
    """

    ids: Int[Tensor, "*row pos"]
    state: Float[Tensor, "row 1 d_model"]
    past: Past
    activations: dict[str, Tensor] = field(default_factory=dict)
    skipped: int = 0


@dataclass(frozen=True)
class Reading:
    """A teacher-forced pass over an answer. State t predicts token t, and the last one follows the answer."""

    log_probs: Float[Tensor, " token"]
    entropy: Float[Tensor, " token"]
    states: Float[Tensor, "token+1 layer d_model"]
    activations: dict[str, Float[Tensor, "1 token+1 ..."]] = field(default_factory=dict)


@torch.no_grad()
def prefill(
    model: Model, ids: Int[Tensor, " pos"], past: Past = NO_PAST, hooks: Sequence[Hook] = (), sites: Sequence[str] = ()
) -> Prefill:
    """Read a prompt, keeping every layer's activations at `sites`."""
    model.require_fit(len(ids))
    seen: dict[str, Tensor] = {}
    past, record = past.first(len(ids) - 1), hook_library.record(seen, range(model.n_layers), sites)
    return Prefill(ids, *model.advance(ids, [*hooks, *record], past, last=1), seen, past.length)


def given_answer(model: Model, text: str) -> Answer:
    """An answer that another system wrote."""
    return Answer(text.strip(), torch.tensor(model.text.encode_answer(text), dtype=torch.long))


def greedy(model: Model, start: Prefill, decoding: Decoding, hooks: Sequence[Hook] = ()) -> Answer:
    """The answer of Hugging Face's `generate(do_sample=False)`, which keeps a checkpoint's repetition penalty."""
    return write(model, start, decoding, _likeliest(model), hooks=hooks)[0][0]


def greedy_batch(model: Model, starts: Sequence[Prefill], decoding: Decoding) -> list[Answer]:
    """The `greedy` answer to each prompt. On the fused path, one pass writes a token of them all."""
    length = max(len(start.ids) for start in starts)
    if len(starts) == 1 or not model.takes_fused_path() or length + decoding.max_new_tokens > model.window:
        return [greedy(model, start, decoding) for start in starts]
    common = min(common_length(starts[0].ids, start.ids) for start in starts)
    # Only the repetition penalty reads these ids, and a prompt's own first token adds nothing to it.
    ids = torch.stack([torch.cat([start.ids[:1].expand(length - len(start.ids)), start.ids]) for start in starts])
    past = Past.stack([start.past for start in starts], common)
    together = Prefill(ids, torch.cat([start.state for start in starts]), past)
    return [answer for answer, _ in write(model, together, decoding, _likeliest(model), len(starts))]


def _likeliest(model: Model) -> Choose:
    penalty = RepetitionPenaltyLogitsProcessor(float(getattr(model.generation_config, "repetition_penalty", 1) or 1))
    return lambda ids, logits: penalty(ids, logits).argmax(-1)


@torch.no_grad()
def write(
    model: Model,
    start: Prefill,
    decoding: Decoding,
    choose: Choose,
    count: int = 1,
    hooks: Sequence[Hook] = (),
    after_pass: Callable[[list[int]], None] = lambda rows: None,
) -> list[tuple[Answer, Float[Tensor, " chosen"]]]:
    """Write `count` answers in one batch, each with the log-probabilities of all its choices, the stop included.

    A row leaves the batch when it ends, so `after_pass` is told which rows the hooks have just seen.
    """
    written: list[list[int]] = [[] for _ in range(count)]
    log_probs: list[list[float]] = [[] for _ in range(count)]
    ended = [False] * count
    active, ids = list(range(count)), start.ids.expand(count, -1)
    state, past = start.state, start.past
    for _ in range(min(decoding.max_new_tokens, model.window - ids.shape[1])):
        logits = model.readout(state)[:, 0].expand(len(active), -1)
        tokens = choose(ids.to(logits.device), logits)
        chosen = logits.log_softmax(-1).gather(-1, tokens[:, None])[:, 0]
        tokens, chosen = torch.stack([tokens.float(), chosen]).cpu()  # the step's one wait for a GPU
        if chosen.isnan().any():
            raise MechuqError(f"The model's logits are not finite in {model.dtype}: try a wider dtype.")
        tokens = tokens.long()
        going = []
        for index, (row, token, log_prob) in enumerate(zip(active, tokens.tolist(), chosen.tolist(), strict=True)):
            log_probs[row].append(log_prob)
            kept, ended[row] = _judge(model, token, decoding)
            written[row] += [token] * kept
            going += [index] * (not ended[row])
        if not going:
            break
        active, ids = [active[index] for index in going], torch.cat([ids, tokens[:, None]], dim=1)[going]
        state, past = model.advance(ids, hooks, past if len(going) == len(tokens) else past.rows(going), last=1)
        after_pass(active)
    return [
        (_answer(model, written[row], decoding, not ended[row]), torch.tensor(log_probs[row])) for row in range(count)
    ]


def _judge(model: Model, token: int, decoding: Decoding) -> tuple[bool, bool]:
    """Whether a token is part of the answer, and whether it ends it. One like ".\\n" does both."""
    if token in model.stop_ids:
        return False, True
    before, line_end, _ = model.text.decode([token]).partition("\n")
    return (bool(before.strip()), True) if line_end and not decoding.multiline else (True, False)


def _answer(model: Model, ids: list[int], decoding: Decoding, truncated: bool) -> Answer:
    text = model.text.decode(ids)
    text = (text if decoding.multiline else text.partition("\n")[0]).strip()
    return Answer(text, torch.tensor(ids if text else [], dtype=torch.long), truncated)


@torch.no_grad()
def read(
    model: Model,
    prompt_ids: Int[Tensor, " pos"],
    answer_ids: Int[Tensor, " token"],
    past: Past = NO_PAST,
    sites: Sequence[str] = (),
) -> Reading:
    seen: dict[str, Tensor] = {}
    count, layers = len(answer_ids) + 1, range(model.n_layers)
    record = hook_library.record(seen, layers, ["resid_post", *sites], positions=slice(-count, None))
    final = model.states(torch.cat([prompt_ids, answer_ids]), record, past.first(len(prompt_ids) - 1), last=count)
    log_probs, entropies = [torch.zeros(0)], [torch.zeros(0)]
    for first in range(0, len(answer_ids), model.readout_chunk):
        tokens = answer_ids[first : first + model.readout_chunk]
        every = model.readout(final[:, first : first + len(tokens)])[0].log_softmax(-1)
        log_probs.append(every.gather(-1, tokens[:, None].to(every.device))[:, 0].cpu())
        entropies.append(entropy(every).cpu())
    states = torch.stack([seen[hook_name("resid_post", layer)][0].to(final.device) for layer in layers], dim=1)
    kept = {name: seen[name] for layer in layers for name in (hook_name(site, layer) for site in sites)}
    return Reading(torch.cat(log_probs), torch.cat(entropies), states, kept)
