"""Shares counts among the front workers of one server, in a page of memory with a row for each worker."""

import fcntl
import mmap
import os
from pathlib import Path

QUEUED, BYTES, FROZEN, REFUSING = _COLUMNS = range(4)
_PAGE_BYTES = 1 << 16


class Siblings:
    """A worker writes only its own row, so counting needs no lock. Its replacement starts that row at zero.

    The first word says how many rows are in use, because a deployment may override the number of workers.
    """

    def __init__(self, run_dir: Path | None = None, worker: int = 0) -> None:
        self.worker, self._own = worker, 1 + worker * len(_COLUMNS)
        if run_dir:
            with open(run_dir / "fronts", "a+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                os.ftruncate(file.fileno(), _PAGE_BYTES)
                self._join(mmap.mmap(file.fileno(), _PAGE_BYTES))
                fcntl.flock(file, fcntl.LOCK_UN)  # The map keeps the file open, so closing would not unlock it.
        else:
            self._join(bytearray(_PAGE_BYTES))

    def put(self, column: int, value: int) -> None:
        self._words[self._own + column] = value

    def add(self, column: int, amount: int) -> None:
        self._words[self._own + column] += amount

    def total(self, column: int) -> int:
        return sum(self._words[1 + column : 1 + self._words[0] * len(_COLUMNS) : len(_COLUMNS)])

    def _join(self, page: mmap.mmap | bytearray) -> None:
        self._words = memoryview(page).cast("q")
        self._words[0] = max(self._words[0], self.worker + 1)
        for column in _COLUMNS:
            self.put(column, 0)
