"""BentoML's dispatcher, with our policy for when it releases a batch."""

import asyncio
import logging
import time
from collections import deque
from contextlib import suppress
from typing import Any, NoReturn

from bentoml._internal.marshal.dispatcher import CorkDispatcher, Job

from tiffin.config.settings import Settings
from tiffin.serving.internals import require_names

logger = logging.getLogger(__name__)


class EagerDispatcher(CorkDispatcher):
    """Releases all waiting calls as soon as the last batch is done.

    The stock policy holds a call for about the mean wait that it has learned, so a lone request after a burst
    waits for nothing. It also polls every millisecond, and sheds calls by a guess at their cost.
    """

    def __init__(self, stock: CorkDispatcher, settings: Settings) -> None:
        require_names(type(stock), "controller", "outbound_call", "_get_inputs", "_wake_event")
        require_names(stock, "_queue", "_sema", "max_latency", "max_batch_size", "batch_dim")
        require_names(Job(0, None, None), "enqueue_time", "data", "future")
        super().__init__(
            int(stock.max_latency * 1000),
            stock.max_batch_size,
            fallback=_stay_cancelled,
            get_batch_size=len,
            batch_dim=stock.batch_dim,
        )
        self._max_wait = settings.tiffin_max_wait_ms / 1000
        self._full = min(settings.max_batch_size(), stock.max_batch_size)

    async def controller(self) -> None:
        while True:
            waiting: list[Any] = []
            try:
                async with self._wake_event:
                    await self._wake_event.wait_for(self._queue.__len__)
                    if self._max_wait:
                        await self._wait_to_fill()
                # A call whose caller has left is already done.
                waiting = [job for job in self._queue if not job.future.done()]
                self._queue: deque[Any] = deque(waiting)
                if waiting:
                    self._sema.acquire()
                    await self.outbound_call(tuple(self._get_inputs()))
            except Exception as error:  # If this loop ended, no light request would ever be answered.
                logger.exception("The dispatcher failed, and goes on")
                for job in (*waiting, *self._queue):
                    if not job.future.done():
                        job.future.set_exception(error)
                self._queue.clear()

    async def _wait_to_fill(self) -> None:
        def full() -> bool:
            return sum(request[1] for job in self._queue for request in job.data) >= self._full

        with suppress(TimeoutError):
            async with asyncio.timeout(self._queue[0].enqueue_time + self._max_wait - time.time()):
                await self._wake_event.wait_for(full)


def _stay_cancelled() -> NoReturn:
    raise asyncio.CancelledError
