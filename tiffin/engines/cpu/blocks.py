"""Lays out weights of 4 to 8 bits that come in blocks of 32, each with its own scale.

A strip is as many columns as one register has lanes. For each block, it has rows of words and then rows of halves. A
word holds four of a column's levels, one in each byte. Below 8 bits, a byte's second nibble belongs to the word four
rows on, and the fifth and sixth bits have rows of their own.
"""

from typing import Any

import numpy as np

from tiffin.engines.cpu.kernels.codes import BLOCK, BLOCK_FORMATS
from tiffin.engines.cpu.kernels.features import INT8_OFFSET, STRIP_COLUMNS

Array = Any


def column_bytes(storage: int, depth: int) -> int:
    bits, halves, _ = BLOCK_FORMATS[storage]
    return depth // BLOCK * (4 * bits + 2 * halves)


def lay_out(storage: int, levels: Array, halves: Array) -> Array:
    """Takes whole strips of columns, each column with its levels and its blocks' halves. Returns their bytes."""
    bits, strips = BLOCK_FORMATS[storage].bits, len(levels) // STRIP_COLUMNS
    words = np.ascontiguousarray(levels).view(np.uint32).reshape(strips, STRIP_COLUMNS, -1, 8).transpose(0, 2, 3, 1)
    if bits == 8:
        rows: list[Array] = [words ^ np.uint32(0x01010101 * (128 - INT8_OFFSET))]
    else:
        low, high, extra = words & 0x0F0F0F0F, words >> 4 & 0x03030303, bits - 4
        rows = [low[:, :, :4] | low[:, :, 4:] << 4]
        if extra:
            shifted = high.reshape(strips, -1, extra, 8 // extra, STRIP_COLUMNS) << _shifts(extra)[:, None]
            rows.append(np.bitwise_or.reduce(shifted, axis=3))
    rows.append(halves.astype(np.float16).reshape(strips, STRIP_COLUMNS, -1, halves.shape[2]).transpose(0, 2, 3, 1))
    blocks = [np.ascontiguousarray(each).reshape(strips, words.shape[1], -1).view(np.uint8) for each in rows]
    return np.concatenate(blocks, axis=2)


def read_columns(storage: int, panels: Array, depth: int, columns: Array) -> Array:
    """Returns some columns' weights as float32, which is how an embedding table is read."""
    (bits, count, zero), (strip, lane) = BLOCK_FORMATS[storage], np.divmod(columns.ravel(), STRIP_COLUMNS)
    blocks = panels.view(np.uint8).reshape(-1, depth // BLOCK, STRIP_COLUMNS * (4 * bits + 2 * count))
    split = 4 * bits * STRIP_COLUMNS
    words = blocks[..., :split].view(np.uint32).reshape(len(blocks), -1, bits, STRIP_COLUMNS)[strip, :, :, lane]
    halves = blocks[..., split:].view(np.float16).reshape(len(blocks), -1, count, STRIP_COLUMNS)[strip, :, :, lane]
    if bits == 8:
        levels = words ^ np.uint32(0x01010101 * (128 - INT8_OFFSET))
    else:
        levels = np.concatenate([words[..., :4], words[..., :4] >> 4], axis=2) & 0x0F0F0F0F
        if extra := bits - 4:
            high = words[..., 4:, None] >> _shifts(extra) & 0x01010101 * (2**extra - 1)
            levels |= high.reshape(levels.shape) << 4
    values, halves = np.ascontiguousarray(levels).view(np.uint8).astype(np.float32), halves.astype(np.float32)
    if zero is None:
        values = values * halves[..., :1] - halves[..., 1:]
    else:
        values = (values - zero) * halves.repeat(BLOCK // count, axis=2)
    return values.reshape(*columns.shape, depth)


def to_four_bits(rows: Array) -> tuple[Array, Array]:
    """Rounds each block to sixteen levels, and fits their scale and minimum by least squares."""
    blocks = rows.reshape(len(rows), -1, BLOCK)
    least = blocks.min(axis=2, keepdims=True)
    levels = np.rint((blocks - least) * (15 / np.maximum(np.ptp(blocks, axis=2, keepdims=True), 1e-30)))
    centred = levels - (middle := levels.mean(axis=2, keepdims=True))
    scales = (centred * blocks).sum(axis=2, keepdims=True) / np.maximum((centred**2).sum(axis=2, keepdims=True), 1)
    minimums = scales * middle - blocks.mean(axis=2, keepdims=True)
    return levels.astype(np.uint8).reshape(rows.shape), np.concatenate([scales, minimums], axis=2)


def _shifts(bits: int) -> Array:
    return np.arange(0, 8, bits, dtype=np.uint32)
