"""CUDA's operations, which launch cuBLAS and Triton. None of them waits for the device, so a pass can be captured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import torch
from torch.nn import functional

from tiffin.engines.architectures.spec import (
    Activation,
    Attention,
    Dense,
    Embeddings,
    Head,
    HeadFunction,
    HeadStep,
    Norm,
    Pooling,
    Rotary,
)
from tiffin.engines.cuda.kernels import rows
from tiffin.engines.cuda.kernels.attention import BatchLayout, Heads, Scoring, attend
from tiffin.engines.cuda.kernels.kv_write import Positioning, write_kv
from tiffin.engines.cuda.weights import DeviceWeights

_HEAD_ROWS = 2048  # A step of a head may score the whole vocabulary for each token.
HEAD_FUNCTIONS: dict[HeadFunction, Callable[[torch.Tensor], torch.Tensor]] = {
    "identity": lambda x: x,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "log1p": torch.log1p,
    "difference": lambda x: x[:, :1] - x[:, 1:],
    "normalize": lambda x: functional.normalize(x, dim=-1),
}


class DeviceBatch(NamedTuple):
    ids: torch.Tensor
    table_rows: torch.Tensor  # This is each token's row in a learned table of positions.
    layout: BatchLayout
    wanted: torch.Tensor  # `gather` keeps these rows.
    slots: torch.Tensor | None = None  # Only a decoder has KV cache slots.
    types: torch.Tensor | None = None  # Only an encoder has token types.
    ranges: torch.Tensor | None = None  # An encoder pools each sequence over its range of rows.
    embedded: torch.Tensor | None = None  # If given, these rows take the place of the ids' scaled embeddings.


@dataclass(slots=True)
class Activations:
    """A row for each token, with any pending work on the rows that the next kernel will fuse into its own."""

    values: torch.Tensor
    addend: torch.Tensor | None = None  # The next norm adds this to the values.
    by_head: bool = False  # If set, the KV write applies `norm` and `rotary`.
    norm: Norm | None = None
    rotary: Rotary | None = None

    def summed(self) -> torch.Tensor:
        if self.addend is not None:
            self.values, self.addend = self.values + self.addend, None
        return self.values


class CudaOps:
    def __init__(
        self,
        weights: DeviceWeights,
        batch: DeviceBatch,
        cache: Sequence[torch.Tensor] = (),
        by_layer: Sequence[DeviceBatch] = (),
    ) -> None:
        """A decoder has a KV cache for each layer, whose axes are keys or values, slot, and feature.

        If its layers do not all have the same slots and block tables, `by_layer` has each one's.
        """
        self._by_layer = by_layer
        self._weights = weights
        self._batch = batch
        self._cache = cache

    def embed(self, embeddings: Embeddings) -> Activations:
        weights, batch = self._weights, self._batch
        if (x := batch.embedded) is None:
            x = functional.embedding(batch.ids, weights[f"{embeddings.words}.weight"])
            if embeddings.scale != 1:
                x *= embeddings.scale
        if embeddings.types and batch.types is not None:
            x += functional.embedding(batch.types, weights[f"{embeddings.types}.weight"])
        if not embeddings.positions:
            return Activations(x)
        return Activations(x, functional.embedding(batch.table_rows, weights[embeddings.positions]))

    def linear(self, x: Activations, names: Sequence[str], residual: Activations | None = None) -> Activations:
        product = functional.linear(x.summed(), *self._weights.of(names))
        return Activations(residual.summed(), product) if residual else Activations(product)

    def split(self, x: Activations, attention: Attention) -> list[Activations]:
        return [Activations(part, by_head=True) for part in x.values.split(list(attention.widths), 1)]

    def norm(
        self, x: Activations, norm: Norm, in_place: bool = False, residual: Activations | None = None
    ) -> Activations:
        if x.by_head:
            return replace(x, norm=norm)
        normed = rows.normalize(x.values, x.addend, *self._weights.of_part(norm), norm, keeps_sum=not in_place)
        x.addend = None
        return Activations(residual.summed(), normed) if residual else Activations(normed)

    def rope(self, x: Activations, rotary: Rotary, head_size: int) -> Activations:
        return replace(x, rotary=rotary)

    def attention(
        self,
        queries: Activations,
        keys: Activations,
        values: Activations,
        attention: Attention,
        layer: int,
        wanted_only: bool,
    ) -> Activations:
        weights, heads = self._weights, heads_of(attention)
        batch = self._by_layer[layer] if self._by_layer else self._batch
        q, k, v = queries.values, keys.values, values.values
        if self._cache or keys.rotary or keys.norm:
            cache = self._cache[layer] if self._cache else k.new_empty(2, *k.shape)
            norms = (weights.of_part(each)[0] if each else None for each in (queries.norm, keys.norm))
            query_norm, key_norm = norms
            angles = weights.angles[keys.rotary] if keys.rotary else None
            positioning = Positioning(angles, query_norm, key_norm, keys.norm.epsilon if keys.norm else 0)
            q = write_kv((q, k, v), cache, batch.slots, batch.layout.positions, heads, positioning)
            k, v = cache
        bias = weights.distance_biases[attention.distance_bias] if attention.distance_bias else None
        scoring = Scoring(attention.scale, attention.back, attention.ahead, distance_bias=bias)
        return Activations(attend(q, k, v, heads, batch.layout, scoring))

    def cross_attention(self, queries: Activations, attention: Attention, layer: int) -> Activations:
        raise AssertionError("require_supported refuses cross-attention")

    def activate(self, x: Activations, function: Activation, gated: bool) -> Activations:
        return Activations(rows.activate(x.values, function, gated))

    def gather(self, x: Activations) -> Activations:
        return Activations(x.summed().index_select(0, self._batch.wanted))

    def pool(self, x: Activations, head: Head) -> Activations:
        def stepped(values: torch.Tensor) -> torch.Tensor:
            return reduce(self.head, head.token_steps, Activations(values)).values

        if head.reads_one_token or head.pooling == "none":  # `gather` has kept that one token already.
            return Activations(stepped(x.summed()).float())
        ranges = self._batch.ranges
        assert ranges is not None and head.pooling
        if not head.token_steps:
            return Activations(rows.pool(x.summed(), ranges, head.pooling))
        kind: Pooling = "max" if head.pooling == "max" else "sum"
        parts = (
            rows.pool(stepped(part), (ranges - at * _HEAD_ROWS).clamp(0, len(part)), kind)
            for at, part in enumerate(x.summed().split(_HEAD_ROWS))
        )
        pooled = reduce(torch.maximum if kind == "max" else torch.add, parts)
        return Activations(pooled / ranges.view(-1, 2).diff() if head.pooling == "mean" else pooled)

    def head(self, x: Activations, step: HeadStep) -> Activations:
        if isinstance(step, Dense):
            return Activations(functional.linear(x.summed(), *self._weights.of_part(step)))
        return self.norm(x, step) if isinstance(step, Norm) else Activations(HEAD_FUNCTIONS[step](x.values))


def heads_of(attention: Attention) -> Heads:
    return Heads(attention.heads, attention.kv_heads, attention.head_size)
