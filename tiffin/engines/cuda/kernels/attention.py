"""Attention for prefill, decode and encoders, as one kernel.

A query is a token's head, and the heads that share a KV head count as more tokens. So a tile reads its keys once.
A span is five numbers: the first query of a tile, how many it has, where its sequence's keys start (in the block
tables, or else among the rows), and the range of the keys that it may see.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from tiffin.engines.generation.blocks import BLOCK_TOKENS

SPAN_WORDS = 5
_UNLIMITED = 1 << 29
_MAX_SPLITS = 32
_PROGRAMS_PER_PROCESSOR = 4
_INTERPRETER_PROCESSORS = 2


class Heads(NamedTuple):
    queries: int
    kv: int
    size: int

    @property
    def group(self) -> int:
        return self.queries // self.kv

    @property
    def padded(self) -> int:
        return max(16, triton.next_power_of_2(self.size))

    def tile_queries(self, dtype: torch.dtype, decodes: bool) -> int:
        """Returns a tile's queries. A tile must fit the 99 KB of shared memory of the smallest supported cards."""
        if decodes:
            return max(16, triton.next_power_of_2(self.group))
        return 64 if self.padded * dtype.itemsize <= 512 else 32

    def tile_keys(self, dtype: torch.dtype) -> int:
        return min(64, 16384 // (self.padded * dtype.itemsize))


class Scoring(NamedTuple):
    scale: float
    back: int | None
    ahead: int | None
    soft_cap: float | None = None
    sinks: torch.Tensor | None = None  # Each head has one more score, which takes weight and gives no value.
    distance_bias: torch.Tensor | None = None  # The axes are head and distance, with distance 0 in the middle.


class BatchLayout(NamedTuple):
    """Says where a batch's sequences lie."""

    spans: torch.Tensor
    positions: torch.Tensor
    tables: torch.Tensor | None  # Without block tables, a sequence's keys are neighbouring rows.
    decodes: bool  # In a decode step, each sequence has one token.
    horizons: torch.Tensor | None = None  # If given, a token looks ahead from this position in place of its own.


def make_spans(counts: Any, keys: Sequence[Any], group: int, tile: int) -> Any:
    """Cuts sequences of `counts` tokens into tiles. `keys` holds the last three numbers of each one's spans."""
    queries = counts * group
    tiles = -(-queries // tile)
    done = (np.arange(tiles.sum()) - (tiles.cumsum() - tiles).repeat(tiles)) * tile
    firsts, left = (queries.cumsum() - queries).repeat(tiles) + done, queries.repeat(tiles) - done
    return np.stack([firsts, np.minimum(left, tile), *(each.repeat(tiles) for each in keys)], axis=1).ravel()


def attend(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, heads: Heads, layout: BatchLayout, scoring: Scoring
) -> torch.Tensor:
    """Attends. Queries have a row for each token; keys and values have one for each KV cache slot, or each token."""
    tokens, spans, bias = len(queries), len(layout.spans) // SPAN_WORDS, scoring.distance_bias
    out = parts = queries.new_empty(tokens, heads.queries * heads.size)
    # A few sequences would leave most of the card idle, so each one's keys are split among programs.
    wanted = _PROGRAMS_PER_PROCESSOR * _processors(queries.device) // (spans * heads.kv)
    splits, totals = max(1, min(_MAX_SPLITS, wanted)) if layout.decodes else 1, None
    if splits > 1:
        totals = queries.new_empty(tokens * heads.queries * splits, dtype=torch.float32)
        parts = totals.new_empty(len(totals), heads.size)
    back, ahead = (_UNLIMITED if each is None else each for each in (scoring.back, scoring.ahead))
    _attend[spans, heads.kv, splits](
        parts, totals, queries, keys, values, layout.spans, layout.tables, layout.positions, layout.horizons, bias,
        scoring.sinks, float(scoring.scale), back, ahead,
        SOFT_CAP=float(scoring.soft_cap or 0), FARTHEST=0 if bias is None else bias.shape[1] // 2,
        QUERY_STRIDE=queries.stride(0), KV_STRIDE=keys.stride(0), HEADS=heads.queries, GROUP=heads.group,
        SIZE=heads.size, PADDED=heads.padded, BLOCK=BLOCK_TOKENS,
        QUERIES=heads.tile_queries(queries.dtype, layout.decodes), KEYS=heads.tile_keys(queries.dtype),
        num_warps=4 if heads.padded <= 128 else 8, num_stages=2,
    )  # fmt: skip
    if splits > 1:
        _merge[(tokens * heads.queries,)](
            out, parts, totals, splits, SIZE=heads.size, PADDED=heads.padded, MAX_SPLITS=_MAX_SPLITS
        )
    return out


@functools.cache
def _processors(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETER_PROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count


@triton.jit(do_not_specialize=["back", "ahead"])
def _attend(
    out: tl.tensor, totals: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor, spans: tl.tensor,
    tables: tl.tensor, positions: tl.tensor, horizons: tl.tensor, distance_bias: tl.tensor, sinks: tl.tensor,
    scale: tl.tensor, back: tl.tensor, ahead: tl.tensor,
    SOFT_CAP: tl.constexpr, FARTHEST: tl.constexpr, QUERY_STRIDE: tl.constexpr, KV_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    span, kv_head, split = spans + tl.program_id(0) * 5, tl.program_id(1), tl.program_id(2)
    numbers = tl.load(span) + tl.arange(0, QUERIES)
    live, origin = tl.arange(0, QUERIES) < tl.load(span + 1), tl.load(span + 2)
    tokens, heads = (numbers // GROUP).to(tl.int64), kv_head * GROUP + numbers % GROUP
    features = tl.arange(0, PADDED)[None, :]
    own = tl.load(positions + tokens, live, 0)
    horizon = own
    if horizons is not None:
        horizon = tl.load(horizons + tokens, live, 0)
    start = tl.maximum(tl.load(span + 3), tl.min(tl.where(live, own, 1 << 30)) - back)
    stop = tl.minimum(tl.load(span + 4), tl.max(horizon) + ahead + 1)
    if totals is not None:
        share = tl.cdiv(tl.maximum(stop - start, 0), tl.num_programs(2) * KEYS) * KEYS
        start += split * share
        stop = tl.minimum(stop, start + share)

    used = live[:, None] & (features < SIZE)
    query = tl.load(queries + (tokens * QUERY_STRIDE + heads * SIZE)[:, None] + features, used, 0.0)
    best = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, PADDED], tl.float32)
    if sinks is not None:
        best = tl.where(split == 0, tl.load(sinks + heads).to(tl.float32), best)
        total = tl.where(split == 0, total + 1, total)
    for first in range(start, stop, KEYS):
        at = first + tl.arange(0, KEYS)
        inside = at < stop  # Other slots may hold anything, even NaN.
        if tables is not None:
            slots = tl.load(tables + origin + at // BLOCK, inside, 0).to(tl.int64) * BLOCK + at % BLOCK
        else:
            slots = (origin + at).to(tl.int64)
        places = (slots * KV_STRIDE + kv_head * SIZE)[:, None] + features
        present = inside[:, None] & (features < SIZE)
        scores = tl.dot(query, tl.trans(tl.load(keys + places, present, 0.0)), input_precision="ieee") * scale
        if SOFT_CAP > 0:
            scores = SOFT_CAP * (2 * tl.sigmoid(scores * (2 / SOFT_CAP)) - 1)
        distances = at[None, :] - own[:, None]
        if distance_bias is not None:
            nearest = tl.minimum(tl.maximum(distances, -FARTHEST), FARTHEST) + FARTHEST
            scores += tl.load(distance_bias + heads[:, None] * (2 * FARTHEST + 1) + nearest)
        seen = inside[None, :] & (at[None, :] <= horizon[:, None] + ahead) & (distances >= -back)
        scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(best, tl.max(scores, 1))
        fade, weights = tl.exp(best - higher), tl.exp(scores - higher[:, None])
        value = tl.load(values + places, present, 0.0)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        best = higher

    total = tl.maximum(total, 1e-30)  # A row of padding, or an empty split, has seen nothing.
    rows = (tokens * HEADS + heads) * tl.num_programs(2) + split
    tl.store(out + rows[:, None] * SIZE + features, mixed / total[:, None], used)
    if totals is not None:
        tl.store(totals + rows, best + tl.log(total), live)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out: tl.tensor, parts: tl.tensor, totals: tl.tensor, splits: tl.tensor,
    SIZE: tl.constexpr, PADDED: tl.constexpr, MAX_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Merges the splits' results, each weighted by its softmax total, which `totals` holds as a logarithm."""
    query, features = tl.program_id(0), tl.arange(0, PADDED)
    rows, live = query * splits + tl.arange(0, MAX_SPLITS), tl.arange(0, MAX_SPLITS) < splits
    logarithms = tl.load(totals + rows, live, -float("inf"))
    weights = tl.exp(logarithms - tl.max(logarithms))
    part = tl.load(parts + rows[:, None] * SIZE + features[None, :], live[:, None] & (features[None, :] < SIZE), 0.0)
    tl.store(out + query * SIZE + features, tl.sum(part * weights[:, None], 0) / tl.sum(weights), features < SIZE)
