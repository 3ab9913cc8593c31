"""Attention of a few queries of one sequence and one key head to a cache of blocks.

A query is a token's head: the heads that share a key head count as more tokens. A block of keys is a panel of weights.
"""

from typing import Any

import numpy as np

from tiffin.engines.native.codes import FLOAT32, SPAN_QUERIES
from tiffin.engines.native.cpu import LANES, PANEL_COLUMNS, PANEL_VECTORS, TILE_ROWS
from tiffin.engines.native.rows import cache_of, exp
from tiffin.engines.native.tiles import tile_product
from tiffin.engines.native.vectors import (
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

_RUN_BLOCKS = 8  # whose values stay in the first cache
_LINE_BYTES = 64

_wide, _narrow = (tile_product(FLOAT32, vectors, of_layer=False) for vectors in (PANEL_VECTORS, 1))


@kernel
def attend(operation: Any, operands: Any, unit: int, thread: int) -> None:
    spans, x, out = operands[operation.spans], operands[operation.x], operands[operation.out]
    key_head, number = divmod(unit, spans.rows)
    span, size, group = spans.at + number * spans.stride, operation.head_size, operation.heads // operation.key_heads
    first, rows, table = load_int(span), load_int(span + 1), operands[operation.tables].at + load_int(span + 2)
    positions, bias = operands[operation.places].at, operands[operation.bias]
    start = _seen(operation, span, load_int(positions + first // group))[0] // LANES
    stop = _seen(operation, span, load_int(positions + (first + rows - 1) // group))[1]
    blocks = -(-stop // LANES)

    scratch = operands[operation.scratch]
    features = scratch.at + thread * scratch.stride  # first the queries, and then what they have gathered
    shares, scores, stride = (
        features + SPAN_QUERIES * size,
        features + SPAN_QUERIES * (size + 1),
        (blocks + 1 | 1) * LANES,
    )
    for row in range(rows):
        token, head = divmod(first + row, group)
        query = x.at + token * x.stride + (key_head * group + head) * size
        for at in range(0, size, LANES):
            store(features + row * size + at, load(query + at) * operation.number)

    keys, values = cache_of(operation, operands[operation.cache], key_head)
    for index in range(start, blocks, PANEL_VECTORS):
        block = keys + load_int(table + index) * LANES * size
        gap = keys + load_int(table + min(index + 1, blocks - 1)) * LANES * size - block
        ahead = (
            keys + load_int(table + index + PANEL_VECTORS) * LANES * size
            if index + PANEL_VECTORS < blocks
            else values + load_int(table + start) * LANES * size
        )
        _times(True, rows, size, scores + index * LANES, stride, features, size, block, LANES, gap, 0, ahead)

    for row in range(rows):
        token, head = divmod(first + row, group)
        position, own = load_int(positions + token), scores + row * stride
        if bias.at:
            _add_bias(own, start, blocks, bias.at + (key_head * group + head) * bias.stride, bias.width, position)
        store_float(shares + row, np.float32(1) / _exponentiate(own, start, blocks, *_seen(operation, span, position)))

    # What lies outside the span's keys may be anything, even NaN.
    begin = opening = _seen(operation, span, load_int(positions + first // group))[0]
    while begin < stop:
        index = begin // LANES
        block, run = load_int(table + index), 1
        while run < _RUN_BLOCKS and index + run < blocks and load_int(table + index + run) == block + run:
            run += 1
        end, own = min(stop, (index + run) * LANES), values + (block * LANES + begin % LANES) * size
        ahead = values + load_int(table + min(index + run, blocks - 1)) * LANES * size
        for at in range(0, size, PANEL_COLUMNS):
            wide, goes_on, part = at + PANEL_COLUMNS <= size, begin > opening, ahead + at * (end - begin)
            _times(
                wide,
                rows,
                end - begin,
                features + at,
                size,
                scores + begin,
                stride,
                own + at,
                size,
                LANES,
                goes_on,
                part,
            )
        begin = end

    for row in range(rows):
        token, head = divmod(first + row, group)
        target = out.at + token * out.stride + (key_head * group + head) * size
        for at in range(0, size, LANES):
            store(target + at, load(features + row * size + at) * load_float(shares + row))


@inlined
def _seen(operation: Any, span: int, position: int) -> tuple[int, int]:
    """The keys that a token at this position attends to."""
    start, stop = load_int(span + 3), load_int(span + 4)
    if operation.causal:
        stop = min(stop, position + 1)
    return (max(start, stop - operation.window) if operation.window else start), stop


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
    """The table's middle is the token itself, and each of its ends is a vector of the farthest distance's bias."""
    for at in range(first * LANES, last * LANES, LANES):
        place = min(max(at - position + width // 2, 0), width - LANES)
        store(scores + at, load(scores + at) + load(by_distance + place))


@inlined
def _exponentiate(scores: int, first: int, last: int, start: int, stop: int) -> float:
    """A softmax, but for the division by the sum, which it returns."""
    tops, sums = splat(-np.inf), splat(0)
    for at in range(first * LANES, last * LANES, LANES):
        tops = maximum(between(load(scores + at), start - at, stop - at, -np.inf), tops)
    top = largest(tops)
    for at in range(first * LANES, last * LANES, LANES):
        weights = between(exp(load(scores + at) - top), start - at, stop - at, 0)
        store(scores + at, weights)
        sums = sums + weights
    return total(sums)
