"""What an NLI model makes of a claim beside its premise: its verdict, and its state and attention at each token.

The model is a DeBERTa, run here on pairs laid end to end. That spares the padding, the projection of its relative
positions in every call, and most of the last layer.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechuq.data.segmenting import Offsets
from mechuq.engine import memory
from mechuq.engine.projection import use_projections
from mechuq.errors import require_choice
from mechuq.labels.pretrained import RELATIONS, CrossEncoder
from mechuq.methods.contrast import on_source
from mechuq.model.loading import DTYPES
from mechuq.storing import digest

NLI_MODEL = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
_TOKENS_AT_ONCE = 1024
Heads = Float[Tensor, "head token d_head"]


class Entailment(NamedTuple):
    """Row 0 is the model's classification token, and the others are the claim's tokens.

    Attributes:
        relations: The log-probabilities of `RELATIONS`, by the model's classifier.
        states: After the last layer.
        lookback: Each head's share of attention on the premise.
        peak: Each head's largest weight there.
        pointer: Attention on each token of the premise, in each layer, summed over heads that count by their peaks.
        offsets: Where the claim's tokens lie in it.
        premise_offsets: Where the premise's do.
    """

    relations: Float[np.ndarray, "token 3"]
    states: Float[np.ndarray, "token d_model"]
    lookback: Float[np.ndarray, "token every_head"]
    peak: Float[np.ndarray, "token every_head"]
    pointer: Float[np.ndarray, "token every_layer premise_token"]
    offsets: Offsets
    premise_offsets: Offsets


class _Pair(NamedTuple):
    """`kept` are the positions that `Entailment` has rows for."""

    ids: list[int]
    kept: list[int]
    premise: slice
    offsets: Offsets


def is_entailer(model: str | Path) -> bool:
    """Whether this names the NLI model, or a folder with one like it."""
    config = Path(model).expanduser() / "config.json"
    return model == NLI_MODEL or (config.is_file() and b"DebertaV2ForSequenceClassification" in config.read_bytes())


class Entailer:
    def __init__(self, name: str, device: str | None = None, dtype: str | torch.dtype | None = None) -> None:
        if isinstance(dtype, str):
            require_choice("dtype", dtype, DTYPES)
        encoder, dtype = CrossEncoder(name, device), getattr(torch, dtype) if isinstance(dtype, str) else dtype
        self.fingerprint = digest(encoder.model.classifier.weight.tolist())  # any further training changes these
        self.model, self.tokenizer = encoder.model.to(dtype or torch.float32), encoder.tokenizer
        self._order = [encoder.labels.index(relation) for relation in RELATIONS]
        self._encoder, self._heads = self.model.deberta.encoder, self.model.config.num_attention_heads
        use_projections(self._encoder)

    @torch.no_grad()
    def read(self, pairs: Sequence[tuple[str, str]]) -> list[Entailment]:
        """For each premise and claim. Pairs that are alike are read once."""
        distinct = list(dict.fromkeys(pairs))
        groups = memory.in_groups(
            [self._encoded(*pair) for pair in distinct], lambda one: len(one.ids), _TOKENS_AT_ONCE
        )
        found = dict(zip(distinct, (one for some in groups for one in self._read(some)), strict=True))
        return [found[pair] for pair in pairs]

    def _encoded(self, premise: str, claim: str) -> _Pair:
        limit = {"truncation": True, "max_length": _TOKENS_AT_ONCE}  # which only one endless word can reach
        found = self.tokenizer(premise, claim, return_offsets_mapping=True, split_special_tokens=True, **limit)
        parts = found.sequence_ids()
        kept = [0, *(position for position, part in enumerate(parts) if part == 1)]
        return _Pair(found["input_ids"], kept, slice(1, 1 + parts.count(0)), np.array(found["offset_mapping"]))

    def _read(self, pairs: Sequence[_Pair]) -> list[Entailment]:
        device, lengths = self.model.device, [len(pair.ids) for pair in pairs]
        starts, counts = np.cumsum([0, *lengths[:-1]]), [len(pair.kept) for pair in pairs]
        kept = torch.tensor([start + n for start, pair in zip(starts, pairs, strict=True) for n in pair.kept])
        x = self.model.deberta.embeddings(torch.tensor([[i for pair in pairs for i in pair.ids]], device=device))[0]
        distances = [self._distances(length) for length in lengths]
        summaries = []
        for layer, by_distance in zip(self._encoder.layer, self._by_distance, strict=True):
            own = layer.attention.self
            projections = own.query_proj, own.key_proj, own.value_proj
            queries, keys, values = (self._by_head(each(x)).split(lengths, 1) for each in projections)
            patterns = [_pattern(*each, *by_distance) for each in zip(queries, keys, distances, strict=True)]
            mixed = torch.cat([(a @ v).transpose(0, 1).flatten(1) for a, v in zip(patterns, values, strict=True)])
            summaries.append(
                [on_source([a[:, pair.kept]], pair.premise) for a, pair in zip(patterns, pairs, strict=True)]
            )
            is_last = layer is self._encoder.layer[-1]
            x = layer.attention.output(mixed[kept], x[kept]) if is_last else layer.attention.output(mixed, x)
            x = layer.output(layer.intermediate(x), x)
        relations = self.model.classifier(self.model.pooler(x[:, None]))[:, self._order].float().log_softmax(-1)
        by_pair = relations.split(counts), x.split(counts), zip(*summaries, strict=True)
        return [_entailment(*each) for each in zip(pairs, *by_pair, strict=True)]

    @cached_property
    def _by_distance(self) -> list[tuple[Heads, Heads]]:
        """Each layer's query and key for each relative position."""
        embedded = self._encoder.get_rel_embedding()
        attentions = [layer.attention.self for layer in self._encoder.layer]
        return [(self._by_head(own.query_proj(embedded)), self._by_head(own.key_proj(embedded))) for own in attentions]

    def _distances(self, length: int) -> Int[Tensor, "query key"]:
        """As rows of `_by_distance`."""
        middle = self._encoder.position_buckets
        relative = self._encoder.get_rel_pos(torch.empty(length, 0, device=self.model.device))[0]
        return (relative + middle).clamp(0, 2 * middle - 1)

    def _by_head(self, x: Float[Tensor, "token d_model"]) -> Heads:
        return x.unflatten(1, (self._heads, -1)).transpose(0, 1)


def _entailment(pair: _Pair, relations: Tensor, states: Tensor, summaries: Sequence[Sequence[Tensor]]) -> Entailment:
    shares, peaks, pointers = zip(*summaries, strict=True)
    tensors = relations, states, torch.cat(shares, 1), torch.cat(peaks, 1), torch.stack(pointers, 1)
    arrays = [tensor.float().cpu().numpy() for tensor in tensors]
    return Entailment._make([*arrays, pair.offsets[pair.kept[1:]], pair.offsets[pair.premise]])


def _pattern(
    queries: Heads, keys: Heads, distances: Int[Tensor, "query key"], far_queries: Heads, far_keys: Heads
) -> Float[Tensor, "head query key"]:
    """DeBERTa's three terms: content on content, content on position, and position on content."""
    middle, length = far_keys.shape[1] // 2, len(distances)
    used = slice(max(0, middle - length), middle + length)
    index = (distances - used.start).expand(len(queries), -1, -1)
    scores = queries @ keys.mT + (queries @ far_keys[:, used].mT).gather(2, index)
    scores += (far_queries[:, used] @ keys.mT).gather(1, index)
    return (scores / (3 * queries.shape[-1]) ** 0.5).softmax(-1)
