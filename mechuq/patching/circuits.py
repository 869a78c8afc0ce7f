"""`circuit`: every edge's score, and how faithful the circuits of the best edges are."""

import json
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeAlias, Unpack

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Bool, Float, Int
from scipy.integrate import trapezoid
from torch import Tensor

from mechuq.drawing.look import Look, Style
from mechuq.engine.model import Cacheable, Model, as_model
from mechuq.errors import MechuqError
from mechuq.metrics import Metric
from mechuq.model.lens import Lens
from mechuq.model.tensor_files import TensorFile
from mechuq.patching.circuit_figures import draw_curve, draw_graph
from mechuq.patching.edges import Task
from mechuq.patching.graph import Graph
from mechuq.patching.pairs import paired
from mechuq.storing import require_format

FORMAT_VERSION = 1
_FILE = TensorFile("mechuq_circuit", "a saved result of mechuq.circuit")
MIB_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
Edges: TypeAlias = float | int | pd.DataFrame  # a share of the best edges, a count above 1, or rows of `to_frame`


class Faithfulness(float):
    """A number, which also has the count of the circuit's `edges`, and the values of `random` circuits as large."""

    edges: int
    random: list[float]

    def __repr__(self) -> str:
        beside = f"; random ones have {min(self.random):z.3f} to {max(self.random):z.3f}" if self.random else ""
        return f"{self:z.3f} ({self.edges:,} edges{beside})"

    __str__ = float.__repr__


@dataclass(frozen=True, repr=False)
class Curve:
    """The faithfulness at each of several `shares` of all edges. `full` and `empty` are means of the metric."""

    shares: Sequence[float]
    points: Sequence[Faithfulness]
    full: float
    empty: float

    @property
    def cmd(self) -> float:
        """MIB's circuit-model distance: the area between the curve and 1, by trapezoids. 0 is best."""
        return float(trapezoid(np.abs(1 - np.array(self.points)), self.shares))

    def to_frame(self) -> pd.DataFrame:
        """A row for each size, with the mean, least and greatest faithfulness of the random circuits."""
        random = pd.DataFrame([point.random for point in self.points], dtype=float)
        own = {
            "share": self.shares,
            "edges": [x.edges for x in self.points],
            "faithfulness": [*map(float, self.points)],
        }
        return pd.DataFrame(own).assign(random=random.mean(axis=1), low=random.min(axis=1), high=random.max(axis=1))

    def plot(self, **style: Unpack[Style]) -> go.Figure:
        look = Look.of(**style)
        return look.headed(draw_curve(self.to_frame(), look), "Faithfulness by size of circuit", f"CMD {self.cmd:.3f}")

    def __repr__(self) -> str:
        return f"<Curve with a CMD of {self.cmd:.3f}>\n{self.to_frame().round(3).to_string(index=False)}"


