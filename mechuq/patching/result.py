"""What a patching experiment finds."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import safetensors.torch
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechuq.errors import MechuqError, require_choice
from mechuq.hooks import MODULES
from mechuq.patching.screening import Screening
from mechuq.storing import require_format, write_whole

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

FORMAT_VERSION = 1
_KEY = "mechuq_patch"


@dataclass(frozen=True, repr=False)
class Patch:
    """The metric in every pass, as a mean over prompts and draws of noise. All tensors are on the CPU.

    Attributes:
        clean: The metric of the clean pass, in the metric's own shape.
        corrupt: That of the corrupted pass. NaN under ablation.
        restored: That of each patched pass, along `axes` and then in the metric's shape. The gradient method has none.
        effects: Patched minus unpatched. Estimates are of the metric's mean. NaN where no prompt has the cell.
        position_effects: For one prompt by layer, the gradient method's effects, split by the position restored.
        head_effects: Likewise its effects of attention, split by head.
        sites: The names along the first axis.
        axes: The labels along each: `site`, `layer`, and those that the sweep went by.
        exact: Which cells are computed exactly. The others are estimates.
        each: The effects for every prompt and draw.
        gaps: The other pass's metric minus the unpatched one's, over the prompts that have each cell.
        direction: "restore" patches the corrupted pass. "corrupt", "zero" and "mean" patch the clean one.
        metric: Its name.
        tokens: For one prompt, the text of the token at each position.
        screening: For a screened sweep, how far off its estimates were.
    """

    clean: Float[Tensor, "..."]
    corrupt: Float[Tensor, "..."]
    restored: Float[Tensor, "site layer ..."] | None
    effects: Float[Tensor, "site layer ..."]
    position_effects: Float[Tensor, "site layer pos"] | None = None
    head_effects: Float[Tensor, "layer head"] | None = None
    sites: Sequence[str] = MODULES
    axes: dict[str, list[Any]] = field(default_factory=dict)
    exact: Bool[Tensor, "site layer ..."] | None = None
    each: Float[Tensor, "prompt draw site layer ..."] | None = None
    gaps: Float[Tensor, "site layer ..."] | None = None
    direction: str = "restore"
    metric: str = "Metric"
    tokens: Sequence[str] = ()
    screening: Screening | None = None

    def __post_init__(self) -> None:
        axes = self.axes or {"site": [], "layer": list(range(self.effects.shape[1]))}
        exact = torch.full(self.effects.shape[:2], self.restored is not None) if self.exact is None else self.exact
        object.__setattr__(self, "axes", axes | {"site": list(self.sites)})
        object.__setattr__(self, "exact", exact)
        object.__setattr__(self, "each", self.effects[None, None] if self.each is None else self.each)

    @classmethod
    def from_passes(cls, clean: Tensor, corrupt: Tensor, restored: Float[Tensor, "site layer ..."]) -> "Patch":
        clean, corrupt, restored = (value.float().cpu() for value in (clean, corrupt, restored))
        return cls(clean, corrupt, restored, restored - corrupt)

    @property
    def normalised(self) -> Float[Tensor, "site layer ..."]:
        """0 is no change, and 1 all the way to the other pass. Under ablation, 1 is all the way to a metric of 0."""
        gap = self.clean - self.corrupt if self.gaps is None else self.gaps
        return self.effects / (gap.mean() if self.gaps is None and self.restored is None else gap)

    def spread(self, over: str = "both") -> Float[Tensor, "site layer ..."]:
        """The standard deviation of the effects over "prompts", over "draws" of noise, or "both". NaN for only one."""
        require_choice("kind of spread", over, ("prompts", "draws", "both"))
        assert self.each is not None
        if over == "draws":
            return _variance(self.each.transpose(0, 1)).nanmean(0).sqrt()
        return _variance(self.each.nanmean(1) if over == "prompts" else self.each.flatten(0, 1)).sqrt()

    def to_frame(self) -> pd.DataFrame:
        """A row per cell, with its `effect`, `normalised`, `spread` and `exact`. A metric's own axes are averaged."""
        index = pd.MultiIndex.from_product(list(self.axes.values()), names=list(self.axes))
        columns = {"effect": self.effects, "normalised": self.normalised, "spread": self.spread()}
        values = {name: column.reshape(len(index), -1).mean(1).numpy() for name, column in columns.items()}
        assert self.exact is not None
        table = pd.DataFrame(values, index).assign(exact=self.exact.flatten().numpy()).reset_index()
        if self.tokens and "position" in table:
            table.insert(len(self.axes), "token", [self.tokens[position] for position in table["position"]])
        return table

    def top(self, count: int = 10) -> pd.DataFrame:
        """The rows of `to_frame` with the largest effects, of either sign."""
        return self.to_frame().sort_values("effect", key=abs, ascending=False, kind="stable").head(count)

    def plot(self, normalised: bool = False, **style: Any) -> "Figure":
        """Curves by layer, or a map for each site. Estimates are marked. It takes `width`, `font` and `names`."""
        from mechuq.plots import patch_figure

        return patch_figure(self, normalised, **style)

    def save(self, path: str | Path) -> None:
        """As one safetensors file."""
        values = {one.name: getattr(self, one.name) for one in fields(self)}
        tensors = {name: value.contiguous().clone() for name, value in values.items() if isinstance(value, Tensor)}
        plain = {name: value for name, value in values.items() if name not in tensors}
        description = json.dumps({"format_version": FORMAT_VERSION, **plain}, default=asdict)
        if (path := Path(path).expanduser()).exists():
            _description(path, "so it is not replaced")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, safetensors.torch.save(tensors, {_KEY: description}))

    @classmethod
    def load(cls, path: str | Path) -> "Patch":
        plain = _description(path := Path(path).expanduser(), "or is damaged")
        require_format(path, plain.pop("format_version"), FORMAT_VERSION)
        plain |= {"sites": tuple(plain["sites"]), "screening": plain["screening"] and Screening(**plain["screening"])}
        plain |= safetensors.torch.load(path.read_bytes())
        return cls(**plain)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return {"application/vnd.plotly.v1+json": json.loads(self.plot().to_json())}

    def __repr__(self) -> str:
        assert self.exact is not None
        shape = " x ".join(
            f"{len(labels)} {axis}{'s' if len(labels) > 1 else ''}" for axis, labels in self.axes.items()
        )
        estimates = "" if self.exact.all() else f", {(~self.exact).sum():,} of them estimates"
        return f"<Patch of {shape}{estimates}>" + (f" {self.screening}" if self.screening else "")


def _variance(values: Tensor) -> Tensor:
    """Along the first axis, without NaN."""
    count = values.isfinite().sum(0)
    return ((values - values.nanmean(0)).square().nansum(0) / (count - 1)).where(count > 1, torch.nan)


def _description(path: Path, otherwise: str) -> dict[str, Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return json.loads(file.metadata()[_KEY])
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise MechuqError(f"{path} is not a saved result of mechuq.patch, {otherwise}.") from error
