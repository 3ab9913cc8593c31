"""The innermost loops: a few rows of a matrix product, held in registers.

Each sum runs in order, so a row's result is the same to the last bit in any tile.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tiffin.engines.cpu.kernels.codes import BFLOAT16, FLOAT16, GROUP, GROUP_WORDS, INT8, PAIR_SUM
from tiffin.engines.cpu.kernels.features import FEATURES, HAS_VNNI, INT8_OFFSET, INT8_TILE_ROWS, LANES, TILE_ROWS
from tiffin.engines.cpu.kernels.vectors import (
    FLOAT,
    FLOATS,
    I8,
    I32,
    I64,
    INTS,
    call,
    emit_prefetch,
    instruction,
    pointer,
    shuffled,
    spread,
)

_LINE_WORDS = 16
_WITHOUT_VNNI = {
    8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}


class _Tile(NamedTuple):
    """The arguments of a tile's product, in order."""

    rows: Any
    steps: Any  # This counts rows of weights or, for int8, groups of rows.
    out: Any
    out_stride: Any
    x: Any
    x_stride: Any
    weights: Any
    weights_stride: Any
    gap: Any  # This is the distance between the vectors of a row of float32 weights.
    adds: Any  # If set, the product is added to what `out` holds.
    bias: Any
    scales: Any  # Each column of int8 weights has a scale.
    ahead: Any  # This address is prefetched meanwhile.
    pace: Any  # The prefetch advances by this many bytes for each line of weights that is read.


def each_height(builder: Any, rows: Any, most: int) -> Iterator[int]:
    """Emits a switch on `rows`, and yields each height while the builder is in its case."""
    end = builder.append_basic_block()
    by_height = builder.switch(rows, end)
    for height in range(1, 1 + most):
        by_height.add_case(I64(height), block := builder.append_basic_block())
        builder.position_at_end(block)
        yield height
        builder.branch(end)
    builder.position_at_end(end)


def tile_product(storage: int, vectors: int, of_layer: bool) -> Any:
    """Makes a tile's product. A layer's adds its bias and then `out`; attention's continues the sums in `out`."""

    def emit(builder: Any, *arguments: Any) -> None:
        tile = _Tile(*arguments)
        for height in each_height(builder, tile.rows, INT8_TILE_ROWS if storage == INT8 else TILE_ROWS):
            _TileEmitter(builder, tile, storage, height, vectors).product(of_layer)

    return instruction(types.void, *[types.int64] * len(_Tile._fields))(emit)


