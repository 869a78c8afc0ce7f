"""Methods that read the answer again with parts of the model removed: MC dropout, and each head in turn."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq.engine import Prefill, Row, forward
from mechuq.engine.case import Case, Need
from mechuq.engine.model import Model
from mechuq.engine.reading import shares_prefixes
from mechuq.engine.session import Session
from mechuq.errors import MechuqError, require_choice
from mechuq.explaining.ablation import Ablator
from mechuq.hooks import MEASURES, MODULES, Edit
from mechuq.hooks.mixing import ensemble_measures
from mechuq.methods.likelihood import or_uniform
from mechuq.methods.registry import Signals, built_in

SPANS = ("answer", "query", "prompt")
_MASK_BYTES = 2**28  # of the masks of one batch, which are drawn on the CPU


class Dropped(NamedTuple):
    """An answer to read with dropout from position `first` on."""

    start: Prefill
    answer: Int[Tensor, " token"]
    first: int
    seed: int


@torch.no_grad()
def dropout_measures(
    model: Model, answers: Sequence[Dropped], rate: float, samples: int
) -> Sequence[Float[Tensor, "token 4"]]:
    """FLUE's four token measures over teacher-forced passes.

    Llama-like models have no dropout of their own, so it is put on every attention and MLP output.
    """
    rows, shares = [], shares_prefixes(model)
    for start, answer, first, seed in (one for one in answers if len(one.answer)):
        ids, past = torch.cat([start.ids, answer[:-1]]), start.past.first(first if shares else 0)
        dropped = Edit.dropout(rate, range(model.n_layers), range(first, len(ids)), model.d_model, samples, seed)
        row = partial(Row, ids[past.length :], past, last=len(answer), prompt_length=len(start.ids))
        rows += [row(edits=edits) for edits in dropped]
    if not rows:
        return [torch.zeros(0, len(MEASURES)) for _ in answers]
    finals, step = [output.final for output in forward(model, rows)], max(1, model.readout_chunk // samples)
    states = torch.stack([torch.cat(finals[sample::samples]) for sample in range(samples)], dim=1)
    chunks = zip(states.split(step), torch.cat([one.answer for one in answers]).split(step), strict=True)
    found = torch.cat([ensemble_measures(model.readout(some).log_softmax(-1), tokens) for some, tokens in chunks])
    return found.cpu().split([len(one.answer) for one in answers])


def _check_dropout(session: Session, rate: float, samples: int, span: str) -> None:
    require_choice("dropout span", span, SPANS)
    if not 0 <= rate < 1 or samples < 1:
        raise MechuqError(f"MC dropout needs 0 <= rate < 1 and samples >= 1, not {rate} and {samples}.")


@built_in(prepare=_check_dropout)
def mc_dropout(case: Case, rate: float = 0.1, samples: int = 10, span: str = "answer") -> Signals:
    """MC dropout: the entropy of the mean prediction under dropout. It reads the answer ten more times.

    It drops a `rate` of the attention and MLP outputs. `span` is the positions that predict an `answer` token, or all
    from the `query` on, or the whole `prompt`.
    """

    def dropped(one: Case) -> Dropped:
        first = {"answer": len(one.prompt.ids) - 1, "query": one.prompt.query_start, "prompt": 0}[span]
        return Dropped(one.prefill, one.answer.ids, first, one.seed("dropout"))

    need = Need(
        ("dropout", rate, samples, span),
        lambda cases: dropout_measures(case.model, [*map(dropped, cases)], rate, samples),
        after=["prefill", "answer"],
        size=lambda one: samples * (len(one.ids) - dropped(one).first),
        most=_MASK_BYTES / (len(MODULES) * case.model.n_layers * case.model.d_model),
    )
    values = case.get(need)
    total = values[:, MEASURES.index("total_entropy")]
    return Signals(or_uniform(case, total).mean().item(), arrays={"tokens": total, "measures": values})


def _check_tokens(session: Session, tokens: int) -> None:
    if tokens < 1:
        raise MechuqError(f"Head ablation needs at least one token of the answer, so tokens cannot be {tokens}.")


@built_in(probe="linear", prepare=_check_tokens)
def head_ablation(case: Case, tokens: int = 8) -> Signals:
    """A probe on the drop in the first `tokens`' log-probability without each head. It reads them once a head."""
    drops = torch.zeros(case.model.n_layers, case.model.lens.cfg.n_heads)
    if not (layers := case.model.layers_with("z")):
        raise MechuqError(f"{case.method} ablates attention heads, which {case.model.name} does not show.")
    if len(ids := case.answer.ids[:tokens]):  # a hybrid's layers without heads stay at zero
        drops[layers] = -Ablator(case.model, case.prompt.ids, ids).by_head()[layers].mean(-1)
    return Signals(features=drops.flatten(), arrays={"head_effects": drops})
