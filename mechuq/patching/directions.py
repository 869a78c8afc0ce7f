"""Directions to patch along: a matrix's rows, or the features of a sparse autoencoder.

Both have a coordinate for each direction, and a patch adds the direction times the change in its coordinate. So all
that the directions do not explain, such as an autoencoder's error, stays as it was.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from mechuq.errors import MechuqError
from mechuq.hooks.edits import DEPENDENT, as_directions
from mechuq.hooks.sites import BY_HEAD, parse_site

Coordinates = Float[Tensor, "... direction"]
Activation = Float[Tensor, "... width"]


@dataclass(frozen=True, eq=False)
class Directions:
    """`chosen` are those that are patched. An `autoencoder` has SAELens's `encode`, `decode` and `W_dec`."""

    vectors: Float[Tensor, "direction width"]
    autoencoder: Any = None
    chosen: Sequence[int] = ()

    @classmethod
    @torch.no_grad()
    def of(cls, along: Any, device: torch.device) -> "Directions":
        if not hasattr(along, "W_dec"):
            return cls(normalize(as_directions(along).float(), dim=-1).to(device))
        found = cls(along.W_dec.detach().float().to(device), along)
        if found.home[0] in BY_HEAD or hasattr(getattr(along, "cfg", None), "d_out"):
            raise MechuqError("An autoencoder to patch along reads and writes one site without heads, unlike this one.")
        trial = torch.randn(2, found.vectors.shape[1], generator=torch.Generator().manual_seed(0))
        features = along.encode(trial.to(along.W_dec))
        decoded, expected = along.decode(features).float().diff(dim=0), (features @ along.W_dec).float().diff(dim=0)
        if (decoded - expected).norm() > 0.05 * expected.norm():
            raise MechuqError(
                "This autoencoder rescales what it decodes, so a feature does not add its row of W_dec: fold its norms "
                "into its weights, or patch along=sae.W_dec."
            )
        return found

    @property
    def home(self) -> tuple[str | None, int | None]:
        """The site and layer that an autoencoder says it was trained on."""
        name = getattr(getattr(getattr(self.autoencoder, "cfg", None), "metadata", None), "hook_name", None)
        return parse_site(name) if name else (None, None)

    def coordinates(self, activation: Activation) -> Coordinates:
        if activation.shape[-1] == 1:  # the zero of an ablation, which an encoder's bias would move
            return activation.float()
        if self.autoencoder is None:
            return activation.float() @ self.vectors.T
        return self.autoencoder.encode(activation.to(self.autoencoder.W_dec)).to(self.vectors)

    def shift(self, changes: Coordinates, one: int | None, way: Tensor | None, each_alone: bool) -> Activation:
        """What patching `one` direction adds, or patching all together some of the `way`."""
        if one is not None:
            return changes[..., one, None] * self.vectors[one]
        if way is None or not each_alone:
            return (changes if way is None else way * changes) @ self._together
        # All move together, but the slope in each one's way is that of patching it alone.
        return (way.detach() * changes) @ self._together + ((way - way.detach()) * changes) @ self.vectors

    @cached_property
    def _together(self) -> Float[Tensor, "direction width"]:
        """A matrix's rows may overlap, and their dual basis moves what they share only once."""
        rows, together = self.vectors[list(self.chosen)], torch.zeros_like(self.vectors)
        if self.autoencoder is None:
            rows = torch.linalg.pinv(rows.cpu().double().T, rtol=DEPENDENT).to(rows)
        together[list(self.chosen)] = rows
        return together

    def __str__(self) -> str:
        count, kind = len(self.chosen), "direction" if self.autoencoder is None else "feature"
        return f"along {count:,} {kind}{'s' if count > 1 else ''}"
