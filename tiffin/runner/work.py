"""Alternates the batch scheduler's work with, for a language model, the generation engine's."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from tiffin.errors import Unavailable
from tiffin.messages import ForwardPass, Reply, Request
from tiffin.runner.faults import Focus, presentable
from tiffin.runner.generation import GenerationRequests
from tiffin.runner.handler import Handler
from tiffin.runner.scheduler import Scheduler
from tiffin.runner.served import ServedHandler

_LINGER_SHARE = 0.05
_MAX_LINGER_SECONDS = 0.05


class Work:
    def __init__(
        self,
        handler: Handler[Any],
        task: str,
        max_items: int,
        on_reply: Callable[[int, Reply], None],
        on_pass: Callable[[ForwardPass], None],
        exchange_messages: Callable[[], None] = lambda: None,
        focus: Focus = nullcontext,
    ) -> None:
        """`exchange_messages` is called between the tokens of a long batch, and may submit or cancel."""
        self._handler = handler
        self._served = ServedHandler(handler, task)
        self._on_reply = on_reply
        self._exchange_messages = exchange_messages
        self._scheduler = Scheduler(self._served, max_items, self._answered, on_pass, focus, handler.launch)
        self._generation = GenerationRequests(handler.engine, on_reply, on_pass, focus) if handler.engine else None
        self._expected = 0  # This counts the callers who have just been answered, and may be back in a moment.
        self._linger_until = 0.0
        handler.between_tokens = self._between_tokens

    def submit(self, request_id: int, request: Request) -> None:
        try:
            assignment = self._served.assign(request)
        except Exception as error:
            self._on_reply(request_id, Reply(error=presentable(error)))
            return
        if assignment and self._generation:
            self._generation.submit(request_id, assignment)
        else:
            self._expected -= 1
            self._scheduler.submit(request_id, request)

    def cancel(self, request_id: int) -> None:
        self._scheduler.cancel(request_id)
        if self._generation:
            self._generation.cancel(request_id)
            self._generation.open_waiting()

    def delay(self) -> float | None:
        """Returns how long to wait for another message before the next step, or None if there is no work."""
        delays = [self._generation.delay() if self._generation else None]
        if self._scheduler.busy:
            delays.append(max(0, self._linger_until - time.monotonic()) if self._expected > 0 else 0)
        return min((each for each in delays if each is not None), default=None)

    def step(self) -> None:
        if self._scheduler.busy:
            started, self._expected = time.monotonic(), 0
            self._scheduler.step()
            # Without this wait, the first caller to come back would run alone, and the callers would stay in two
            # groups.
            linger = min(_LINGER_SHARE * (time.monotonic() - started), _MAX_LINGER_SECONDS)
            self._linger_until = time.monotonic() + (linger if self._handler.costs.lingers else 0)
        self._decode()

    def _answered(self, request_id: int, reply: Reply) -> None:
        self._expected += 1
        self._on_reply(request_id, reply)

    def _decode(self) -> None:
        if self._generation and self._generation.delay() == 0:
            self._generation.step()

    def _between_tokens(self) -> None:
        self._exchange_messages()
        if self._scheduler.pass_abandoned:
            raise Unavailable("the callers have left")
        self._decode()
