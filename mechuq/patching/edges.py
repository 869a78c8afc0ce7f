"""The passes behind a circuit: every edge's score, and the metric when only some edges are kept.

An edge's score is its sender's clean output minus its corrupted one, times the metric's gradient in what its receiver
reads. The gradient is a mean over steps from the corrupted embeddings to the clean ones (EAP-IG, Hanna et al., 2024).
Under a circuit, each receiver reads the corrupted stream, plus how far each sender that it keeps now is from there.
The tokens before a pair's first difference add nothing to either, and are read only once.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, product
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from tqdm.auto import tqdm

from mechuq.engine import NO_PAST, Record, Row, forward, memory, prefill
from mechuq.engine.model import Model
from mechuq.engine.passes import takes_fast_path
from mechuq.engine.projection import no_weight_gradients
from mechuq.engine.rows import Packed, Place
from mechuq.engine.wiring import HEAD_INPUTS, Wiring
from mechuq.errors import MechuqError
from mechuq.metrics import Measure, measured, measures
from mechuq.model.device import send
from mechuq.model.precision import in_float32
from mechuq.model.prompts import Prompt
from mechuq.patching.estimates import gradient_tokens
from mechuq.patching.graph import Graph
from mechuq.patching.pairs import Pair, Positions
from mechuq.patching.trials import same_tokens

Seen = dict[Place, Packed]
_Receivers = tuple[str, int | None]  # a site of the graph, and its layer
_EMBEDDED = ("resid_pre", 0)
_INSIDE_SENDERS = ("embed", "attn_scores", "pattern", "z", "pre", "post", "mlp_out")


class _Trial(NamedTuple):
    """A pair under one draw of noise. The first `same` tokens of its passes are alike, and are not measured."""

    clean: Row
    corrupt: Row
    in_corrupt: Positions | None
    same: int
    measure: Measure


@dataclass(frozen=True, eq=False)
class Task:
    """A model, pairs of prompts and a metric."""

    model: Model
    pairs: Sequence[Pair]
    metric: object
    float32: bool

    def scores(self, steps: int) -> tuple[Graph, Float[Tensor, "sender receiver"]]:
        edges = _Edges(self.model)
        scores = self._mean(edges, partial(edges.scores, steps=steps), steps)
        return edges.graph, scores.where(edges.graph.edges, torch.nan)

    def metrics(self, graph: Graph, circuits: Sequence[Bool[Tensor, "sender receiver"]]) -> Float[Tensor, " circuit"]:
        if (edges := _Edges(self.model)).graph != graph:
            raise MechuqError(f"This circuit's edges are those of a {graph}, and the model has a {edges.graph}.")
        with in_float32(self.model.lens) if self.float32 else nullcontext():
            return self._mean(edges, partial(edges.metrics, circuits=circuits), 1)

    @torch.no_grad()
    def _mean(self, edges: "_Edges", work: Callable[[Sequence[_Trial]], Tensor], copies: int) -> Tensor:
        """Over all trials, a batch at a time. `work` gives a batch's sum."""
        model, trials, total = self.model, list(self._trials()), torch.zeros((), dtype=torch.float64)
        if not edges.is_fast:  # on the slow path, a pass takes only rows of one shape
            trials.sort(key=_shape)
        with tqdm(desc="Circuit", total=len(trials), unit="pair", delay=10, leave=False) as progress:
            for _, alike in groupby(trials, lambda trial: edges.is_fast or _shape(trial)):
                for some in memory.in_groups(alike, partial(edges.size, copies=copies), edges.tokens):
                    total = total + sum(memory.halving(lambda few: [work(_after_prefixes(model, few)).cpu()], some))
                    progress.update(len(some))
        if not total.isfinite().all():
            raise MechuqError(f"The metric is not finite in {model.dtype}: try a wider dtype, or another metric.")
        return (total / len(trials)).float()

    def _trials(self) -> Iterator[_Trial]:
        model, cleans = self.model, [pair.clean for pair in self.pairs]
        for pair, measure in zip(self.pairs, measures(model, self.metric, cleans), strict=True):
            for other in pair.others:
                if other.hooks:
                    raise MechuqError("A circuit's corruption is of the input: give prompts or a Noise, and not hooks.")
                shares = pair.in_corrupt is None and not model.edits  # which may count positions from the end
                same = min(same_tokens(model, pair.clean, other), other.count - other.last) if shares else 0
                yield _Trial(pair.clean, other, pair.in_corrupt, same, measure)


