"""The form of a program, which Python writes and the compiled code reads."""

from typing import NamedTuple

import numpy as np

PRODUCT, ATTEND, NORMALIZE, ACTIVATE, QUANTIZE, GATHER, ROTATE, WRITE_KV = range(8)
ROW_BY_ROW = (NORMALIZE, ACTIVATE, QUANTIZE, GATHER, ROTATE, WRITE_KV)
FLOAT32, BFLOAT16, FLOAT16, INT8, Q4, Q4_MIN, Q5, Q5_MIN, Q6, Q8 = range(10)
GELU, TANH_GELU, QUICK_GELU, RELU, SILU = range(5)
LAYER_NORM, RMS_NORM, SCALE_ONLY = range(3)

# Quantized inputs come in groups, each with a scale of its own, so that one outlier spoils few others.
GROUP = 64
GROUP_WORDS = GROUP // 4 + 2  # A group holds its bytes, their scale, and a term that cancels the weights' offset.
# Without VNNI, two neighbours' products are added in 16 bits. So an input's scale keeps their levels' sum within this.
PAIR_SUM = 128
BLOCK = 32  # The storages from Q4 on have blocks of this many weights, and their inputs are quantized likewise.
BLOCK_WORDS = BLOCK // 4 + 4  # A block of input holds its bytes, their scale, their sum, and the sum of each half.
SPAN_QUERIES = 48  # One task of attention has at most this many queries.
COUNTER_PADDING = 16
UNLIMITED = 1 << 30  # This is the reach of attention with no window.


class BlockFormat(NamedTuple):
    bits: int
    halves: int  # A block has this many numbers in float16. With a `zero`, each is the scale of a part of it.
    zero: int | None  # This level stands for 0. Without one, the halves are a scale and a minimum.


BLOCK_FORMATS = {
    Q4: BlockFormat(4, 1, 8),
    Q4_MIN: BlockFormat(4, 2, None),
    Q5: BlockFormat(5, 1, 16),
    Q5_MIN: BlockFormat(5, 2, None),
    Q6: BlockFormat(6, 2, 32),
    Q8: BlockFormat(8, 1, 128),
}

# An operand is a table in memory. Its address, width and stride count four-byte words.
OPERAND = np.dtype([(name, np.int64) for name in ("at", "rows", "width", "stride")])
# These fields of an operation hold the number of an operand. The first operand is empty, and lies at 0.
OPERAND_FIELDS = ("out", "x", "weights", "bias", "scales", "upcoming", "places", "spans", "tables", "cache", "scratch")
_NUMBERS = ("kind", "variant", "depth", "heads", "key_heads", "head_size", "back", "ahead", "layer")
_FLAGS = ("joins_next", "adds", "gated")
OPERATION = np.dtype([*((name, np.int64) for name in (*OPERAND_FIELDS, *_NUMBERS, *_FLAGS)), ("number", np.float64)])
