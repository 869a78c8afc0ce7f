"""Clean and corrupted prompts as passes: read from a table, paired token by token, and measured under edits."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq import metrics
from mechuq.data.pairs import read_pair_columns
from mechuq.engine import Row, forward
from mechuq.engine.model import Model, as_model
from mechuq.errors import MechuqError
from mechuq.hooks import Edit
from mechuq.metrics import Metric
from mechuq.model.lens import Lens
from mechuq.model.precision import in_float32
from mechuq.patching.corruption import corrupted
from mechuq.patching.prompts import Tokens, tokenised

Positions = Int[np.ndarray, " pos"]


@dataclass(frozen=True, eq=False)
class Pair:
    """A prompt's passes. Each reads its prompt, and then those tokens of a longer answer that the metric forces.

    Attributes:
        prompt: The clean prompt.
        clean: Its pass.
        others: The corrupted pass, under each draw of noise.
        in_corrupt: If their lengths differ, each clean position's counterpart in the corrupted pass.
        in_clean: The reverse.
    """

    prompt: Tokens
    clean: Row
    others: Sequence[Row] = ()
    in_corrupt: Positions | None = None
    in_clean: Positions | None = None

    def by_token(self, of_prompt: Positions, is_clean: bool = True) -> Positions:
        """From a value for each token of the prompt to one for each of a pass. Forced tokens take the last one's."""
        of_clean = np.pad(of_prompt, (0, self.clean.count - len(of_prompt)), mode="edge")
        return of_clean if is_clean or self.in_clean is None else of_clean[self.in_clean]


class Pairs(NamedTuple):
    """The arguments of `patch` and `circuit` that follow the model."""

    clean: list[str]
    corrupt: list[str]
    metric: Metric


def read_pairs(source: Any, columns: dict[str, str] | None = None) -> Pairs:
    """Read a table of clean and corrupted prompts, such as EAP-IG's: `mechuq.patch(model, *read_pairs("ioi.csv"))`.

    The metric is the logit difference of the right and wrong answers, which are texts, ids, or lists of ids that are
    all right. If you name only the right ones, it is their log-probability. Otherwise it is the KL divergence.

    Args:
        source: A file, a DataFrame or a list of dicts.
        columns: The names of "clean", "corrupt", "right" and "wrong", where they are not the usual ones.
    """
    found = read_pair_columns(source, columns or {})
    if "wrong" in found:
        metric = metrics.logit_difference(found["right"], found["wrong"])
    else:
        metric = metrics.log_probability(found["right"]) if "right" in found else metrics.kl()
    return Pairs(found["clean"], found["corrupt"], metric)


def paired(
    model: Model, clean: Any, corrupt: Any, metric: Any, last: int | None = None, prepend_bos: bool | None = None
) -> list[Pair]:
    """From the arguments of `patch`. A function of logits gets the `last` positions, or else all."""
    prompts = tokenised(model, clean, "clean", prepend_bos)
    others = [(one, []) for one in prompts] if corrupt is None else corrupted(model, prompts, corrupt, prepend_bos)
    pairs = []
    for index, (prompt, (other, rows)) in enumerate(zip(prompts, others, strict=True)):
        forced, measured = list[int](), last
        if isinstance(metric, Metric):
            target = metric.target(model, index, len(prompts))
            forced, measured = target.forced, max(last or 1, metric.positions(target))
        own, *rows = (_followed_by(row, forced, measured) for row in [Row(prompt.ids), *rows])
        which = f" of pair {index + 1}" if len(prompts) > 1 else ""
        pairs.append(Pair(prompt, own, rows, *_counterparts(prompt, other, len(forced), which)))
    return pairs


