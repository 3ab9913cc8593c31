"""Computes attention for a few queries of one sequence and one KV head, over a KV cache of blocks.

A query is one head of one token, so heads that share a KV head count as more tokens. A block of keys is laid out
as a panel of weights is.
"""

from typing import Any

import numpy as np

from tiffin.engines.cpu.kernels.codes import FLOAT32, SPAN_QUERIES
from tiffin.engines.cpu.kernels.features import LANES, PANEL_COLUMNS, PANEL_VECTORS, TILE_ROWS
from tiffin.engines.cpu.kernels.rows import cache_of, exp
from tiffin.engines.cpu.kernels.tiles import tile_product
from tiffin.engines.cpu.kernels.vectors import (
    between,
    inlined,
    kernel,
    largest,
    load,
    load_float,
    load_int,
    maximum,
    splat,
    store,
    store_float,
    total,
)

_RUN_BLOCKS = 8  # The values of this many blocks stay in the L1 cache.
_LINE_BYTES = 64

_wide, _narrow = (tile_product(FLOAT32, vectors, of_layer=False) for vectors in (PANEL_VECTORS, 1))


@kernel
def attend(operation: Any, operands: Any, unit: int, thread: int) -> None:
    spans, x, out = operands[operation.spans], operands[operation.x], operands[operation.out]
    key_head, number = divmod(unit, spans.rows)
    span, size, group = spans.at + number * spans.stride, operation.head_size, operation.heads // operation.key_heads
    first, rows, table = load_int(span), load_int(span + 1), operands[operation.tables].at + load_int(span + 2)
    positions, bias, scratch = operands[operation.places].at, operands[operation.bias], operands[operation.scratch]
    horizons = operands[operation.weights].at
    start = _seen(operation, span, positions, horizons, first // group)[0]
    stop = _seen(operation, span, positions, horizons, (first + rows - 1) // group)[1]
    first_block, blocks = start // LANES, -(-stop // LANES)
    keys, values = cache_of(operation, operands[operation.cache], key_head)

    features = scratch.at + thread * scratch.stride  # This holds the queries first, and then their outputs.
    shares = features + SPAN_QUERIES * size
    scores, stride = shares + SPAN_QUERIES, (blocks + 1 | 1) * LANES
    for row in range(rows):
        token, head = divmod(first + row, group)
        query = x.at + token * x.stride + (key_head * group + head) * size
        for at in range(0, size, LANES):
            store(features + row * size + at, load(query + at) * operation.number)
    for index in range(first_block, blocks, PANEL_VECTORS):
        own, following = _block(table, index, size), index + PANEL_VECTORS
        gap = _block(table, min(index + 1, blocks - 1), size) - own
        if following < blocks:
            ahead = keys + _block(table, following, size)
        else:
            ahead = values + _block(table, first_block, size)
        _times(True, rows, size, scores + index * LANES, stride, features, size, keys + own, LANES, gap, 0, ahead)
    for row in range(rows):
        token, head = divmod(first + row, group)
        position, own = load_int(positions + token), scores + row * stride
        if bias.at:
            by_distance = bias.at + (key_head * group + head) * bias.stride
            _add_bias(own, first_block, blocks, by_distance, bias.width, position)
        whole = _exponentiate(own, first_block, blocks, *_seen(operation, span, positions, horizons, token))
        store_float(shares + row, np.float32(1) / whole if whole else whole)  # A padding token may see no key.
    _gather(features, rows, size, scores, stride, values, table, start, stop)
    for row in range(rows):
        token, head = divmod(first + row, group)
        target = out.at + token * out.stride + (key_head * group + head) * size
        for at in range(0, size, LANES):
            store(target + at, load(features + row * size + at) * load_float(shares + row))


@inlined
def _block(table: int, index: int, size: int) -> int:
    return load_int(table + index) * LANES * size


@inlined
def _gather(
    out: int, rows: int, size: int, weights: int, stride: int, values: int, table: int, start: int, stop: int
) -> None:
    """Sums the weighted values, a run of neighbouring blocks at a time. Slots outside the range may hold NaN."""
    begin, blocks = start, -(-stop // LANES)
    while begin < stop:
        index, run = begin // LANES, 1
        while run < min(_RUN_BLOCKS, blocks - index) and load_int(table + index + run) == load_int(table + index) + run:
            run += 1
        steps = min(stop, (index + run) * LANES) - begin
        own = values + _block(table, index, size) + begin % LANES * size
        ahead = values + _block(table, min(index + run, blocks - 1), size)
        for at in range(0, size, PANEL_COLUMNS):
            wide, adds, part = at + PANEL_COLUMNS <= size, int(begin > start), ahead + at * steps
            _times(wide, rows, steps, out + at, size, weights + begin, stride, own + at, size, LANES, adds, part)
        begin += steps


@inlined
def _seen(operation: Any, span: int, positions: int, horizons: int, token: int) -> tuple[int, int]:
    """Returns the range of keys that a token sees. It looks back from its position, and ahead from its horizon."""
    start, stop = load_int(positions + token) - operation.back, load_int(horizons + token) + operation.ahead + 1
    return max(load_int(span + 3), start), min(load_int(span + 4), stop)


@kernel
def _times(
    wide: bool, rows: int, steps: int, out: int, out_stride: int, x: int, x_stride: int,
    weights: int, stride: int, gap: int, adds: int, ahead: int,
) -> None:  # fmt: skip
    tiles = -(-rows // TILE_ROWS)
    (height, taller), pace = divmod(rows, tiles), _LINE_BYTES // tiles
    for tile in range(tiles):
        own = height + (tile < taller)
        if wide:
            _wide(own, steps, out, out_stride, x, x_stride, weights, stride, gap, adds, 0, 0, ahead, pace)
        else:
            _narrow(own, steps, out, out_stride, x, x_stride, weights, stride, gap, adds, 0, 0, ahead, pace)
        out, x, ahead = out + own * out_stride, x + own * x_stride, ahead + steps * PANEL_VECTORS * pace // 4


@inlined
def _add_bias(scores: int, first: int, last: int, by_distance: int, width: int, position: int) -> None:
    """Adds the distance bias. The table's middle is distance 0, and each end is a vector of the farthest bias."""
    for at in range(first * LANES, last * LANES, LANES):
        place = min(max(at - position + width // 2, 0), width - LANES)
        store(scores + at, load(scores + at) + load(by_distance + place))


@inlined
def _exponentiate(scores: int, first: int, last: int, start: int, stop: int) -> float:
    """Computes a softmax without dividing by the sum, and returns the sum."""
    tops, sums = splat(-np.inf), splat(0)
    for at in range(first * LANES, last * LANES, LANES):
        tops = maximum(between(load(scores + at), start - at, stop - at, -np.inf), tops)
    top = largest(tops)
    for at in range(first * LANES, last * LANES, LANES):
        weights = between(exp(load(scores + at) - top), start - at, stop - at, 0)
        store(scores + at, weights)
        sums = sums + weights
    return total(sums)
