"""Where we lean on BentoML's internals. tests/test_batching.py pins each behaviour against a real server."""

import asyncio
import logging
import os
import pickle
import time
from collections import deque
from contextlib import suppress
from typing import Any, NoReturn

import bentoml
from _bentoml_impl.server.app import ServiceAppFactory
from bentoml._internal.configuration.containers import BentoMLContainer
from bentoml._internal.marshal.dispatcher import CorkDispatcher
from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tiffin.disconnects import CancelOnDisconnect
from tiffin.messages import CALLS_PER_WORKER, PICKLE_TYPE
from tiffin.settings import Settings, settings_or_defaults


class PromptDispatcher(CorkDispatcher):
    """BentoML's dispatcher, releasing whatever waits as soon as the last batch is done.

    The stock policy holds a call for about the mean wait that it has learned, so a lone request after a burst
    waits for nothing. It also polls every millisecond, and sheds calls by a guess at their cost.
    """

    def __init__(self, stock: CorkDispatcher, settings: Settings) -> None:
        super().__init__(
            int(stock.max_latency * 1000),
            stock.max_batch_size,
            fallback=_stay_cancelled,
            get_batch_size=stock.get_batch_size,
            batch_dim=stock.batch_dim,
        )
        self._max_wait = settings.tiffin_max_wait_ms / 1000
        self._full = min(settings.tiffin_max_batch_size, stock.max_batch_size)

    async def controller(self) -> None:
        while True:
            async with self._wake_event:
                await self._wake_event.wait_for(self._queue.__len__)
                if self._max_wait:
                    await self._wait_to_fill()
            # Calls whose callers have left.
            self._queue: deque[Any] = deque(job for job in self._queue if not job.future.done())
            if self._queue:
                self._sema.acquire()
                await self.outbound_call(tuple(self._get_inputs()))

    async def _wait_to_fill(self) -> None:
        def full() -> bool:
            return sum(items for job in self._queue for items, _ in job.data) >= self._full

        with suppress(TimeoutError):
            async with asyncio.timeout(self._queue[0].enqueue_time + self._max_wait - time.time()):
                await self._wake_event.wait_for(full)


def _stay_cancelled() -> NoReturn:
    raise asyncio.CancelledError


class BatchShortcut:
    """Hands the front's calls straight to their dispatcher.

    It skips routing and four passes of pydantic over bytes that the front has just made.
    """

    def __init__(self, app: ASGIApp, factory: ServiceAppFactory, workers: int) -> None:
        self._app = app
        self._factory = factory
        self._has_siblings = workers > 1
        self._calls = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        api = scope.get("path", "").removeprefix("/")
        if api not in self._factory.dispatchers or (b"content-type", PICKLE_TYPE.encode()) not in scope["headers"]:
            return await self._app(scope, receive, send)
        arguments = pickle.loads(await Request(scope, receive).body())
        self._calls += 1
        # A connection stays with the worker that accepted it, so one with more than its share gives some back.
        headers = {"Connection": "close"} if self._has_siblings and self._calls > CALLS_PER_WORKER else None
        try:
            results = await self._factory.batch_infer(api, (), arguments)
        finally:
            self._calls -= 1
        return await Response(pickle.dumps(results), headers=headers, media_type=PICKLE_TYPE)(scope, receive, send)


class TunedService(bentoml.Service):
    def to_asgi(self, is_main: bool = True) -> Any:
        settings = settings_or_defaults()
        for name in ("tiffin", "bentoml"):
            logging.getLogger(name).setLevel(settings.log_level)
        if settings.tiffin_run_dir:
            # BentoML's folder is shared by all of a user's servers, and each wipes it when it starts.
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(settings.tiffin_run_dir / "metrics")

        self.inject_config()
        factory = ServiceAppFactory(self, is_main=is_main)
        # Its timer is never cancelled, and holds 5 KB of every request until it fires.
        factory.timeout = None
        for name, stock in factory.dispatchers.items():
            factory.dispatchers[name] = PromptDispatcher(stock, settings)
        app = factory()
        for mounted, *_ in self.mount_apps:  # or they would never see an unknown route
            app.exception_handlers.update(mounted.exception_handlers)
        if not BentoMLContainer.tracing.exporter_type.get():  # spans that nobody reads
            app.user_middleware = [each for each in app.user_middleware if each.cls is not OpenTelemetryMiddleware]
        app.user_middleware.append(Middleware(CancelOnDisconnect))
        if not is_main:  # a public service must never read a pickle
            app.user_middleware.append(Middleware(BatchShortcut, factory, settings.workers))
        return app


def worker_number() -> int:
    """Counting from 0."""
    return (bentoml.server_context.worker_index or 1) - 1
