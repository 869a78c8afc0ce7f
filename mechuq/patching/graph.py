"""A model's edges: from each sender, which writes to the residual stream, to each receiver that reads it later."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor


class Node(NamedTuple):
    """A sender's site is "embed", "z" or "mlp", and a receiver's "q", "k", "v", "mlp" or "logits"."""

    site: str
    layer: int | None = None
    head: int | None = None

    def __str__(self) -> str:
        if self.head is None:
            return self.site if self.layer is None else f"MLP {self.layer}"
        return f"{self.layer}.{self.head}" + ("" if self.site == "z" else f" {self.site}")


@dataclass(frozen=True)
class Graph:
    """Nodes are listed in the order of a pass. Heads that share a key head share its receivers `k` and `v`."""

    layers: int
    heads: int
    key_heads: int
    is_parallel: bool

    @cached_property
    def senders(self) -> list[Node]:
        return [Node("embed"), *self._nodes(z=self.heads)]

    @cached_property
    def receivers(self) -> list[Node]:
        return [*self._nodes(q=self.heads, k=self.key_heads, v=self.key_heads), Node("logits")]

    @cached_property
    def columns(self) -> dict[tuple[str, int | None], slice]:
        """Where the receivers of each site and layer lie."""
        stops = {node[:2]: index + 1 for index, node in enumerate(self.receivers)}
        return dict(zip(stops, map(slice, [0, *stops.values()], stops.values()), strict=False))

    def upstream(self, site: str, layer: int | None) -> int:
        """How many of the first senders a receiver reads."""
        own = self.heads if site == "mlp" and not self.is_parallel else 0
        return 1 + (self.layers if layer is None else layer) * (self.heads + 1) + own

    @cached_property
    def edges(self) -> Bool[Tensor, "sender receiver"]:
        counts = torch.tensor([self.upstream(node.site, node.layer) for node in self.receivers])
        return torch.arange(len(self.senders))[:, None] < counts

    def to_frame(self) -> pd.DataFrame:
        """A row for each edge, in the order of `edges`. `site`, `layer` and `head` are the receiver's."""
        ends = []
        for nodes, indices in zip((self.senders, self.receivers), self.edges.nonzero().T.numpy(), strict=True):
            table = pd.DataFrame(nodes).astype({"layer": "Int64", "head": "Int64"}).assign(name=[*map(str, nodes)])
            ends.append(table.iloc[indices].reset_index(drop=True))
        names = pd.DataFrame({"sender": ends[0].pop("name"), "receiver": ends[1].pop("name")})
        return pd.concat([names, ends[0].add_prefix("sender_"), ends[1]], axis=1)

    def _nodes(self, **counts: int) -> list[Node]:
        of_a_layer = [*((site, head) for site, count in counts.items() for head in range(count)), ("mlp", None)]
        return [Node(site, layer, head) for layer in range(self.layers) for site, head in of_a_layer]
