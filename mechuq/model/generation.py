"""Writing answers, greedily or by sampling, and reading the model's own view of one."""

from collections.abc import Callable, Iterator, Sequence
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
from mechuq.text.stopping import Answer, Decoding, Draft

Choose = Callable[[Int[Tensor, "row pos"], Float[Tensor, "row vocab"]], Int[Tensor, " row"]]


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
    """The likeliest tokens under the checkpoint's repetition penalty, as in Hugging Face's greedy `generate`."""
    return write(model, start, decoding, likeliest(model), hooks=hooks)[0][0]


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
    return [answer for answer, _ in write(model, together, decoding, likeliest(model), len(starts))]


def likeliest(model: Model) -> Choose:
    penalty = RepetitionPenaltyLogitsProcessor(float(getattr(model.generation_config, "repetition_penalty", 1) or 1))
    return lambda ids, logits: penalty(ids, logits).argmax(-1)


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
    drafts = [Draft(model.text, model.stop_ids, decoding) for _ in range(count)]
    for rows in steps(model, start, drafts, choose, hooks):
        after_pass(rows)
    return [(draft.answer(), torch.tensor(draft.log_probs)) for draft in drafts]


@torch.no_grad()
def steps(
    model: Model, start: Prefill, drafts: Sequence[Draft], choose: Choose, hooks: Sequence[Hook] = ()
) -> Iterator[list[int]]:
    """Add a token to each open draft and read it, until all have ended. Yields the rows of each pass."""
    active, ids = list(range(len(drafts))), start.ids.expand(len(drafts), -1)
    state, past = start.state, start.past
    for _ in range(min(drafts[0].decoding.max_new_tokens, model.window - ids.shape[1])):
        logits = model.readout(state)[:, 0].expand(len(active), -1)
        tokens = choose(ids.to(logits.device), logits)
        chosen = logits.log_softmax(-1).gather(-1, tokens[:, None])[:, 0]
        tokens, chosen = torch.stack([tokens.float(), chosen]).cpu()  # the step's one wait for a GPU
        if chosen.isnan().any():
            raise MechuqError(f"The model's logits are not finite in {model.dtype}: try a wider dtype.")
        tokens = tokens.long()
        for row, token, log_prob in zip(active, tokens.tolist(), chosen.tolist(), strict=True):
            drafts[row].add(token, log_prob)
        if not (going := [index for index, row in enumerate(active) if not drafts[row].ended]):
            break
        active, ids = [active[index] for index in going], torch.cat([ids, tokens[:, None]], dim=1)[going]
        state, past = model.advance(ids, hooks, past if len(going) == len(tokens) else past.rows(going), last=1)
        yield active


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