class _TileEmitter:
    def __init__(self, builder: Any, tile: _Tile, storage: int, height: int, vectors: int) -> None:
        self._builder, self._tile, self._storage, self._vectors = builder, tile, storage, vectors
        self._x = [pointer(builder, self._row(tile.x, tile.x_stride, row), I32) for row in range(height)]
        self._weights = pointer(builder, tile.weights, I32)
        self._sums = self._variables(FLOATS)

    def product(self, of_layer: bool) -> None:
        builder, tile = self._builder, self._tile
        adds = builder.icmp_signed("!=", tile.adds, I64(0))
        if not of_layer:
            self._if(adds, lambda _, held: held)
        with cgutils.for_range(builder, tile.steps) as loop:
            (self._int8_group if self._storage == INT8 else self._float_step)(loop.index)
        if of_layer:
            biases, scales = self._columns(tile.bias), self._columns(tile.scales) if self._storage == INT8 else None
            for total, column, _ in self._cells():
                value = builder.fmul(builder.load(total), scales[column]) if scales else builder.load(total)
                builder.store(builder.fadd(value, biases[column]), total)
            self._if(adds, builder.fadd)
        for total, _, target in self._cells():
            builder.store(builder.load(total), target, align=4)

    def _float_step(self, step: Any) -> None:
        builder, factors = self._builder, self._float_weights(step)
        for start, sums in zip(self._x, self._sums, strict=True):
            x = spread(builder, self._read(start, step, FLOAT))
            for total, factor in zip(sums, factors, strict=True):
                self._add_product(total, x, factor)

    def _float_weights(self, step: Any) -> list[Any]:
        builder, vectors = self._builder, range(self._vectors)
        row = self._weight_row(step, self._vectors * LANES // (2 if self._storage in (FLOAT16, BFLOAT16) else 1))
        if self._storage == FLOAT16:
            halves = ir.VectorType(ir.HalfType(), LANES)
            return [builder.fpext(self._read(row, I64(at * LANES // 2), halves), FLOATS) for at in vectors]
        if self._storage != BFLOAT16:
            return [self._read(row, builder.mul(self._tile.gap, I64(at)), FLOATS) for at in vectors]
        # Each word holds a column of the panel's first half, and its twin from the second.
        count = self._vectors * LANES // 2
        both = self._read(row, I64(0), ir.VectorType(I32, count))
        low = builder.shl(both, spread(builder, I32(16), count))
        high = builder.and_(both, spread(builder, I32(-(1 << 16)), count))
        parts = (shuffled(builder, low, high, range(at * LANES, (at + 1) * LANES)) for at in vectors)
        return [builder.bitcast(part, FLOATS) for part in parts]

    def _int8_group(self, group: Any) -> None:
        builder, wholes, words = self._builder, self._variables(INTS), GROUP // 4
        starts = [builder.gep(start, [builder.mul(group, I64(GROUP_WORDS))]) for start in self._x]
        for start, sums in zip(starts, wholes, strict=True):
            first = spread(builder, self._read(start, I64(words + 1), I32)) if INT8_OFFSET else INTS(None)
            for total in sums:
                builder.store(first, total)
        with cgutils.for_range(builder, I64(words)) as loop:
            row = self._weight_row(builder.add(builder.mul(group, I64(words)), loop.index), self._vectors * LANES)
            factors = [self._read(row, I64(at * LANES), INTS) for at in range(self._vectors)]
            for start, sums in zip(starts, wholes, strict=True):
                x = spread(builder, self._read(start, loop.index, I32))
                for total, factor in zip(sums, factors, strict=True):
                    builder.store(add_dots(builder, builder.load(total), [(factor, x)]), total)
        for start, own, sums in zip(starts, wholes, self._sums, strict=True):
            scale = spread(builder, self._read(start, I64(words), FLOAT))
            for whole, total in zip(own, sums, strict=True):
                self._add_product(total, builder.sitofp(builder.load(whole), FLOATS), scale)

    def _weight_row(self, step: Any, words: int) -> Any:
        builder, tile, lines = self._builder, self._tile, -(-words // _LINE_WORDS)
        for line in range(lines):
            offset = builder.mul(builder.add(builder.mul(step, I64(lines)), I64(line)), tile.pace)
            emit_prefetch(builder, builder.gep(pointer(builder, tile.ahead, I8), [offset]))
        return builder.gep(self._weights, [builder.mul(step, tile.weights_stride)])

    def _add_product(self, total: Any, x: Any, y: Any) -> None:
        builder = self._builder
        builder.store(call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, builder.load(total)), total)

    def _if(self, condition: Any, combine: Callable[[Any, Any], Any]) -> None:
        """Combines each sum with what `out` holds."""
        builder = self._builder
        with builder.if_then(condition):
            for total, _, target in self._cells():
                builder.store(combine(builder.load(total), builder.load(target, align=4)), total)

    def _cells(self) -> Iterator[tuple[Any, int, Any]]:
        for row, sums in enumerate(self._sums):
            start = self._row(self._tile.out, self._tile.out_stride, row)
            for column, total in enumerate(sums):
                yield total, column, pointer(self._builder, self._builder.add(start, I64(column * LANES)), FLOATS)

    def _columns(self, address: Any) -> list[Any]:
        start = pointer(self._builder, address, I32)
        return [self._read(start, I64(at * LANES), FLOATS) for at in range(self._vectors)]

    def _variables(self, kind: Any) -> list[list[Any]]:
        return [[cgutils.alloca_once_value(self._builder, kind(None)) for _ in range(self._vectors)] for _ in self._x]

    def _row(self, start: Any, stride: Any, row: int) -> Any:
        return self._builder.add(start, self._builder.mul(stride, I64(row)))

    def _read(self, start: Any, offset: Any, kind: Any) -> Any:
        builder = self._builder
        return builder.load(builder.bitcast(builder.gep(start, [offset]), kind.as_pointer()), align=4)


def add_dots(builder: Any, sums: Any, pairs: list[tuple[Any, Any]], bits: int = 8) -> Any:
    """Adds the products of each lane's four bytes, for pairs of weights and inputs. It is exact on every CPU."""
    lanes = sums.type.count
    if "avx2" not in FEATURES:
        wide = ir.VectorType(I32, 4 * lanes)
        for pair in pairs:
            products = builder.mul(*(builder.sext(_as_bytes(builder, each), wide) for each in pair))
            for start in range(4):
                sums = builder.add(sums, shuffled(builder, products, products, range(start, 4 * lanes, 4)))
        return sums
    if lanes == 16 and ("avx512vnni" if HAS_VNNI else "avx512bw") not in FEATURES:

        def half(start: int) -> Any:
            def cut(whole: Any) -> Any:
                return shuffled(builder, whole, whole, range(start, start + 8))

            return add_dots(builder, cut(sums), [(cut(weights), cut(x)) for weights, x in pairs], bits)

        return shuffled(builder, half(0), half(8), range(lanes))
    pairs = [(_as_bytes(builder, weights), _as_bytes(builder, x)) for weights, x in pairs]
    if HAS_VNNI:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
        return functools.reduce(lambda own, pair: call(builder, name, own.type, own, *pair), pairs, sums)
    multiply, widen = _WITHOUT_VNNI[lanes]
    shorts = ir.VectorType(ir.IntType(16), 2 * lanes)
    products = [call(builder, multiply, shorts, *pair) for pair in pairs]
    run = (2**15 - 1) // (PAIR_SUM * (2**bits - 1))  # This many add up in 16 bits, before the step that widens them.
    for at in range(0, len(products), run):
        narrow = functools.reduce(builder.add, products[at : at + run])
        sums = builder.add(sums, call(builder, widen, sums.type, narrow, shorts([1] * shorts.count)))
    return sums


def _as_bytes(builder: Any, words: Any) -> Any:
    return builder.bitcast(words, ir.VectorType(I8, 4 * words.type.count))
