"""Shows the tokens a second beside a progress bar."""

import time
from typing import Any

from tiffin.runner.wire import Progress

_REFRESH_SECONDS = 0.5


class Meter:
    def __init__(self) -> None:
        self._bar: Any = None

    def start(self, bar: Any) -> None:
        self._started = self._shown = time.monotonic()
        self._read = self._written = 0
        self._bar = bar

    def stop(self) -> None:
        self._bar = None

    def observe(self, progress: Progress) -> None:
        if (bar := self._bar) is None:
            return
        report, now = progress.generation, time.monotonic()
        self._read += report.prompt_tokens if report else sum(each.tokens for each in progress.passes)
        self._written += report.output_tokens if report else 0
        read, written = (count / max(now - self._started, 1e-3) for count in (self._read, self._written))
        if due := now > self._shown + _REFRESH_SECONDS:
            self._shown = now
        bar.set_postfix_str(f"input: {read:.0f} tokens/s, output: {written:.0f} tokens/s", refresh=due)
