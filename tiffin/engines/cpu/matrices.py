"""Weights in the layout that the kernels read: panels of a few columns, as floats of 32 or 16 bits, or as int8."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from tiffin.engines.cpu.kernels.codes import BFLOAT16, FLOAT16, FLOAT32, GROUP, INT8
from tiffin.engines.cpu.kernels.features import INT8_OFFSET, PANEL_COLUMNS

Array = Any

_CACHE_LINE = 64
_PANELS_AT_ONCE = 16  # Packing goes in pieces, so that no whole matrix is ever held as float32.


def aligned(shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
    """Returns aligned zeros, whose pages take memory only once written. A kernel may read a vector past their end."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _CACHE_LINE + 4 * GROUP, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def padded(columns: int) -> int:
    return -(-columns // PANEL_COLUMNS) * PANEL_COLUMNS


def floats(values: Any) -> Array:
    """Converts an array or a tensor to a float32 array."""
    return np.asarray(values.detach().float() if hasattr(values, "detach") else values, np.float32)


def aligned_copy(values: Any) -> Array:
    copy = aligned(tuple(values.shape))
    copy[...] = floats(values)
    return copy


@dataclass(frozen=True)
class Matrix:
    storage: int
    depth: int
    columns: int
    panels: Array  # The axes are panel and word.
    bias: Array
    scales: Array

    def part(self, start: int, columns: int) -> "Matrix":
        end = start + padded(columns)
        panels = self.panels[start // PANEL_COLUMNS : end // PANEL_COLUMNS]
        return replace(self, columns=columns, panels=panels, bias=self.bias[start:end], scales=self.scales[start:end])

    def look_up(self, ids: Array) -> Array:
        """Reads the matrix as an embedding table."""
        (panel, column), count = np.divmod(ids, PANEL_COLUMNS), len(self.panels)
        if self.storage == INT8:
            words = self.panels.reshape(count, -1, PANEL_COLUMNS)[panel, :, column]
            levels = (np.ascontiguousarray(words).view(np.uint8) ^ INT8_OFFSET).view(np.int8)
            return levels[..., : self.depth] * self.scales[ids][..., None]
        if self.storage == BFLOAT16:
            half, within = np.divmod(column, PANEL_COLUMNS // 2)
            found = self.panels.view(np.uint16).reshape(count, -1, PANEL_COLUMNS)[panel, :, 2 * within + half]
            return (found.astype(np.uint32) << 16).view(np.float32)
        stored = self.panels.view(np.float16 if self.storage == FLOAT16 else np.float32)
        return stored.reshape(count, -1, PANEL_COLUMNS)[panel, :, column].astype(np.float32)


def pack(parts: Sequence[tuple[Any, Any]], quantized: bool = False) -> Matrix:
    """Packs (weight, bias) pairs side by side, each from the start of a panel. A weight has a row for each output."""
    depth, columns = parts[0][0].shape[1], sum(padded(len(weight)) for weight, _ in parts)
    storage = INT8 if quantized else _narrowest([weight for weight, _ in parts])
    column_bytes = {FLOAT32: 4 * depth, INT8: -(-depth // GROUP) * GROUP}.get(storage, 2 * depth)
    panels = aligned((columns // PANEL_COLUMNS, PANEL_COLUMNS * column_bytes // 4), np.uint32)
    matrix, start = Matrix(storage, depth, columns, panels, aligned((columns,)), aligned((columns,))), 0
    for weight, bias in parts:
        if bias is not None:
            matrix.bias[start : start + len(weight)] = floats(bias)
        for rows in _pieces(weight):
            _fill(matrix.part(start, len(rows)), rows)
            start += padded(len(rows))
    return matrix.part(0, len(parts[0][0])) if len(parts) == 1 else matrix


class Merged(NamedTuple):
    """Linear layers that read the same input, as one product."""

    whole: Matrix
    starts: list[int]  # These are the layers' first columns.
    parts: dict[str, Matrix]  # Each layer's matrix is a view of the whole.


def merge(tensors: Mapping[str, Any], names: Sequence[str], quantized: bool = False) -> Merged:
    layers = [(tensors[f"{name}.weight"], tensors.get(f"{name}.bias")) for name in names]
    whole, widths = pack(layers, quantized), [len(weight) for weight, _ in layers]
    starts = [0, *accumulate(map(padded, widths[:-1]))]
    return Merged(whole, starts, dict(zip(names, map(whole.part, starts, widths), strict=True)))


def _pieces(weight: Any) -> Any:
    size = _PANELS_AT_ONCE * PANEL_COLUMNS
    return (floats(weight[start : start + size]) for start in range(0, len(weight), size))


def _narrowest(weights: list[Any]) -> int:
    """Picks a 16-bit storage if that loses nothing. Many float32 checkpoints were trained in 16 bits."""
    if not any((rows.view(np.uint32) & 0xFFFF).any() for weight in weights for rows in _pieces(weight)):
        return BFLOAT16
    with np.errstate(over="ignore"):
        exact = all((rows.astype(np.float16) == rows).all() for weight in weights for rows in _pieces(weight))
    return FLOAT16 if exact else FLOAT32


def _fill(matrix: Matrix, rows: Array) -> None:
    count, depth = len(matrix.panels), matrix.depth
    if len(rows) % PANEL_COLUMNS or (matrix.storage == INT8 and depth % GROUP):
        rows = np.pad(rows, ((0, -len(rows) % PANEL_COLUMNS), (0, -depth % GROUP if matrix.storage == INT8 else 0)))
    if matrix.storage == INT8:
        matrix.scales[:] = np.maximum(np.abs(rows).max(axis=1), 1e-30) / 127
        levels = np.rint(rows / matrix.scales[:, None]).astype(np.int8, order="C")
        by_column = (levels.view(np.uint8) ^ INT8_OFFSET).view(np.uint32)
    elif matrix.storage == BFLOAT16:
        halves = rows.view(np.uint32).reshape(count, 2, -1, depth)
        by_column = halves[:, 0] >> 16 | halves[:, 1]
    else:
        by_column = rows.astype(np.float16) if matrix.storage == FLOAT16 else rows
    by_column = by_column.reshape(count, -1, by_column.shape[-1])
    matrix.panels.view(by_column.dtype).reshape(count, -1, by_column.shape[1])[...] = by_column.transpose(0, 2, 1)
