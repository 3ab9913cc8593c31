"""One kernel between the projection and attention: the norms of the heads, the rotation, and the KV write."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tiffin.engines.cuda.kernels.attention import Heads

_TOKENS = 16


class Positioning(NamedTuple):
    angles: torch.Tensor | None = None  # Each position's row holds its cosines and then its sines.
    query_norm: torch.Tensor | None = None
    key_norm: torch.Tensor | None = None
    epsilon: float = 0.0


def write_kv(
    qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    cache: torch.Tensor,
    slots: torch.Tensor | None,
    positions: torch.Tensor,
    heads: Heads,
    positioning: Positioning,
) -> torch.Tensor:
    """Writes the KV cache and returns the queries. Slot -1 marks padding. Without slots, each token has its own row."""
    (queries, keys, values), (angles, query_norm, key_norm, epsilon) = qkv, positioning
    changed_heads = 0 if angles is None and query_norm is None else heads.queries
    out = queries.new_empty(queries.shape) if changed_heads else queries
    _write_kv[triton.cdiv(len(keys), _TOKENS), changed_heads + heads.kv](
        out, cache[0], cache[1], queries, keys, values, slots, positions, angles, query_norm, key_norm,
        len(keys), float(epsilon),
        QUERY_STRIDE=queries.stride(0), KV_STRIDE=keys.stride(0), HEADS=changed_heads, KV_HEADS=heads.kv,
        SIZE=heads.size, PADDED=heads.padded, PAIRS=0 if angles is None else angles.shape[1] // 2, TOKENS=_TOKENS,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _write_kv(
    out: tl.tensor, key_cache: tl.tensor, value_cache: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    values: tl.tensor, slots: tl.tensor, positions: tl.tensor, angles: tl.tensor, query_norm: tl.tensor,
    key_norm: tl.tensor, count: tl.tensor, epsilon: tl.tensor,
    QUERY_STRIDE: tl.constexpr, KV_STRIDE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr, PADDED: tl.constexpr, PAIRS: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    head, features = tl.program_id(1), tl.arange(0, PADDED)[None, :]
    used = (tokens < count) & (features < SIZE)
    own = tl.load(positions + tokens, tokens < count, 0).to(tl.int64)
    if head < HEADS:
        rows = queries + tokens * QUERY_STRIDE + head * SIZE
        query = _positioned(rows, features, used, own, angles, query_norm, epsilon, SIZE, PAIRS)
        tl.store(out + (tokens * HEADS + head) * SIZE + features, query, used)
    else:
        slot = tokens
        if slots is not None:
            slot = tl.load(slots + tokens, tokens < count, -1).to(tl.int64)
        source = tokens * KV_STRIDE + (head - HEADS) * SIZE
        target = (slot * KV_HEADS + head - HEADS) * SIZE + features
        key = _positioned(keys + source, features, used, own, angles, key_norm, epsilon, SIZE, PAIRS)
        tl.store(key_cache + target, key, used & (slot >= 0))
        tl.store(value_cache + target, tl.load(values + source + features, used, 0.0), used & (slot >= 0))


@triton.jit
def _positioned(
    rows: tl.tensor, features: tl.tensor, used: tl.tensor, positions: tl.tensor, angles: tl.tensor, norm: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr, PAIRS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    x = tl.load(rows + features, used, 0.0).to(tl.float32)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1)[:, None] / SIZE + epsilon)
        x *= factor * tl.load(norm + features, features < SIZE, 0.0).to(tl.float32)
    if angles is not None:
        turns, low = features < 2 * PAIRS, features < PAIRS
        partners = tl.where(low, features + PAIRS, features - PAIRS)
        partner = tl.load(rows + partners, used & turns, 0.0).to(tl.float32)
        if norm is not None:
            partner *= factor * tl.load(norm + partners, turns, 0.0).to(tl.float32)
        cosines = angles + positions * (2 * PAIRS) + tl.where(low, features, partners)
        sine = tl.load(cosines + PAIRS, used & turns, 0.0)
        x = x * tl.load(cosines, used & turns, 1.0) + partner * tl.where(low, -sine, sine)
    return x
