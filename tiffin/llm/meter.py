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
        self._input_tokens = self._output_tokens = 0
        self._bar = bar

    def stop(self) -> None:
        self._bar = None

    def observe(self, progress: Progress) -> None:
        if (bar := self._bar) is None:
            return
        report, now = progress.generation, time.monotonic()
        self._input_tokens += report.prompt_tokens if report else sum(each.tokens for each in progress.passes)
        self._output_tokens += report.output_tokens if report else 0
        seconds = max(now - self._started, 1e-3)
        prefill, decode = self._input_tokens / seconds, self._output_tokens / seconds
        if due := now > self._shown + _REFRESH_SECONDS:
            self._shown = now
        bar.set_postfix_str(f"input: {prefill:.0f} tokens/s, output: {decode:.0f} tokens/s", refresh=due)
