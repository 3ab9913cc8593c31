"""Times a function in this process."""

import time
from collections.abc import Callable
from typing import Any


def least_seconds(work: Callable[..., Any], *given: Any, rounds: int = 3, **named: Any) -> float:
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        work(*given, **named)
        times.append(time.perf_counter() - started)
    return min(times)