@torch.no_grad()
def measure(
    model: Model | Lens,
    prompts: Any,
    metric: Any,
    edits: Edit | Iterable[Edit] | Iterable[Iterable[Edit]] = (),
    *,
    last: int | None = None,
    prepend_bos: bool | None = None,
    float32: bool = True,
) -> Float[Tensor, "prompt ..."]:
    """The metric of each prompt, under the `edits` or under a list of them for each prompt.

    The KL divergence is from the pass without those edits. The other arguments are those of `patch`.
    """
    wrapped = as_model(model)
    rows = [pair.clean for pair in paired(wrapped, prompts, None, metric, last, prepend_bos)]
    edited = [_edited(wrapped, *pair) for pair in zip(rows, _by_prompt(edits, len(rows)), strict=True)]
    with in_float32(wrapped.lens) if float32 else nullcontext():
        finals = [output.final[None] for output in forward(wrapped, edited)]
        values = metrics.measured(metrics.measures(wrapped, metric, rows), finals)
    require_one_shape(values)
    return torch.cat(values).float().cpu()


def require_one_shape(values: Sequence[Tensor]) -> None:
    if len({value.shape for value in values}) > 1:
        raise MechuqError("The metric has another shape for each prompt: make it one number, or give `last`.")


def _by_prompt(edits: Any, prompts: int) -> list[list[Edit]]:
    listed = [edits] if isinstance(edits, Edit) else list(edits)
    if all(isinstance(one, Edit) for one in listed):
        return [listed] * prompts
    lists = [list(one) if isinstance(one, Iterable) else [None] for one in listed]
    if len(lists) != prompts or not all(isinstance(edit, Edit) for own in lists for edit in own):
        raise MechuqError(f"Give a list of edits for all prompts, or such a list for each of the {prompts}.")
    return lists  # type: ignore[return-value]


def _edited(model: Model, row: Row, edits: Sequence[Edit]) -> Row:
    edited = replace(row, edits=[*map(model.require_editable, edits)])
    for edit in edited.placed_edits:
        edit.require_within(row.count)
    return edited


def _followed_by(row: Row, forced: Sequence[int], last: int | None) -> Row:
    ids = torch.cat([row.ids, row.ids.new_tensor(forced)])
    if not 0 < (last := len(ids) if last is None else last) <= len(ids):
        raise MechuqError(f"Cannot measure the last {last} positions of {len(ids)} tokens.")
    return replace(row, ids=ids, last=last, prompt_length=row.count)


def _counterparts(clean: Tokens, other: Tokens, forced: int, which: str) -> tuple[Positions, ...]:
    """Each one's positions in the other, unless all are the same. Only a span of both may differ in length."""
    spans = [(clean.spans[name], other.spans[name]) for name in clean.spans if name in other.spans]
    lengths = len(clean.ids), len(other.ids)
    if lengths[0] == lengths[1] and all(len(own) == len(theirs) for own, theirs in spans):
        return ()
    ends = {(own.start, theirs.start) for own, theirs in spans} | {(own.stop, theirs.stop) for own, theirs in spans}
    cuts = sorted({(0, 0), *ends, lengths, (lengths[0] + forced, lengths[1] + forced)})
    parts = [(range(start[0], stop[0]), range(start[1], stop[1])) for start, stop in pairwise(cuts)]
    for own, theirs in parts:
        is_marked = own and theirs and any(own.start in span and own[-1] in span for span, _ in spans)
        if len(own) != len(theirs) and not is_marked:
            raise MechuqError(
                f"The corrupted sequence{which} has {lengths[1]} tokens and the clean one {lengths[0]}: they must "
                "match, but for spans that both are Marked with, under the same names and in the same order."
            )
    in_corrupt = np.concatenate([_stretched(theirs, len(own)) for own, theirs in parts])
    return in_corrupt, np.concatenate([_stretched(own, len(theirs)) for own, theirs in parts])


def _stretched(span: range, count: int) -> Positions:
    """So many positions from a span's first to its last. A lone one is the last, which has read the whole span."""
    return np.linspace(span[-1], span[0], count).round().astype(int)[::-1]
