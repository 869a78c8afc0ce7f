"""What a patching experiment finds."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Unpack

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechuq.drawing.look import Look, Style
from mechuq.engine.model import Cacheable
from mechuq.errors import require_choice
from mechuq.model.tensor_files import TensorFile
from mechuq.patching.figure import draw_sweep
from mechuq.patching.screening import Screening
from mechuq.storing import require_format

FORMAT_VERSION = 2
_FILE = TensorFile("mechuq_patch", "a saved result of mechuq.patch")
_ACTIONS = {"restore": "restoring", "corrupt": "corrupting", "zero": "zero-ablating", "mean": "mean-ablating"}
_HEAD, _TAIL = 30, 70  # the characters that are shown of a long prompt


@dataclass(frozen=True, repr=False)
class Patch(Cacheable):
    """The metric in every pass, as a mean over prompts and draws of noise. All tensors are on the CPU.

    Attributes:
        clean: The metric of the clean pass, in the metric's own shape.
        corrupt: That of the corrupted pass. NaN under ablation.
        restored: That of each patched pass, along `axes` and then in the metric's shape. The gradient method has none.
        effects: Patched minus unpatched. Estimates are of the metric's mean. NaN where no prompt has the cell.
        axes: The labels along each: `site`, `layer`, and those that the sweep went by.
        exact: Which cells are computed exactly. The others are estimates.
        each: The effects for every prompt and draw.
        gaps: The other pass's metric minus the unpatched one's, over the prompts that have each cell.
        position_effects: For one prompt by layer, the gradient method's effects, split by the position restored.
        head_effects: Likewise its effects of attention, split by head.
        direction: "restore" patches the corrupted pass. "corrupt", "zero" and "mean" patch the clean one.
        metric: Its name.
        prompt: The clean prompt as the model read it, with any BOS or chat template. A list, if there are several.
        ids: Its tokens without pads, and any that the metric forces. A list, if there are several.
        tokens: For one prompt, the text of the token at each position.
        screening: For a screened sweep, how far off its estimates were.
        only: The directions and the path to which the patches were confined, in words.
        prompt_lengths: How many of the `ids` are each prompt's own.
    """

    clean: Float[Tensor, "..."]
    corrupt: Float[Tensor, "..."]
    restored: Float[Tensor, "site layer ..."] | None
    effects: Float[Tensor, "site layer ..."]
    axes: dict[str, list[Any]]
    exact: Bool[Tensor, "site layer ..."]
    each: Float[Tensor, "prompt draw site layer ..."]
    gaps: Float[Tensor, "site layer ..."]
    position_effects: Float[Tensor, "site layer pos"] | None = None
    head_effects: Float[Tensor, "layer head"] | None = None
    direction: str = "restore"
    metric: str = "Metric"
    prompt: str | list[str] = ""
    ids: Int[Tensor, " pos"] | list[Int[Tensor, " pos"]] | None = None
    tokens: Sequence[str] = ()
    screening: Screening | None = None
    only: str = ""
    prompt_lengths: Sequence[int] = ()

    @property
    def sites(self) -> tuple[str, ...]:
        """The names along the first axis."""
        return tuple(self.axes["site"])

    @property
    def normalised(self) -> Float[Tensor, "site layer ..."]:
        """0 is no change, and 1 all the way to the other pass. Under ablation, 1 is all the way to a metric of 0."""
        return self.effects / self.gaps

    def spread(self, over: str = "both") -> Float[Tensor, "site layer ..."]:
        """The standard deviation of the effects over "prompts", over "draws" of noise, or "both". NaN for only one."""
        require_choice("kind of spread", over, ("prompts", "draws", "both"))
        if over == "draws":
            return _variance(self.each.transpose(0, 1)).nanmean(0).sqrt()
        return _variance(self.each.nanmean(1) if over == "prompts" else self.each.flatten(0, 1)).sqrt()

    def to_frame(self) -> pd.DataFrame:
        """A row per cell, with its `effect`, `normalised`, `spread` and `exact`. A metric's own axes are averaged."""
        index = pd.MultiIndex.from_product(list(self.axes.values()), names=list(self.axes))
        columns = {"effect": self.effects, "normalised": self.normalised, "spread": self.spread()}
        values = {name: column.reshape(len(index), -1).mean(1).numpy() for name, column in columns.items()}
        table = pd.DataFrame(values, index).assign(exact=self.exact.flatten().numpy()).reset_index()
        if self.tokens and "position" in table:
            table.insert(len(self.axes), "token", [self.tokens[position] for position in table["position"]])
        return table

    def top(self, count: int = 10) -> pd.DataFrame:
        """The rows of `to_frame` with the largest effects, of either sign."""
        return self.to_frame().sort_values("effect", key=abs, ascending=False, kind="stable").head(count)

    def plot(self, normalised: bool = False, **style: Unpack[Style]) -> go.Figure:
        """Curves by layer, or a map for each site. Estimates are marked. It takes the keywords of `plots.Style`."""
        look = Look.of(**style)
        by = list(self.axes)[2:]
        figure = draw_sweep(self.to_frame(), by, normalised, look)
        title = f"{self.metric}: effect of {_ACTIONS[self.direction]}, by {' and '.join(by) or 'layer'}"
        return look.headed(figure, title, *self._caption())

    def _caption(self) -> list[str]:
        has_cells, (prompts, draws) = len(self.axes) > 2, self.each.shape[:2]
        notes = [f"Prompt: {shown}"] if (shown := self._shown_prompt()) else []
        notes += [f"Only {self.only}."] if self.only else []
        if counts := [f"{count} {name}" for count, name in ((prompts, "prompts"), (draws, "draws")) if count > 1]:
            notes.append(f"Mean of {' and '.join(counts)}{'' if has_cells else ', and standard deviation'}.")
        if self.exact.all():
            return [*notes, "Exact."]
        if not self.exact.any():
            return [*notes, "First-order estimates, not exact."]
        return [*notes, f"{'Dots and hatching' if has_cells else 'Hollow points'} mark estimates."]

    def _shown_prompt(self) -> str:
        if isinstance(self.prompt, str):
            return self.prompt and quoted(self.prompt)
        return self.prompt[0] and f"{quoted(self.prompt[0])} and {len(self.prompt) - 1} more"

    def save(self, path: str | Path) -> None:
        """As one safetensors file."""
        values = {one.name: getattr(self, one.name) for one in fields(self)}
        if isinstance(self.ids, list):
            values["ids"] = [ids.tolist() for ids in self.ids]
        _FILE.save(path, {"format_version": FORMAT_VERSION, **values})

    @classmethod
    def load(cls, path: str | Path) -> "Patch":
        """A result that `save` wrote."""
        values = _FILE.load(path)
        values = _upgraded(values) if values["format_version"] == 1 else values
        require_format(path, values.pop("format_version"), FORMAT_VERSION)
        if isinstance(values["ids"], list):
            values["ids"] = [torch.tensor(ids) for ids in values["ids"]]
        values["screening"] = values["screening"] and Screening(**values["screening"])
        return cls(**values)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return {"application/vnd.plotly.v1+json": json.loads(self.plot().to_json())}

    def __repr__(self) -> str:
        shape = " x ".join(
            f"{len(labels)} {axis}{'s' if len(labels) > 1 else ''}" for axis, labels in self.axes.items()
        )
        estimates = "" if self.exact.all() else f", {(~self.exact).sum():,} of them estimates"
        on = f", on {shown}" if (shown := self._shown_prompt()) else ""
        return f"<Patch of {shape}{estimates}{on}>" + (f" {self.screening}" if self.screening else "")


def patch_figure(found: Patch, normalised: bool = False, **style: Unpack[Style]) -> go.Figure:
    """The figure of a sweep. Of neurons, and of heads by position, only those with the largest effects are drawn."""
    return found.plot(normalised, **style)


def quoted(prompt: str) -> str:
    """A prompt for a title or a repr, without the middle of a long one."""
    return repr(prompt if len(prompt) <= _HEAD + _TAIL else f"{prompt[:_HEAD]} … {prompt[-_TAIL:]}")


def _upgraded(values: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has no ids, lists its sites twice, and has no gaps for one prompt by layer."""
    gap = values["clean"] - values["corrupt"]
    own = (gap.mean() if values["restored"] is None else gap).expand_as(values["effects"])
    new = {"format_version": 2, "prompt": "".join(values["tokens"]), "ids": None}
    new["gaps"] = own if values["gaps"] is None else values["gaps"]
    return {name: value for name, value in values.items() if name != "sites"} | new


def _variance(values: Tensor) -> Tensor:
    """Along the first axis, without NaN."""
    count = values.isfinite().sum(0)
    return ((values - values.nanmean(0)).square().nansum(0) / (count - 1)).where(count > 1, torch.nan)
