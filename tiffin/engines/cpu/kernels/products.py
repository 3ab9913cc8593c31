"""A layer's matrix product. Its units of work are a block of rows times a panel of columns."""

from typing import Any

from tiffin.engines.cpu.kernels.codes import BFLOAT16, FLOAT16, FLOAT32, INT8, Q4, Q4_MIN, Q5, Q5_MIN, Q6, Q8
from tiffin.engines.cpu.kernels.features import (
    INT8_TILE_ROWS,
    LANES,
    PANEL_COLUMNS,
    PANEL_VECTORS,
    STRIP_COLUMNS,
    STRIP_ROWS,
    TILE_ROWS,
)
from tiffin.engines.cpu.kernels.strips import strip_product
from tiffin.engines.cpu.kernels.tiles import tile_product
from tiffin.engines.cpu.kernels.vectors import inlined, kernel

_BLOCK_WORDS = 96 << 10  # This many words of input stay in the L2 cache while the weights stream past.
_LEAST_BLOCK_ROWS = 64

_float32, _bfloat16, _float16, _int8 = (
    tile_product(storage, PANEL_VECTORS, of_layer=True) for storage in (FLOAT32, BFLOAT16, FLOAT16, INT8)
)
_q4, _q4_min, _q5, _q5_min, _q6, _q8 = map(strip_product, (Q4, Q4_MIN, Q5, Q5_MIN, Q6, Q8))


@inlined
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    return count * part // parts, count * (part + 1) // parts


@inlined
def row_blocks(x: Any) -> int:
    return -(-x.rows // max(_LEAST_BLOCK_ROWS, _BLOCK_WORDS // x.width))


@kernel
def multiply(operation: Any, operands: Any, first: int, last: int, afterwards: int) -> None:
    """Prefetches each panel during the one before. During the last, it prefetches `afterwards` if that is given."""
    out, x, weights = operands[operation.out], operands[operation.x], operands[operation.weights]
    storage, steps, blocks = operation.variant, operation.depth, row_blocks(x)
    most = INT8_TILE_ROWS if storage == INT8 else TILE_ROWS
    stride = PANEL_COLUMNS // 2 if storage in (BFLOAT16, FLOAT16) else PANEL_COLUMNS
    for unit in range(first, last):
        block, panel = divmod(unit, weights.rows)
        top, bottom = share(x.rows, block, blocks)
        tiles, column = -(-(bottom - top) // most), panel * PANEL_COLUMNS
        upcoming = weights.at + (panel + 1) % weights.rows * weights.stride
        if afterwards and unit == last - 1:
            upcoming = afterwards
        own = weights.at + panel * weights.stride
        # Each tile prefetches a part of the next panel.
        pace, part = -(-4 * min(stride, LANES) // tiles), weights.width // tiles
        bias, scales = operands[operation.bias].at + column, operands[operation.scales].at + column
        height, taller = divmod(bottom - top, tiles)
        for tile in range(tiles):
            rows = height + (tile < taller)
            given = (rows, steps, out.at + top * out.stride + column, out.stride, x.at + top * x.stride, x.stride, own)
            rest = (operation.adds, bias, scales, upcoming + tile * part, pace)
            if storage == FLOAT32:
                _float32(*given, PANEL_COLUMNS, LANES, *rest)
            elif storage == BFLOAT16:
                _bfloat16(*given, PANEL_COLUMNS // 2, LANES, *rest)
            elif storage == FLOAT16:
                _float16(*given, PANEL_COLUMNS // 2, LANES, *rest)
            else:
                _int8(*given, PANEL_COLUMNS, LANES, *rest)
            top += rows


@kernel
def multiply_blocks(operation: Any, operands: Any, first: int, last: int) -> None:
    """Does the same for weights in blocks, a strip at a time."""
    out, x, weights = operands[operation.out], operands[operation.x], operands[operation.weights]
    storage, blocks, strips = operation.variant, row_blocks(x), PANEL_COLUMNS // STRIP_COLUMNS
    for unit in range(first * strips, last * strips):
        block, strip = divmod(unit, weights.rows * strips)
        top, bottom = share(x.rows, block, blocks)
        own, column = weights.at + strip * weights.stride // strips, strip * STRIP_COLUMNS
        for row in range(top, bottom, STRIP_ROWS):
            target = (min(STRIP_ROWS, bottom - row), operation.depth, out.at + row * out.stride + column, out.stride)
            rest = (x.at + row * x.stride, x.stride, own, operation.adds, operands[operation.bias].at + column)
            if storage == Q4:
                _q4(*target, *rest)
            elif storage == Q4_MIN:
                _q4_min(*target, *rest)
            elif storage == Q5:
                _q5(*target, *rest)
            elif storage == Q5_MIN:
                _q5_min(*target, *rest)
            elif storage == Q6:
                _q6(*target, *rest)
            else:
                _q8(*target, *rest)
