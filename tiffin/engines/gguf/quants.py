"""Takes GGML's blocks apart into levels and scales, which the native engine packs in its own order.

A weight is `scale * level - minimum`. The functions take a row of bytes for each of GGML's blocks.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tiffin.engines.cpu.kernels import codes

Array = Any
Parts = tuple[Array, list[Array]]  # This has the levels, and then what `codes.BLOCK_FORMATS` calls halves.


def _half(blocks: Array, at: int) -> Array:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view(np.float16).astype(np.float32)


def _fields(data: Array, run: int, bits: int) -> Array:
    """Each run of bytes holds the lowest field of that many weights, then the next field of as many more, and so on."""
    runs = data.reshape(len(data), -1, 1, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (runs >> shifts & (1 << bits) - 1).reshape(len(data), -1)


def _five_bits(data: Array) -> Array:
    return _fields(data[:, 4:], 16, 4) | np.unpackbits(data[:, :4], axis=1, bitorder="little") << 4


def _k_halves(blocks: Array) -> list[Array]:
    """Reads the eight scales and minimums of Q4_K or Q5_K. Each has six bits, and the last four are in two pieces."""
    scales, minimums, shared = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.hstack([scales & 63, shared & 15 | scales >> 6 << 4])
    minimums = np.hstack([minimums & 63, shared >> 4 | minimums >> 6 << 4])
    return [_half(blocks, 0) * scales, _half(blocks, 2) * minimums]


def _q6_k(blocks: Array) -> Parts:
    scales = _half(blocks, 208) * blocks[:, 192:208].view(np.int8)
    return _fields(blocks[:, :128], 64, 4) | _fields(blocks[:, 128:192], 32, 2) << 4, [scales[:, ::2], scales[:, 1::2]]


# Each of GGML's types has the storage that holds it, its block's size in bytes, and its reader.
PACKED: dict[str, tuple[int, int, Callable[[Array], Parts]]] = {
    "Q4_0": (codes.Q4, 18, lambda x: (_fields(x[:, 2:], 16, 4), [_half(x, 0)])),
    "Q4_1": (codes.Q4_MIN, 20, lambda x: (_fields(x[:, 4:], 16, 4), [_half(x, 0), -_half(x, 2)])),
    "Q5_0": (codes.Q5, 22, lambda x: (_five_bits(x[:, 2:]), [_half(x, 0)])),
    "Q5_1": (codes.Q5_MIN, 24, lambda x: (_five_bits(x[:, 4:]), [_half(x, 0), -_half(x, 2)])),
    "Q8_0": (codes.Q8, 34, lambda x: (x[:, 2:] ^ 128, [_half(x, 0)])),
    "Q4_K": (codes.Q4_MIN, 144, lambda x: (_fields(x[:, 16:], 32, 4), _k_halves(x))),
    "Q5_K": (codes.Q5_MIN, 176, lambda x: (_fields(x[:, 48:], 32, 4) | _fields(x[:, 16:48], 32, 1) << 4, _k_halves(x))),
    "Q6_K": (codes.Q6, 210, _q6_k),
}