class _Edges:
    """The passes over a batch of trials."""

    def __init__(self, model: Model) -> None:
        self.model, self.wiring = model, Wiring(model)
        allowed = _INSIDE_SENDERS if self.wiring.mlp_site == "mlp.in" else _INSIDE_SENDERS[:4]
        if model.has_user_hooks or any(edit.site not in allowed for edit in model.edits):
            raise MechuqError(
                "Hooks, and edits of the stream or of what reads it, would change what an edge carries. A circuit "
                f"takes only `model.edited`, at {', '.join(allowed)}."
            )
        self.graph = graph = Graph(model.n_layers, model.width("z"), model.width("k"), self.wiring.is_parallel)
        sites = {"mlp": self.wiring.mlp_site, "logits": "resid_post"}
        self.places = {
            at: (sites.get(at[0], at[0]), graph.layers - 1 if at[1] is None else at[1]) for at in graph.columns
        }
        self.watched = [*product(("resid_pre", "z", "attn_out", "mlp_out"), range(graph.layers)), *self.places.values()]
        self.is_fast = takes_fast_path(model, [], Record(rewire=dict.fromkeys(self.watched, torch.clone)))
        self._token_bytes = 3 * len(graph.senders) * model.d_model * torch.float32.itemsize
        self.tokens = min(gradient_tokens(model), memory.budget(model) // 4 // self._token_bytes)

    def size(self, trial: _Trial, copies: int) -> float:
        """In tokens that go forward and back. One of the prefix takes only its keys and values."""
        own = max(trial.clean.count, trial.corrupt.count) - trial.same
        return copies * own + trial.same * memory.cache_bytes(self.model) / self._token_bytes

    def scores(self, trials: Sequence[_Trial], steps: int) -> Float[Tensor, "sender receiver"]:
        """A mean over `steps`, which share passes as far as memory allows."""
        clean = self._run([trial.clean for trial in trials])[0]
        # With equal lengths, the first step is the corrupted pass itself.
        is_aligned = all(trial.in_corrupt is None for trial in trials)
        corrupt = {} if is_aligned else self._corrupt(trials)
        rows, count = [trial.corrupt if is_aligned else trial.clean for trial in trials], len(clean[_EMBEDDED])
        scores = torch.zeros(self.graph.edges.shape, device=self.model.device)
        changes = scores.new_empty(len(scores), count, self.model.d_model)

        def embedded(packed: Packed, some: Sequence[int]) -> Packed:
            start = packed[:count] if is_aligned else corrupt[_EMBEDDED]
            return torch.cat([start.lerp(clean[_EMBEDDED], step / steps) for step in some]).detach().requires_grad_()

        for some in memory.in_groups(range(steps), lambda _: count, self.tokens):
            seen, gradients = self._gradients(trials, rows * len(some), partial(embedded, some=some))
            if some[0] == 0:
                first = corrupt or {place: packed[:count] for place, packed in seen.items()}
                for (own, ours), (_, theirs) in zip(self._written(clean), self._written(first), strict=True):
                    torch.sub(ours, theirs, out=changes[own])
            # A layer's queries, keys and values have the same senders, and so share one product.
            for upstream, alike in groupby(self.graph.columns, lambda at: self.graph.upstream(*at)):
                receivers = list(alike)
                found = torch.cat([self._back(*at, seen, gradients[at], len(some)) for at in receivers]).flatten(1)
                columns = slice(self.graph.columns[receivers[0]].start, self.graph.columns[receivers[-1]].stop)
                scores[:upstream, columns] += changes[:upstream].flatten(1) @ found.T
        return scores / steps

    def metrics(self, trials: Sequence[_Trial], circuits: Sequence[Bool[Tensor, "sender receiver"]]) -> Tensor:
        corrupt = self._corrupt(trials)
        theirs, rows = torch.cat([outputs for _, outputs in self._written(corrupt)]), [trial.clean for trial in trials]
        finals = [self._under(send(kept, theirs.device).float(), rows, corrupt, theirs) for kept in circuits]
        values = measured([trial.measure for trial in trials], [*map(torch.stack, zip(*finals, strict=True))])
        return torch.stack([own.reshape(len(finals), -1).float().mean(1) for own in values]).sum(0)

    def _under(self, kept: Tensor, rows: Sequence[Row], corrupt: Seen, theirs: Tensor) -> list[Tensor]:
        """The rows' final states under one circuit. `theirs` are the senders' corrupted outputs."""
        changes, live, written = torch.empty_like(theirs), Seen(), 0

        def read(packed: Packed, site: str, layer: int | None) -> Packed:
            nonlocal written
            count = self.graph.upstream(site, layer)
            for own, outputs in self._written(live, written, count):
                torch.sub(outputs, theirs[own], out=changes[own])
            written = count
            mixed = torch.tensordot(kept[:count, self.graph.columns[site, layer]].T, changes[:count], dims=1)
            mixed += self._stream(corrupt, site, layer).to(mixed)
            inputs = mixed.transpose(0, 1) if site in HEAD_INPUTS else mixed[0]
            return (inputs if layer is None else self.wiring.read(self.places[site, layer][0], layer, inputs)).to(
                packed
            )

        reads = {place: partial(read, site=site, layer=layer) for (site, layer), place in self.places.items()}
        return self._run(rows, reads, live)[1]

    @torch.enable_grad()
    @no_weight_gradients()
    def _gradients(
        self, trials: Sequence[_Trial], rows: Sequence[Row], embedded: Callable[[Packed], Packed]
    ) -> tuple[Seen, dict[_Receivers, Packed]]:
        """At each receiver's site. `rows` are those of all trials, step after step."""
        seen, finals = self._run(rows, {_EMBEDDED: embedded})
        states = [torch.stack(finals[index :: len(trials)]) for index in range(len(trials))]
        values = measured([trial.measure for trial in trials], states)
        if not all(own.requires_grad for own in values):
            raise MechuqError("Scores need the metric's gradient: return a tensor, without .item() or .detach().")
        gradients = torch.autograd.grad(
            [x.float().mean() * len(x) for x in values], [seen[at] for at in self.places.values()]
        )
        return seen, dict(zip(self.places, gradients, strict=True))

    def _back(self, site: str, layer: int | None, seen: Seen, gradient: Packed, steps: int) -> Tensor:
        """The gradient in what each of a site's receivers reads, summed over the steps."""
        stream, gradient = (x.unflatten(0, (steps, -1)) for x in (self._stream(seen, site, layer), gradient))
        if layer is None:
            return gradient.to(self.model.device, torch.float32).sum(0, keepdim=True)
        return self.wiring.back(self.places[site, layer][0], layer, stream, gradient)

    def _run(
        self,
        rows: Sequence[Row],
        changed: Mapping[Place, Callable[..., Packed]] | None = None,
        seen: Seen | None = None,
    ) -> tuple[Seen, list[Tensor]]:
        """One pass: what the senders and receivers hold once they are `changed`, and each row's final states."""
        found = {} if seen is None else seen

        def watch(packed: Packed, place: Place) -> Packed:
            found[place] = changed[place](packed) if changed and place in changed else packed
            return found[place]

        outputs = forward(self.model, rows, Record(rewire={at: partial(watch, place=at) for at in self.watched}))
        return found, [output.final for output in outputs]

    def _corrupt(self, trials: Sequence[_Trial]) -> Seen:
        """At the counterpart of each clean token."""
        starts = np.cumsum([0, *(trial.corrupt.count for trial in trials)])
        own = [np.arange(trial.corrupt.count) if trial.in_corrupt is None else trial.in_corrupt for trial in trials]
        tokens = np.concatenate([start + positions for start, positions in zip(starts, own, strict=False)])
        seen, index = self._run([trial.corrupt for trial in trials])[0], send(tokens, self.model.device)
        return {place: packed.index_select(0, index.to(packed.device)) for place, packed in seen.items()}

    def _stream(self, seen: Seen, site: str, layer: int | None) -> Packed:
        """What a receiver read."""
        if layer is None:
            return seen[self.places[site, layer]]
        before, added = seen["resid_pre", layer], seen["attn_out", layer]
        return before.to(added.device) + added if site == "mlp" and not self.graph.is_parallel else before

    def _written(self, seen: Seen, start: int = 0, stop: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        """The places and outputs of these senders, `[some, token, d_model]`, with a layer's heads together."""
        for index, (site, layer, head) in enumerate(self.graph.senders[start:stop], start):
            if head is None or layer is None:
                outputs = seen[_EMBEDDED if layer is None else ("mlp_out", layer)][None]
            elif head == 0:
                outputs = self.wiring.written(layer, seen[site, layer], seen["attn_out", layer]).transpose(0, 1)
            else:
                continue
            yield slice(index, index + len(outputs)), outputs.to(self.model.device, torch.float32)


def _shape(trial: _Trial) -> tuple[int, ...]:
    return trial.same, trial.clean.count, trial.corrupt.count


def _after_prefixes(model: Model, trials: Sequence[_Trial]) -> list[_Trial]:
    """Both passes of each trial, after the keys and values of the tokens that they share."""
    prefixes = [Prompt(trial.clean.ids[: trial.same]) for trial in trials if trial.same]
    read, found = iter(prefill(model, prefixes) if prefixes else ()), []
    for trial in trials:
        past = next(read).past if trial.same else NO_PAST
        clean, corrupt = (replace(row, ids=row.ids[trial.same :], past=past) for row in (trial.clean, trial.corrupt))
        found.append(trial._replace(clean=clean, corrupt=corrupt))
    return found
