"""Measures the most that this machine can do, as a yardstick: python -m benchmarks.limits"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from benchmarks.timing import least_seconds
from tiffin.engines.cpu.kernels.features import LANES, PANEL_VECTORS
from tiffin.engines.cpu.kernels.vectors import fma, kernel, splat, total

_ROUNDS = 20
_STEPS = 10_000_000


@partial(kernel, no_cpython_wrapper=False)
def multiply_and_add(x: float) -> float:
    """Runs twelve registers' worth of sums that wait neither for memory nor for each other."""
    a, b, c, d, e, f = splat(1), splat(2), splat(3), splat(4), splat(5), splat(6)
    g, h, i, j, k, m = splat(7), splat(8), splat(9), splat(10), splat(11), splat(12)
    for _ in range(_STEPS):
        a, b, c, d, e, f = fma(a, x, x), fma(b, x, x), fma(c, x, x), fma(d, x, x), fma(e, x, x), fma(f, x, x)
        if PANEL_VECTORS > 1:
            g, h, i, j, k, m = fma(g, x, x), fma(h, x, x), fma(i, x, x), fma(j, x, x), fma(k, x, x), fma(m, x, x)
    return total(a + b + c + d + e + f + g + h + i + j + k + m)


def main() -> None:
    size, threads = 2048, torch.get_num_threads()
    parts = [np.ones(256 << 20, np.uint8) for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        adding = least_seconds(lambda: list(pool.map(multiply_and_add, [0.5] * threads)), rounds=_ROUNDS)
        reading = least_seconds(lambda: list(pool.map(np.max, parts)), rounds=_ROUNDS)
    levels = torch.randint(-127, 127, (size, size), dtype=torch.int8)
    whole = least_seconds(torch._int_mm, levels, levels, rounds=_ROUNDS)
    print(f"float32 multiply-adds alone: {threads * _STEPS * 12 * PANEL_VECTORS * LANES / adding / 1e9:.0f} GFLOP/s")
    print(f"torch's int8 matrix product: {2 * size**3 / whole / 1e9:.0f} GOP/s")
    print(f"Reading memory: {sum(map(len, parts)) / reading / 1e9:.0f} GB/s")


if __name__ == "__main__":
    main()
