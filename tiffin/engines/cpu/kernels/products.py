"""A layer's matrix product. Its units of work are a block of rows times a panel of columns."""

from typing import Any

from tiffin.engines.cpu.kernels.codes import BFLOAT16, FLOAT16, FLOAT32, INT8
from tiffin.engines.cpu.kernels.features import INT8_TILE_ROWS, LANES, PANEL_COLUMNS, PANEL_VECTORS, TILE_ROWS
from tiffin.engines.cpu.kernels.tiles import tile_product
from tiffin.engines.cpu.kernels.vectors import inlined, kernel

_BLOCK_WORDS = 96 << 10  # This many words of input stay in the L2 cache while the weights stream past.
_LEAST_BLOCK_ROWS = 64

_float32, _bfloat16, _float16, _int8 = (
    tile_product(storage, PANEL_VECTORS, of_layer=True) for storage in (FLOAT32, BFLOAT16, FLOAT16, INT8)
)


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