@dataclass(frozen=True, repr=False, eq=False)
class Circuit(Cacheable):
    """Every edge's score. The best edges are those of the largest scores, of either sign.

    Attributes:
        scores: About how much higher the metric is with the edge clean than corrupted. NaN where there is no edge.
        graph: Its `senders` and `receivers` name the axes.
        metric: The name of the one that was scored.
        steps: Those of the integral.
        ids: The tokens of the clean prompt, and any that the metric forces. A list, if there are several.
        prompt_lengths: How many of the `ids` are each prompt's own.
        task: The model and the prompts on which faithfulness is measured. It is neither saved nor pickled.
    """

    scores: Float[Tensor, "sender receiver"]
    graph: Graph
    metric: str
    steps: int
    ids: Int[Tensor, " pos"] | list[Int[Tensor, " pos"]]
    prompt_lengths: Sequence[int] = ()
    task: Task | None = None

    def to_frame(self) -> pd.DataFrame:
        """A row for each edge. `site`, `layer` and `head` are the receiver's."""
        table = self.graph.to_frame()
        table.insert(2, "score", self.scores[self.graph.edges].numpy())
        return table

    def top(self, edges: Edges = 10) -> pd.DataFrame:
        """Those rows of `to_frame`, best first. Here 1 is a count, and 1.0 a share."""
        table = self.to_frame()
        chosen = self._best()[:1] if isinstance(edges, Integral) and edges == 1 else self._chosen(edges)
        return table.iloc[chosen].sort_values("score", key=abs, ascending=False, kind="stable")

    def on(self, model: Model | Lens, clean: Any, corrupt: Any, metric: Any, **options: Any) -> "Circuit":
        """The same scores, to be tested on other prompts or after `load`. It takes the options of `circuit`."""
        return replace(self, task=_task(model, clean, corrupt, metric, **options))

    def faithfulness(self, edges: Edges, *, knockout: bool = False, random: int = 3, seed: int = 0) -> Faithfulness:
        """(circuit - empty) / (full - empty) in the metric's mean, where all other edges carry corrupted values.

        Args:
            edges: A share of the best, up to 1; a larger count of them; or any rows of `to_frame`.
            knockout: Corrupt these edges, and keep all others.
            random: How many circuits of as many random edges to measure too.
            seed: Fixes those.
        """
        return self.curve([edges], knockout=knockout, random=random, seed=seed).points[0]

    @torch.inference_mode(False)
    def curve(
        self, sizes: Iterable[Edges] = MIB_SHARES, *, knockout: bool = False, random: int = 3, seed: int = 0
    ) -> Curve:
        """`faithfulness` at several sizes. The default is MIB's ten, from 0.1% of the edges to all."""
        if self.task is None:
            raise MechuqError("A loaded circuit has no model: take found.on(model, clean, corrupt, metric).")
        if isinstance(sizes, Real | pd.DataFrame) or not (sizes := list(sizes)):
            raise MechuqError("A curve takes a list of sizes. For one, there is `faithfulness`.")
        if not isinstance(random, Integral) or random < 0:
            raise MechuqError(f"`random` is a count of circuits, not {random!r}.")
        total, draw = int(self.graph.edges.sum()), np.random.default_rng(seed)
        chosen = sorted(((self._chosen(size), size) for size in sizes), key=lambda pair: len(pair[0]))
        orders = [draw.permutation(total) for _ in range(random)]
        tested = [self._kept(one, knockout) for own, _ in chosen for one in (own, *(x[: len(own)] for x in orders))]
        empty, full, *values = self._metrics([self._kept([], False), self._kept([], True), *tested])
        if abs(full - empty) <= 1e-5 * max(abs(full), abs(empty), 1):
            raise MechuqError(f"The metric's mean is {full:.3g} whether clean or corrupted, so no circuit explains it.")
        points = []
        for (own, _), row in zip(chosen, (np.reshape(values, (len(chosen), -1)) - empty) / (full - empty), strict=True):
            points.append(point := Faithfulness(row[0]))
            point.edges, point.random = len(own), row[1:].tolist()
        shares = [float(size) if isinstance(size, Real) and size <= 1 else len(own) / total for own, size in chosen]
        return Curve(shares, points, full, empty)

    def plot(self, edges: Edges = 40, **style: Unpack[Style]) -> go.Figure:
        """The graph of those edges, from the embeddings at the bottom to the logits at the top."""
        look, table = Look.of(**style), self.top(edges)
        if table.empty:
            raise MechuqError("There is no edge to draw.")
        facts = f"{len(table):,} of {int(self.graph.edges.sum()):,} edges, scored on {self._prompts()}."
        facts += f" The widest has a score of {table['score'].iloc[0]:+.2g}."
        return look.headed(draw_graph(table, self.graph, look), f"Circuit: {self.metric}", facts)

    def save(self, path: str | Path) -> None:
        """As one safetensors file."""
        ids = [own.tolist() for own in self.ids] if isinstance(self.ids, list) else self.ids.tolist()
        values = {name: getattr(self, name) for name in ("scores", "graph", "metric", "steps", "prompt_lengths")}
        _FILE.save(path, {"format_version": FORMAT_VERSION, **values, "ids": ids})

    @classmethod
    def load(cls, path: str | Path) -> "Circuit":
        """A result that `save` wrote. `on` gives it a model and prompts again."""
        values = _FILE.load(path)
        require_format(path, values.pop("format_version"), FORMAT_VERSION)
        ids = values["ids"]
        values["ids"] = [*map(torch.tensor, ids)] if isinstance(ids[0], list) else torch.tensor(ids)
        values["graph"] = Graph(**values["graph"])
        return cls(**values)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"task": None}

    def __copy__(self) -> "Circuit":
        return replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Circuit":
        """The copy shares the model, which may take most of the memory."""
        return replace(replace(self, **deepcopy(self.__getstate__(), memo)), task=self.task)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return {"application/vnd.plotly.v1+json": json.loads(self.plot().to_json())}

    def __repr__(self) -> str:
        return f"<Circuit of {int(self.graph.edges.sum()):,} edges, scored on {self._prompts()}>"

    def _prompts(self) -> str:
        return f"{len(self.ids):,} prompts" if isinstance(self.ids, list) else "one prompt"

    def _best(self) -> Int[np.ndarray, " edge"]:
        return self.scores[self.graph.edges].abs().argsort(descending=True, stable=True).numpy()

    def _chosen(self, edges: Any) -> Int[np.ndarray, " edge"]:
        """Their rows in `to_frame`."""
        if isinstance(edges, pd.DataFrame) and {"sender", "receiver"} <= {*edges}:
            known, given = (pd.MultiIndex.from_frame(x[["sender", "receiver"]]) for x in (self.to_frame(), edges))
            if (rows := known.get_indexer(given)).min(initial=0) < 0:
                raise MechuqError("This model has no edge from {!r} to {!r}.".format(*given[rows.argmin()]))
            return np.unique(rows)
        is_share = isinstance(edges, Real) and 0 <= float(edges) <= 1
        if not (is_share or (isinstance(edges, Integral) and int(edges) > 1)):
            raise MechuqError(f"Edges are a share up to 1, a whole count, or rows of to_frame, not {edges!r:.60}.")
        best = self._best()
        return best[: int(edges * len(best)) if is_share else edges]

    def _kept(self, rows: Any, inverted: bool) -> Bool[Tensor, "sender receiver"]:
        listed = torch.full([int(self.graph.edges.sum())], inverted)
        listed[torch.as_tensor(rows, dtype=torch.long)] = not inverted
        return torch.zeros_like(self.graph.edges).masked_scatter(self.graph.edges, listed)

    def _metrics(self, circuits: Sequence[Bool[Tensor, "sender receiver"]]) -> list[float]:
        """A circuit that comes again, as the full one does, is run once."""
        assert self.task is not None
        keys = [np.packbits(kept.numpy()).tobytes() for kept in circuits]
        distinct = dict(zip(keys, circuits, strict=True))
        values = dict(zip(distinct, self.task.metrics(self.graph, [*distinct.values()]).tolist(), strict=True))
        return [values[key] for key in keys]


