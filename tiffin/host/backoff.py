"""Decides how long to wait before a runner that has failed is started again."""

import time

_MAX_PAUSE_SECONDS = 30


class Backoff:
    def __init__(self) -> None:
        self._faults = 0  # This counts the faults in a row.
        self._retry_at = 0.0

    @property
    def seconds_left(self) -> float:
        """Returns a negative number once the pause is over."""
        return self._retry_at - time.monotonic()

    def begin_pause(self, least: float) -> float:
        """Returns the pause in seconds, which doubles with each fault in a row."""
        doubled = 0.25 * 2 ** min(self._faults, 10) if self._faults else 0
        pause = min(max(least, doubled), _MAX_PAUSE_SECONDS)
        self._faults += 1
        self._retry_at = time.monotonic() + pause
        return pause

    def reset(self) -> None:
        self._faults = 0
