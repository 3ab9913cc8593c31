"""What this machine can do at best, as a yardstick: python -m benchmarks.limits"""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

_ROUNDS = 20


def best_seconds(work: Any) -> float:
    times = []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def main() -> None:
    size, threads = 2048, torch.get_num_threads()
    x, levels = torch.rand(size, size), torch.randint(-127, 127, (size, size), dtype=torch.int8)
    floats = min(best_seconds(lambda: x @ x.T), best_seconds(lambda: x.numpy() @ x.numpy()))
    print(f"float32 products, the better of torch and numpy: {2 * size**3 / floats / 1e9:.0f} GFLOP/s")
    print(
        f"int8 products in torch: {2 * size**3 / best_seconds(lambda: torch._int_mm(levels, levels)) / 1e9:.0f} GOP/s"
    )
    parts = [np.ones(256 << 20, np.uint8) for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        seconds = best_seconds(lambda: list(pool.map(np.max, parts)))
    print(f"Reading memory on {threads} threads: {sum(map(len, parts)) / seconds / 1e9:.0f} GB/s")


if __name__ == "__main__":
    main()
