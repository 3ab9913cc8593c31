"""The innermost loop for weights in blocks: a few rows of input times one strip. `cpu/blocks.py` has the layout.

A block's levels are unpacked into registers once, and each row of the input is multiplied by them in integers.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tiffin.engines.cpu.kernels.codes import BLOCK_FORMATS, BLOCK_WORDS
from tiffin.engines.cpu.kernels.features import INT8_OFFSET, STRIP_COLUMNS, STRIP_ROWS
from tiffin.engines.cpu.kernels.tiles import add_dots, each_height
from tiffin.engines.cpu.kernels.vectors import FLOAT, I8, I32, I64, call, emit_prefetch, instruction, pointer, spread

_FLOATS, _INTS, _HALVES = (ir.VectorType(each, STRIP_COLUMNS) for each in (FLOAT, I32, ir.HalfType()))
_PREFETCH_BYTES = 2048
_SCALE, _SUM, _SUMS_OF_HALVES = 8, 9, (10, 11)  # These words of a block of input follow its bytes.


class _Strip(NamedTuple):
    """The arguments of a strip's product, in order."""

    rows: Any
    blocks: Any
    out: Any
    out_stride: Any
    x: Any
    x_stride: Any
    weights: Any
    adds: Any
    bias: Any


def strip_product(storage: int) -> Any:
    def emit(builder: Any, *arguments: Any) -> None:
        strip = _Strip(*arguments)
        for height in each_height(builder, strip.rows, STRIP_ROWS):
            _StripEmitter(builder, strip, storage).product(height)

    return instruction(types.void, *[types.int64] * len(_Strip._fields))(emit)


class _StripEmitter:
    def __init__(self, builder: Any, strip: _Strip, storage: int) -> None:
        self._builder, self._strip, self._format = builder, strip, BLOCK_FORMATS[storage]

    def product(self, height: int) -> None:
        builder, strip, (bits, halves, _) = self._builder, self._strip, self._format
        words = STRIP_COLUMNS * (2 * bits + halves) // 2
        sums = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in range(height)]
        with cgutils.for_range(builder, strip.blocks) as loop:
            block = self._address(strip.weights, loop.index, I64(words))
            for line in range(0, 4 * words, 64):
                emit_prefetch(builder, builder.gep(pointer(builder, block, I8), [I64(_PREFETCH_BYTES + line)]))
            levels, terms = self._levels(block), self._terms(block)
            for row, total in enumerate(sums):
                x = self._address(self._address(strip.x, strip.x_stride, I64(row)), loop.index, I64(BLOCK_WORDS))
                builder.store(self._add_block(builder.load(total), levels, terms, x), total)
        bias, adds = self._read(strip.bias, 0, _FLOATS), builder.icmp_signed("!=", strip.adds, I64(0))
        for row, total in enumerate(sums):
            target = pointer(builder, self._address(strip.out, strip.out_stride, I64(row)), _FLOATS)
            value = builder.fadd(builder.load(total), bias)
            builder.store(builder.select(adds, builder.fadd(value, builder.load(target, align=4)), value), target, 4)

    def _levels(self, block: Any) -> list[Any]:
        """Returns a block's eight words of levels."""
        builder, bits = self._builder, self._format.bits
        stored = [self._read(block, row * STRIP_COLUMNS, _INTS) for row in range(bits)]
        if bits == 8:
            return stored

        def field(word: Any, start: int, width: int, place: int) -> Any:
            shift = builder.lshr if start >= place else builder.shl
            moved = shift(word, _INTS([abs(start - place)] * STRIP_COLUMNS))
            return builder.and_(moved, _INTS([0x01010101 * (2**width - 1) << place] * STRIP_COLUMNS))

        levels = [field(stored[at % 4], at // 4 * 4, 4, 0) for at in range(8)]
        if extra := bits - 4:
            tops = (field(stored[4 + at * extra // 8], at * extra % 8, extra, 4) for at in range(8))
            return list(map(builder.or_, levels, tops))
        return levels

    def _terms(self, block: Any) -> list[tuple[Any, Any]]:
        """Returns the scale and the negated minimum of a block, or of each of its halves. None is a minimum of 0."""
        builder, (bits, count, zero) = self._builder, self._format
        starts = (STRIP_COLUMNS * (2 * bits + at) // 2 for at in range(count))
        halves = [builder.fpext(self._read(block, start, _HALVES), _FLOATS) for start in starts]
        if zero is None:
            return [(halves[0], builder.fneg(halves[1]))]
        zero = INT8_OFFSET if bits == 8 else zero
        return [(scale, builder.fmul(scale, _FLOATS([-zero] * STRIP_COLUMNS)) if zero else None) for scale in halves]

    def _add_block(self, total: Any, levels: list[Any], terms: list[tuple[Any, Any]], x: Any) -> Any:
        builder, size = self._builder, 8 // len(terms)
        for part, (scale, minimum) in enumerate(terms):
            pairs = [(levels[at], self._spread(x, at, I32)) for at in range(part * size, (part + 1) * size)]
            whole = add_dots(builder, _INTS(None), pairs, self._format.bits)
            dots = builder.fmul(builder.sitofp(whole, _FLOATS), self._spread(x, _SCALE, FLOAT))
            total = self._fma(dots, scale, total)
            if minimum is not None:
                total = self._fma(self._spread(x, _SUMS_OF_HALVES[part] if terms[1:] else _SUM, FLOAT), minimum, total)
        return total

    def _fma(self, x: Any, y: Any, added: Any) -> Any:
        return call(self._builder, f"llvm.fmuladd.v{STRIP_COLUMNS}f32", _FLOATS, x, y, added)

    def _spread(self, address: Any, word: int, kind: Any) -> Any:
        return spread(self._builder, self._read(address, word, kind), STRIP_COLUMNS)

    def _read(self, address: Any, word: int, kind: Any) -> Any:
        builder = self._builder
        place = builder.gep(pointer(builder, address, I32), [I64(word)])
        return builder.load(builder.bitcast(place, kind.as_pointer()), align=4)

    def _address(self, start: Any, count: Any, stride: Any) -> Any:
        return self._builder.add(start, self._builder.mul(count, stride))
