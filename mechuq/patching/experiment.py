"""An experiment that restores whole layers, as DUD does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from jaxtyping import Float, Int
from torch import Tensor

from mechuq.engine import NO_PAST, Past, PrefixCache, Record, Row, forward
from mechuq.engine.cache import common_length
from mechuq.engine.prefix import shares_prefixes
from mechuq.engine.rows import BySite
from mechuq.hooks import MODULES, Edit, Hook
from mechuq.model.devices import send
from mechuq.model.model import Model

Measure = Callable[[Float[Tensor, "row last d_model"]], Float[Tensor, "row ..."]]


@dataclass(frozen=True)
class CleanPass:
    """The measure of a clean pass, and its activations after the first `skipped` tokens."""

    metric: Float[Tensor, "..."]
    by_site: BySite
    skipped: int

    def since(self, position: int, site: str) -> Float[Tensor, "layer pos ..."]:
        return self.by_site[site][:, position - self.skipped :]


@dataclass(frozen=True, eq=False)
class Experiment:
    """A clean pass, a corrupted one, and a measure of the final states at the `last` positions.

    The corrupted pass reads `corrupt_ids`, with `noise` on its first embeddings and with `hooks`.
    A site is restored at every position, or with `only_last` at the measured ones alone.
    A `clean` pass, and the `past` of leading clean tokens, are used if they hold all that is needed.
    """

    model: Model
    clean_ids: Int[Tensor, " pos"]
    corrupt_ids: Int[Tensor, " pos"]
    measure: Measure
    last: int
    noise: Float[Tensor, "noised d_model"] | None = None
    hooks: Sequence[Hook] = ()
    sites: Sequence[str] = MODULES
    only_last: bool = False
    clean: CleanPass | None = None
    past: Past = NO_PAST

    @property
    def layers(self) -> range:
        return range(self.model.n_layers)

    @cached_property
    def noise_edits(self) -> list[Edit]:
        noised = [] if self.noise is None else self.noise.any(dim=1).nonzero()[:, 0].tolist()
        if self.noise is None or not noised:
            return []
        return [Edit.noise(send(self.noise[noised[0] : noised[-1] + 1], self.model.device), noised[0])]

    @cached_property
    def shared(self) -> int:
        """How many leading tokens are the same in every pass, and need be read once. Any hook might change them all."""
        if self.hooks or not shares_prefixes(self.model):
            return 0
        noised = [edit.positions.start for edit in self.noise_edits if isinstance(edit.positions, range)]
        return min(common_length(self.clean_ids, self.corrupt_ids), len(self.clean_ids) - self.last, *noised)

    @property
    def first_restored(self) -> int:
        """Restoring the shared tokens would change nothing."""
        return len(self.clean_ids) - self.last if self.only_last else self.shared

    def shared_past(self, prefix: PrefixCache) -> Past:
        if self.past.length >= self.shared:
            return self.past.first(self.shared)
        return prefix.past(self.clean_ids[: self.shared])

    def corrupted(self, past: Past, *edits: Edit) -> Row:
        """The corrupted pass after `past`, with further edits."""
        ids = self.corrupt_ids[past.length :]
        return Row(ids, past, edits=[*self.noise_edits, *edits], hooks=self.hooks, last=self.last)


def clean_passes(experiments: Sequence[Experiment], pasts: Sequence[Past], sites: Sequence[str]) -> list[CleanPass]:
    """Those that the experiments bring, and the others in one batch."""
    known = {
        one: one.clean
        for one in experiments
        if one.clean and one.clean.skipped <= one.first_restored and {*sites} <= one.clean.by_site.keys()
    }
    lacking = [(one, past) for one, past in zip(experiments, pasts, strict=True) if one not in known]
    rows = [Row(one.clean_ids[past.length :], past, last=one.last) for one, past in lacking]
    for (one, past), output in zip(lacking, forward(experiments[0].model, rows, Record(sites=sites)), strict=True):
        known[one] = CleanPass(one.measure(output.final[None])[0], output.by_site, past.length)
    return [known[one] for one in experiments]
