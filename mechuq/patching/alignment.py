"""The columns by which the tokens of several prompts line up: their positions, or the parts of their marked spans."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Int

from mechuq.errors import MechuqError
from mechuq.patching.prompts import Tokens

LAST = "last token"
_PARTS = (", first", ", middle", ", last")
Columns = Int[np.ndarray, " pos"]


@dataclass(frozen=True)
class Alignment:
    """The `labels` of the columns, and for each prompt the column of every token: -1 where it has none."""

    labels: list[Any]
    columns: list[Columns]

    @classmethod
    def of(cls, prompts: Sequence[Tokens]) -> "Alignment":
        """Prompts with spans go by those. Others go by position, from the end if their lengths differ."""
        if len(prompts) > 1 and any(prompt.spans for prompt in prompts):
            return cls._by_spans(prompts)
        longest = max(len(prompt.ids) for prompt in prompts)
        first = 0 if all(len(prompt.ids) == longest for prompt in prompts) else -longest
        return cls(list(range(first, first + longest)), [np.arange(longest - len(one.ids), longest) for one in prompts])

    def narrowed(self, prompts: Sequence[Tokens], wanted: Any) -> "Alignment":
        """With only the tokens at some positions, in some spans, or in some columns."""
        if wanted is None:
            return self
        wanted = _listed(wanted)
        columns = [np.full(len(prompt.ids), -1) for prompt in prompts]
        for prompt, every, kept in zip(prompts, self.columns, columns, strict=True):
            for item in wanted:
                positions = self._positions(prompt, every, item)
                kept[positions] = every[positions]
        used = np.unique(np.concatenate(columns))
        if not len(used := used[used >= 0]):
            raise MechuqError(f"No token lies at the positions {wanted!r:.60}.")
        return Alignment(
            [self.labels[i] for i in used], [np.where(one < 0, -1, used.searchsorted(one)) for one in columns]
        )

    def _positions(self, prompt: Tokens, columns: Columns, item: Any) -> Any:
        if item == LAST:
            return -1
        is_column = isinstance(item, str) and item in self.labels
        return columns == self.labels.index(item) if is_column else prompt.select(item)

    @classmethod
    def _by_spans(cls, prompts: Sequence[Tokens]) -> "Alignment":
        """As in ROME's figures: a span's first, middle and last tokens, those after it, and the prompt's last."""
        if any(prompt.spans.keys() != prompts[0].spans.keys() for prompt in prompts):
            raise MechuqError("To align prompts, give each of them spans of the same names.")
        names = sorted(prompts[0].spans, key=lambda name: sum(prompt.spans[name].start for prompt in prompts))
        long = {name for name in names if any(len(prompt.spans[name]) > 1 for prompt in prompts)}
        by_token = [list(_labels(prompt, long)) for prompt in prompts]
        order = [f"{end}{name}{part}" for name in names for end, part in _ends()]
        used = {label for labels in by_token for label in labels}
        labels = [label for label in ("start", *order, LAST) if label in used]
        return cls(labels, [np.array([labels.index(label) for label in own]) for own in by_token])


def _listed(positions: Any) -> list[Any]:
    """A mask is one item, and so is ("words", 1)."""
    positions = positions.tolist() if hasattr(positions, "tolist") else positions
    match positions:
        case str() | tuple((str(), int())) | [bool(), *_]:
            return [positions]
    return list(positions) if isinstance(positions, Iterable) else [positions]


def _ends() -> list[tuple[str, str]]:
    return [("", ""), *(("", part) for part in _PARTS), ("after ", "")]


def _labels(prompt: Tokens, long: set[str]) -> Iterable[str]:
    outside = "start"
    for position in range(len(prompt.ids)):
        inside = [name for name, span in prompt.spans.items() if position in span]
        if len(inside) > 1:
            raise MechuqError(f"The spans {inside[0]} and {inside[1]} share a token in {prompt.text!r:.80}.")
        if not inside:
            yield LAST if position == len(prompt.ids) - 1 else outside
            continue
        name, outside = inside[0], f"after {inside[0]}"
        part = 2 if position == prompt.spans[name][-1] else int(position > prompt.spans[name][0])
        yield name + (_PARTS[part] if name in long else "")
