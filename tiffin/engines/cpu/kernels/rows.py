"""The operations that take one token's row at a time. A row is padded to whole vectors."""

from typing import Any

import numpy as np

from tiffin.engines.cpu.kernels import codes
from tiffin.engines.cpu.kernels.codes import BLOCK, BLOCK_WORDS, GROUP, GROUP_WORDS
from tiffin.engines.cpu.kernels.features import INT8_OFFSET, LANES
from tiffin.engines.cpu.kernels.vectors import (
    Vector,
    between,
    fma,
    inlined,
    kernel,
    largest,
    load,
    load_float,
    load_int,
    magnitude,
    maximum,
    minimum,
    partners,
    rounded,
    splat,
    store,
    store_bytes,
    store_float,
    store_int,
    total,
    two_to_the,
)

f32 = np.float32


@inlined
def exp(x: Vector) -> Vector:
    """Returns e ** x within a few ulps. It stops at e ** -60, because smaller values make slow denormal products."""
    x = minimum(80, maximum(-60, x))
    twos = rounded(x * 1.442695041)
    r = fma(twos, 2.12194440e-4, fma(twos, -0.693359375, x))
    series = fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6)
    return fma(fma(fma(series, r, 1 / 2), r, 1), r, 1) * two_to_the(twos)


@inlined
def _gelu(x: Vector) -> Vector:
    """Computes GELU with the error function of Abramowitz and Stegun's 7.1.26, which is good to 1.5e-7."""
    size = magnitude(x)
    t = 1 / fma(size, 0.3275911 * 0.5**0.5, 1)
    series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
    return fma(series * t * exp(x * x * -0.5), size * -0.5, maximum(0, x))


@inlined
def _activate(x: int, width: int, function: int, gated: int) -> None:
    """Activates a row in place. If gated, the row's second half multiplies the activation of its first."""
    width //= 1 + gated
    for at in range(x, x + width, LANES):
        value = load(at)
        if function == codes.GELU:
            value = _gelu(value)
        elif function == codes.RELU:
            value = maximum(0, value)
        else:
            gate = value * 1.702 if function == codes.QUICK_GELU else value
            if function == codes.TANH_GELU:
                gate = fma(value * value, 0.044715, 1) * value * 1.5957691216
            value = value / (exp(gate * -1) + 1)
        store(at, value * load(at + width) if gated else value)


@inlined
def _normalize(out: int, x: int, size: int, scale: int, bias: int, epsilon: float, kind: int, adds: int) -> None:
    sums, squares = splat(0), splat(0)
    if kind == codes.LAYER_NORM:
        for at in range(0, size, LANES):
            sums = sums + between(load(x + at), 0, size - at, 0)
    mean = total(sums) / f32(size)
    for at in range(0, size, LANES):
        apart = between(load(x + at) - mean, 0, size - at, 0)
        squares = fma(apart, apart, squares)
    factor = f32(1) if kind == codes.SCALE_ONLY else f32(1) / np.sqrt(total(squares) / f32(size) + f32(epsilon))
    for at in range(0, size, LANES):
        value = (load(x + at) - mean) * factor * load(scale + at)
        if bias:
            value = value + load(bias + at)
        store(out + at, value + load(out + at) if adds else value)


@inlined
def _reach(x: Vector) -> Vector:
    """Returns the sizes that must fit in 127 levels: each value's and, for PAIR_SUM, each pair's."""
    return maximum(magnitude(x), magnitude(x + partners(x)))


