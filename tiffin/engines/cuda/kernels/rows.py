"""The kernels that work on tokens' rows: a norm with the residual sum before it, activations, and pooling."""

import torch
import triton
import triton.language as tl

from tiffin.engines.architectures.spec import Activation, Norm, Pooling

_TILE = 4096
_POOLED_FEATURES = 128


def normalize(
    x: torch.Tensor,
    addend: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    norm: Norm,
    keeps_sum: bool,
) -> torch.Tensor:
    """Normalizes `x + addend`. With `keeps_sum`, that sum is also written to `x`."""
    (count, width), out = x.shape, torch.empty_like(x)
    padded = triton.next_power_of_2(width)
    rows = max(1, _TILE // padded)
    _normalize[(triton.cdiv(count, rows),)](
        out, x, addend, weight, bias, count, float(norm.epsilon),
        SCALE=float(norm.scale), KIND=norm.kind, KEEPS_SUM=keeps_sum and addend is not None,
        WIDTH=width, PADDED=padded, ROWS=rows, num_warps=8,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _normalize(
    out: tl.tensor, x: tl.tensor, addend: tl.tensor, weight: tl.tensor, bias: tl.tensor, count: tl.tensor,
    epsilon: tl.tensor,
    SCALE: tl.constexpr, KIND: tl.constexpr, KEEPS_SUM: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows, features = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, PADDED)[None, :]
    places, used = rows.to(tl.int64) * WIDTH + features, (rows < count) & (features < WIDTH)
    value = tl.load(x + places, used, 0.0).to(tl.float32)
    if addend is not None:
        value += tl.load(addend + places, used, 0.0).to(tl.float32)
    if KEEPS_SUM:
        tl.store(x + places, value, used)
    if KIND == "layer":
        value = tl.where(used, value - tl.sum(value, 1)[:, None] / WIDTH, 0.0)
    if KIND != "scale":
        value *= tl.rsqrt(tl.sum(value * value, 1)[:, None] / WIDTH + epsilon)
    value *= SCALE * tl.load(weight + features, features < WIDTH, 0.0).to(tl.float32)
    if bias is not None:
        value += tl.load(bias + features, features < WIDTH, 0.0).to(tl.float32)
    tl.store(out + places, value, used)


def activate(x: torch.Tensor, function: Activation, gated: bool) -> torch.Tensor:
    count, width = len(x), x.shape[1] // (1 + gated)
    out, features = x.new_empty(count, width), min(1024, triton.next_power_of_2(width))
    rows = _TILE // features
    _activate[triton.cdiv(count, rows), triton.cdiv(width, features)](
        out, x, count, FUNCTION=function, GATED=gated, WIDTH=width, FEATURES=features, ROWS=rows, num_warps=8
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _activate(
    out: tl.tensor, x: tl.tensor, count: tl.tensor,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, WIDTH: tl.constexpr, FEATURES: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    features = (tl.program_id(1) * FEATURES + tl.arange(0, FEATURES))[None, :]
    source, used = x + rows * (2 * WIDTH if GATED else WIDTH) + features, (rows < count) & (features < WIDTH)
    value = tl.load(source, used, 0.0).to(tl.float32)
    if FUNCTION == "gelu":
        value *= 0.5 + 0.5 * tl.erf(value * 0.7071067812)
    elif FUNCTION == "tanh_gelu":
        value *= tl.sigmoid(1.5957691216 * value * (1 + 0.044715 * value * value))
    elif FUNCTION == "quick_gelu":
        value *= tl.sigmoid(1.702 * value)
    elif FUNCTION == "silu":
        value *= tl.sigmoid(value)
    else:
        value = tl.where(value < 0, 0.0, value)  # This form keeps a NaN, so that an overflow is noticed.
    if GATED:
        value *= tl.load(source + WIDTH, used, 0.0).to(tl.float32)
    tl.store(out + rows * WIDTH + features, value, used)


def pool(x: torch.Tensor, ranges: torch.Tensor, pooling: Pooling) -> torch.Tensor:
    """Pools each sequence into a float32 row. `ranges` holds the first row and the end of each sequence."""
    out = x.new_empty(len(ranges) // 2, x.shape[1], dtype=torch.float32)
    _pool[len(out), triton.cdiv(x.shape[1], _POOLED_FEATURES)](
        out, x, ranges, POOLING=pooling, WIDTH=x.shape[1],
        FEATURES=_POOLED_FEATURES, ROWS=_TILE // _POOLED_FEATURES,
    )  # fmt: skip
    return out


@triton.jit
def _pool(
    out: tl.tensor, x: tl.tensor, ranges: tl.tensor,
    POOLING: tl.constexpr, WIDTH: tl.constexpr, FEATURES: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    sequence, features = tl.program_id(0), tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)
    start, stop = tl.load(ranges + 2 * sequence), tl.load(ranges + 2 * sequence + 1)
    sums = tl.zeros([ROWS, FEATURES], tl.float32)
    tops = tl.full([ROWS, FEATURES], -float("inf"), tl.float32)
    for first in range(start, stop, ROWS):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        used = (rows < stop) & (features[None, :] < WIDTH)
        value = tl.load(x + rows * WIDTH + features[None, :], used, 0.0).to(tl.float32)
        sums += value
        tops = tl.where(used, tl.maximum(tops, value), tops)
    pooled = tl.sum(sums, 0)
    if POOLING == "mean":
        pooled /= stop - start
    elif POOLING == "max":
        pooled = tl.max(tops, 0) + 0 * pooled  # A maximum alone would hide a NaN.
    tl.store(out + sequence * WIDTH + features, pooled, features < WIDTH)
