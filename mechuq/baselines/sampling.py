"""Sampled answers, and the scores that need nothing more: length-normalised entropy and EigenScore."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq import hooks
from mechuq.model import Answer, Decoding, Model, Prompt, generation
from mechuq.model.generation import Prefill
from mechuq.model.prefix import common_length

_RIDGE = 1e-3


@dataclass(frozen=True)
class Sample:
    """A sampled answer.

    Attributes:
        text: The answer.
        ids: Its tokens, without the stop token.
        log_probs: Theirs, from the raw logits. For an empty answer, those of the choices that made it empty.
        state: The middle layer's `resid_post` at its last token before the stop or line end. Zero if there is none.
    """

    text: str
    ids: Int[Tensor, " token"]
    log_probs: Float[Tensor, " token"]
    state: Float[Tensor, " d_model"]


def draw_samples(
    model: Model, start: Prefill, decoding: Decoding, seed: int, count: int = 10, temperature: float = 1.0
) -> list[Sample]:
    """Sample from the whole vocabulary, in one batch that shares the prompt's keys and values."""
    generator = torch.Generator().manual_seed(seed)
    seen: dict[str, Tensor] = {}
    # Of every token, since a stop text is known only some tokens after the answer's last. The first is for no token.
    states = [[torch.zeros(model.d_model)] for _ in range(count)]

    def choose(ids: Tensor, logits: Float[Tensor, "row vocab"]) -> Int[Tensor, " row"]:
        # One uniform number a row, drawn on the CPU, gives the same samples on every device.
        cumulative = (logits / temperature).softmax(-1).cumsum(-1)
        uniform = torch.rand(len(logits), 1, generator=generator).to(logits.device)
        return torch.searchsorted(cumulative, uniform * cumulative[:, -1:])[:, 0].clamp_max(logits.shape[1] - 1)

    def keep_states(rows: list[int]) -> None:
        for row, state in zip(rows, seen.popitem()[1][:, -1], strict=True):
            states[row].append(state)

    record = hooks.record(seen, [_middle_layer(model)], ["resid_post"], positions=slice(-1, None))
    written = generation.write(model, start, decoding, choose, count, record, keep_states)
    return [
        Sample(answer.text, answer.ids, log_probs[: len(answer.ids) or None], _last_state(read, answer))
        for (answer, log_probs), read in zip(written, states, strict=True)
    ]


def _last_state(states: list[Tensor], answer: Answer) -> Float[Tensor, " d_model"]:
    """A last token that also ends the line is never read, so the one before it stands in."""
    index = min(len(answer.ids), len(states) - 1) if len(answer.ids) else -1
    return states[index].float().cpu()


@torch.no_grad()
def read_sample(model: Model, start: Prefill, prompt: Prompt, answer: Answer) -> Sample:
    """A sample that another system drew, teacher-forced. An empty one has the chance that the model stops at once."""
    if not len(answer.ids):
        stopping = model.readout(start.state)[0, 0].log_softmax(-1)[sorted(model.stop_ids)].logsumexp(0, keepdim=True)
        return Sample(answer.text, answer.ids, stopping.cpu(), torch.zeros(model.d_model))
    reading = generation.read(model, prompt.ids, answer.ids, start.past.first(common_length(start.ids, prompt.ids)))
    return Sample(answer.text, answer.ids, reading.log_probs, reading.states[-1, _middle_layer(model)].float().cpu())


def _middle_layer(model: Model) -> int:
    return (model.n_layers - 1) // 2


def ln_entropy(log_probs: Sequence[Float[Tensor, " token"]]) -> float:
    """Minus the mean over samples of their mean token log-probability."""
    return -torch.stack([sample.mean() for sample in log_probs]).mean().item()


def log_volume(rows: Float[Tensor, "row d_model"]) -> float:
    """The mean log eigenvalue of `Z Z^T + 0.001 I`, where each row of Z is centred over its features.

    This is EigenScore for a row per sample, and LLM-Check's hidden score for a row per token.
    """
    centred = rows.double() - rows.double().mean(-1, keepdim=True)
    count, width = centred.shape
    # The smaller Gram matrix has the same eigenvalues but for zeros.
    gram = centred @ centred.T if count <= width else centred.T @ centred
    gram.diagonal().add_(_RIDGE)
    log_determinant = 2 * torch.linalg.cholesky(gram).diagonal().log().sum().item()
    return (log_determinant + (count - len(gram)) * math.log(_RIDGE)) / count