@inlined
def _quantize(out: int, x: int, width: int) -> None:
    for start in range(0, width, GROUP):
        sizes, sums, spoilt = splat(1e-30), splat(0), splat(0)
        for at in range(start, start + GROUP, LANES):
            value = between(load(x + at), 0, width - at, 0)
            sizes, spoilt = maximum(_reach(value), sizes), fma(value, 0, spoilt)
        top = largest(sizes)
        for at in range(start, start + GROUP, LANES):
            levels = rounded(maximum(between(load(x + at), 0, width - at, 0) * (f32(127) / top), -127))
            store_bytes(out + (at - start) // 4, levels)
            sums = sums + levels
        store_float(out + GROUP // 4, top / f32(127) + total(spoilt))  # The sum carries a NaN into the scale.
        store_int(out + GROUP // 4 + 1, total(sums) * f32(-INT8_OFFSET))
        out += GROUP_WORDS


@inlined
def _quantize_blocks(out: int, x: int, width: int) -> None:
    for at in range(x, x + width, BLOCK):
        low, high = load(at), load(at + LANES)
        top = largest(maximum(maximum(_reach(low), _reach(high)), 1e-30))
        scale = top / f32(127) + total(fma(low, 0, high * 0))  # The sum carries a NaN into the scale.
        low, high = rounded(maximum(low * (f32(127) / top), -127)), rounded(maximum(high * (f32(127) / top), -127))
        store_bytes(out, low)
        store_bytes(out + LANES // 4, high)
        first, second = total(low), total(high)
        store_float(out + BLOCK // 4, scale)
        store_float(out + BLOCK // 4 + 1, scale * (first + second))
        store_float(out + BLOCK // 4 + 2, scale * first)
        store_float(out + BLOCK // 4 + 3, scale * second)
        out += BLOCK_WORDS


@inlined
def _rotate(x: int, half: int, cosines: int) -> None:
    """Rotates one head in place. In memory, the sines follow the cosines."""
    whole = half - half % LANES
    for at in range(0, whole, LANES):
        low, high, cosine, sine = load(x + at), load(x + half + at), load(cosines + at), load(cosines + half + at)
        store(x + at, low * cosine - high * sine)
        store(x + half + at, high * cosine + low * sine)
    for at in range(whole, half):
        low, high = load_float(x + at), load_float(x + half + at)
        cosine, sine = load_float(cosines + at), load_float(cosines + half + at)
        store_float(x + at, low * cosine - high * sine)
        store_float(x + half + at, high * cosine + low * sine)


@inlined
def cache_of(operation: Any, cache: Any, key_head: int) -> tuple[int, int]:
    """Finds a head's keys, laid out [block, feature, token], and values, [block, token, feature], in LANES tokens."""
    keys = cache.at + 2 * (operation.layer * operation.key_heads + key_head) * cache.stride
    return keys, keys + cache.stride


@inlined
def _write_kv(operation: Any, cache: Any, slot: int, key: int, value: int) -> None:
    size = operation.head_size
    for head in range(operation.key_heads):
        keys, values = cache_of(operation, cache, head)
        column = keys + (slot - slot % LANES) * size + slot % LANES
        for at in range(size):
            store_float(column + at * LANES, load_float(key + head * size + at))
        for at in range(0, size, LANES):
            store(values + slot * size + at, load(value + head * size + at))


@kernel
def on_row(operation: Any, operands: Any, row: int) -> None:
    kind, source, target = operation.kind, operands[operation.x], operands[operation.out]
    weights, places = operands[operation.weights], operands[operation.places]
    x, out, width = source.at + row * source.stride, target.at + row * target.stride, source.width
    if kind == codes.NORMALIZE:
        size, bias = weights.width, operands[operation.bias].at
        for at in range(0, width, size):
            _normalize(out + at, x + at, size, weights.at, bias, operation.number, operation.variant, operation.adds)
    elif kind == codes.ACTIVATE:
        _activate(x, width, operation.variant, operation.gated)
    elif kind == codes.QUANTIZE and operation.variant != codes.INT8:
        _quantize_blocks(out, x, width)
    elif kind == codes.QUANTIZE:
        _quantize(out, x, width)
    elif kind == codes.GATHER:
        x = source.at + load_int(places.at + row) * source.stride
        for at in range(0, width, LANES):
            store(out + at, load(x + at))
    elif kind == codes.ROTATE:
        for at in range(x, x + width, operation.head_size):
            _rotate(at, weights.width // 2, weights.at + row * weights.stride)
    else:
        _write_kv(operation, operands[operation.cache], load_int(places.at + row), x, weights.at + row * weights.stride)
