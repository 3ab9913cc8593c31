"""The threads that run the compiled code."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tiffin.engines.generation.native.step import COUNTERS_PER_PHASE

_PIECES_PER_THREAD = 4


class Crew:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._helpers = ThreadPoolExecutor(max(1, threads - 1), "step")

    def run(self, function: Callable[..., None], phases: int, *arguments: Any) -> None:
        """Returns when the work is done. A helper that comes too late finds no task, so none is waited for."""
        shared = (*arguments, np.zeros((phases, COUNTERS_PER_PHASE), np.int64), self.threads * _PIECES_PER_THREAD)
        for thread in range(1, self.threads):
            self._helpers.submit(function, *shared, thread)
        function(*shared, 0)
