"""The pieces of a step. None allocates, and none lets one token's result depend on another's."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np

from tiffin.engines.generation.blocks import BLOCK_TOKENS
from tiffin.engines.generation.native.intrinsics import PANEL_COLUMNS, TILE_ROWS, tile_product

Array = Any
F = TypeVar("F", bound=Callable[..., Any])

_ROWS_IN_CACHE = 96
_NEGLIGIBLE = np.float32(-60)  # smaller weights would make denormal products, which are slow
_NO_BIAS = np.zeros(BLOCK_TOKENS, np.float32)
f32 = np.float32

_panel_product = tile_product(PANEL_COLUMNS)
_block_product = tile_product(BLOCK_TOKENS)


def kernel(function: F, cache: bool = False) -> F:
    # Without `_nrt=False`, threads would fight over the reference count of every array.
    options = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy", "_nrt": False}
    return numba.njit(function, nogil=True, cache=cache, no_cpython_wrapper=not cache, **options)


@kernel
def share(count: int, task: int, tasks: int) -> tuple[int, int]:
    return count * task // tasks, count * (task + 1) // tasks


@kernel
def linear(out: Array, x: Array, panels: Array, bias: Array, keep: bool, task: int, tasks: int) -> None:
    first, last = share(len(panels), task, tasks)
    depth = panels.shape[1]
    for top in range(0, len(out), _ROWS_IN_CACHE):
        height = min(_ROWS_IN_CACHE, len(out) - top)
        tiles = (height + TILE_ROWS - 1) // TILE_ROWS
        for panel in range(first, last):
            column, upcoming = panel * PANEL_COLUMNS, panels[min(panel + 1, len(panels) - 1)]
            for tile in range(tiles):
                start, end = share(height, tile, tiles)
                target, ahead = out[top + start : top + end, column:], upcoming[depth * tile // tiles :]
                _panel_product(target, x[top + start :], panels[panel], bias[column:], keep, ahead, tiles)


@kernel
def normalize(out: Array, x: Array, scale: Array, epsilon: float, centred: bool) -> None:
    """A layer norm without its bias if `centred`, and otherwise an RMS norm."""
    size, mean, squares = len(scale), f32(0), f32(0)
    if centred:
        for at in range(size):
            mean += x[at]
        mean /= f32(size)
    for at in range(size):
        squares += (x[at] - mean) * (x[at] - mean)
    factor = f32(1) / np.sqrt(squares / f32(size) + f32(epsilon))
    for at in range(size):
        out[at] = (x[at] - mean) * factor * scale[at]


@kernel
def rotate(x: Array, cosines: Array, sines: Array) -> None:
    low, high = x, x[len(sines) :]
    for at in range(len(sines)):
        low[at], high[at] = low[at] * cosines[at] - high[at] * sines[at], high[at] * cosines[at] + low[at] * sines[at]


@kernel
def exp(x: Any) -> Any:
    """Good to a few units of float32's last place. libm's would keep a loop from being vectorized."""
    x = min(max(x, f32(-80)), f32(80))
    twos = np.floor(x * f32(1.442695041) + f32(0.5))
    r = x - twos * f32(0.693359375) + twos * f32(2.12194440e-4)
    series = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    return series * np.int32((np.int32(twos) + np.int32(127)) << np.int32(23)).view(np.float32)


@kernel
def gated_silu(gate: Array, up: Array) -> None:
    for at in range(len(gate)):
        gate[at] = up[at] * gate[at] / (f32(1) + exp(-gate[at]))


@kernel
def tanh_gelu(x: Array) -> None:
    for at in range(len(x)):
        x[at] /= f32(1) + exp(f32(-1.5957691216) * (x[at] + f32(0.044715) * x[at] * x[at] * x[at]))


@kernel
def softmax(x: Array) -> None:
    top, total = x[0], f32(0)
    for at in range(len(x)):
        top = x[at] if x[at] > top else top
    for at in range(len(x)):
        x[at] = exp(x[at] - top) if x[at] - top > _NEGLIGIBLE else f32(0)
        total += x[at]
    for at in range(len(x)):
        x[at] /= total


@kernel
def attend(
    out: Array, queries: Array, keys: Array, values: Array, table: Array, positions: Array, window: int, scores: Array
) -> None:
    """For a few consecutive queries of one sequence and one key head. A block of keys is a panel of weights."""
    rows, end = len(queries), positions[len(queries) - 1] + 1
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    first, last = max(0, positions[0] + 1 - window) // BLOCK_TOKENS, (end - 1) // BLOCK_TOKENS
    for index in range(first, last + 1):
        block, upcoming, column = keys[table[index]], keys[table[min(index + 1, last)]], index * BLOCK_TOKENS
        for tile in range(tiles):
            top, bottom = share(rows, tile, tiles)
            _block_product(scores[top:bottom, column:], queries[top:bottom], block, _NO_BIAS, False, upcoming, 1)
    for row in range(rows):
        start, stop = max(0, positions[row] + 1 - window), positions[row] + 1
        softmax(scores[row][start:stop])
        scores[row][first * BLOCK_TOKENS : start] = 0
        scores[row][stop:end] = 0
    for index in range(first, last + 1):
        column, upcoming = index * BLOCK_TOKENS, values[table[min(index + 1, last)]]
        block = values[table[index]][: end - column]  # what lies beyond may be anything, even NaN
        for tile in range(tiles):
            top, bottom = share(rows, tile, tiles)
            weights = scores[top:bottom, column:]
            for at in range(0, out.shape[1], BLOCK_TOKENS):
                target = out[top:bottom, at:]
                _block_product(target, weights, block[:, at:], _NO_BIAS, index > first, upcoming[:, at:], 1)