@torch.inference_mode(False)  # in which gradients could not be taken
def circuit(
    model: Model | Lens,
    clean: Any,
    corrupt: Any,
    metric: Any,
    *,
    steps: int = 5,
    last: int | None = None,
    prepend_bos: bool | None = None,
    float32: bool = True,
) -> Circuit:
    """Score every edge between the embeddings, heads, MLPs and logits, by integrated gradients (EAP-IG).

    Args:
        model: From `mechuq.load`, or a TransformerBridge or HookedTransformer.
        clean: Prompts, in any form that `patch` takes.
        corrupt: A prompt for each, or a `Noise`.
        metric: One of `mechuq.metrics`; or a function of one pass's logits, or one for each prompt.
        steps: Passes forward and back for each prompt. One is edge attribution patching, at the corrupted prompt.
        last: Give a function only this many last positions. This is much faster than all of them.
        prepend_bos: Whether a text starts with BOS. The default is that of `lens.to_tokens`.
        float32: Measure a 16-bit model's faithfulness in float32. Scores are taken in the model's own precision.
    """
    if not isinstance(steps, Integral) or steps < 1:
        raise MechuqError(f"The steps are a whole number from 1 up, not {steps!r}.")
    task = _task(model, clean, corrupt, metric, last, prepend_bos, float32)
    graph, scores = task.scores(int(steps))
    ids, name = [pair.clean.ids for pair in task.pairs], metric.name if isinstance(metric, Metric) else "Metric"
    lengths = [len(pair.prompt.ids) for pair in task.pairs]
    return Circuit(scores, graph, name, int(steps), ids if len(ids) > 1 else ids[0], lengths, task)


def _task(
    model: Model | Lens,
    clean: Any,
    corrupt: Any,
    metric: Any,
    last: int | None = None,
    prepend_bos: bool | None = None,
    float32: bool = True,
) -> Task:
    if corrupt is None:
        raise MechuqError("The edges outside a circuit carry corrupted values: give corrupted prompts, or a Noise.")
    wrapped = as_model(model)
    return Task(wrapped, paired(wrapped, clean, corrupt, metric, last, prepend_bos), metric, float32)
