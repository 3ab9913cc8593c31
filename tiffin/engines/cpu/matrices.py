"""Weights in the layout that the kernels read: panels of a few columns, as floats, as int8, or in blocks."""

import math
import mmap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np

from tiffin.engines.cpu import blocks
from tiffin.engines.cpu.kernels.codes import BFLOAT16, BLOCK, BLOCK_FORMATS, FLOAT16, FLOAT32, GROUP, INT8, Q4_MIN
from tiffin.engines.cpu.kernels.features import INT8_OFFSET, PANEL_COLUMNS
from tiffin.engines.gguf.tensors import StoredRows

Array = Any

_CACHE_LINE = 64
_PANELS_AT_ONCE = 16  # Packing goes in pieces, so that no whole matrix is ever held as float32.


def aligned(shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
    """Returns aligned zeros, whose pages take memory only once written. A kernel may read a vector past their end."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _CACHE_LINE + 4 * GROUP, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def in_small_pages(shape: tuple[int, ...]) -> Array:
    """Returns what `aligned` does, for an array that fills slowly. NumPy's huge pages would take 2 MiB for each row."""
    pages = mmap.mmap(-1, 4 * (math.prod(shape) + GROUP), mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Only Linux has huge pages, and not every build of it.
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.float32, math.prod(shape)).reshape(shape)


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
        if self.storage in BLOCK_FORMATS:
            return blocks.read_columns(self.storage, self.panels, self.depth, ids)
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


def pack(parts: Sequence[tuple[Any, Any]], bits: int = 0) -> Matrix:
    """Packs (weight, bias) pairs side by side, each from the start of a panel. A weight has a row for each output.

    `bits` is 8 or 4 to quantize. Weights that are in blocks already stay as they are, and must all be of one storage.
    """
    depth, columns = parts[0][0].shape[1], sum(padded(len(weight)) for weight, _ in parts)
    storage = _own_storage(parts[0][0]) or _storage_for([weight for weight, _ in parts], bits)
    if storage in BLOCK_FORMATS:
        column_bytes = blocks.column_bytes(storage, depth)
    else:
        column_bytes = {FLOAT32: 4 * depth, INT8: -(-depth // GROUP) * GROUP}.get(storage, 2 * depth)
    panels = aligned((columns // PANEL_COLUMNS, PANEL_COLUMNS * column_bytes // 4), np.uint32)
    matrix, start = Matrix(storage, depth, columns, panels, aligned((columns,)), aligned((columns,))), 0
    for weight, bias in parts:
        if bias is not None:
            matrix.bias[start : start + len(weight)] = floats(bias)
        for rows in _pieces(weight):
            (_fill_blocks if storage in BLOCK_FORMATS else _fill)(matrix.part(start, len(rows)), rows)
            start += padded(len(rows))
    return matrix.part(0, len(parts[0][0])) if len(parts) == 1 else matrix


def table_bits(bits: int) -> int:
    """Returns the bits of a language model's head and embeddings, which lose the most in four."""
    return 8 if bits else 0


class Merged(NamedTuple):
    """Linear layers that read the same input, side by side."""

    wholes: list[Matrix]  # There is one, unless a GGUF file stores the layers in different types.
    starts: list[int]  # These are the layers' first columns.
    parts: dict[str, Matrix]  # Each layer's matrix is a view of a whole.

    @property
    def columns(self) -> int:
        return sum(padded(each.columns) for each in self.wholes[:-1]) + self.wholes[-1].columns


def merge(tensors: Mapping[str, Any], names: Sequence[str], bits: int = 0) -> Merged:
    layers = [(tensors[f"{name}.weight"], tensors.get(f"{name}.bias")) for name in names]
    wholes: list[Matrix] = []
    parts: list[Matrix] = []
    for _, alike in groupby(layers, lambda layer: _own_storage(layer[0])):
        wholes.append(whole := pack(run := list(alike), bits))
        widths = [len(weight) for weight, _ in run]
        parts += map(whole.part, [0, *accumulate(map(padded, widths[:-1]))], widths)
    starts = [0, *accumulate(padded(part.columns) for part in parts[:-1])]
    return Merged(wholes, starts, dict(zip(names, parts, strict=True)))


def _own_storage(weight: Any) -> int | None:
    return weight.storage if isinstance(weight, StoredRows) else None


def _storage_for(weights: list[Any], bits: int) -> int:
    if bits == 4 and weights[0].shape[1] % BLOCK == 0:
        return Q4_MIN
    return INT8 if bits else _narrowest(weights)


def _pieces(weight: Any) -> Any:
    size = _PANELS_AT_ONCE * PANEL_COLUMNS
    pieces = (weight[start : start + size] for start in range(0, len(weight), size))
    return pieces if _own_storage(weight) else map(floats, pieces)


def _narrowest(weights: list[Any]) -> int:
    """Picks a 16-bit storage if that loses nothing. Many float32 checkpoints were trained in 16 bits."""
    if not any((rows.view(np.uint32) & 0xFFFF).any() for weight in weights for rows in _pieces(weight)):
        return BFLOAT16
    with np.errstate(over="ignore"):
        exact = all((rows.astype(np.float16) == rows).all() for weight in weights for rows in _pieces(weight))
    return FLOAT16 if exact else FLOAT32


def _fill_blocks(matrix: Matrix, rows: Any) -> None:
    levels, halves = rows.levels_and_halves() if isinstance(rows, StoredRows) else blocks.to_four_bits(rows)
    if missing := -len(rows) % PANEL_COLUMNS:
        levels, halves = (np.pad(each, [(0, missing), *[(0, 0)] * (each.ndim - 1)]) for each in (levels, halves))
    matrix.panels.view(np.uint8)[...] = blocks.lay_out(matrix.storage, levels, halves).reshape(len(matrix.panels), -1)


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
