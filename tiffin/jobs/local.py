"""Runs a model without a server, with the same routes and the same runner in a child process."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from tiffin.config.settings import Settings
from tiffin.errors import StartupError, Unavailable
from tiffin.front.app import build_app
from tiffin.front.client.transport import InProcess
from tiffin.front.gateway import Gateway
from tiffin.host.pool import Pool
from tiffin.jobs.calls import Answer, RouteCall, answer
from tiffin.jobs.fingerprint import Fingerprint, fingerprint
from tiffin.runner.wire import Progress

T = TypeVar("T")

_LIGHT_WINDOW = 1024


class LocalModel:
    """A model behind the front's routes, with no server. It must be created and used on one event loop."""

    def __init__(self, settings: Settings, observe: Callable[[Progress], None] = lambda _: None) -> None:
        # A job gains nothing by waiting for more requests to batch, and it has one runner.
        self.settings = settings.model_copy(update={"tiffin_max_wait_ms": 0, "workers": 1})
        self.description: dict[str, Any] = {}
        self._failures: list[str] = []
        self._app = build_app(self.settings)
        give_up = self._failures.append
        self._pool = Pool(self.settings, 0, lambda progress, *_: observe(progress), give_up, unattended=False)
        self.gateway = self._app.state.gateway = Gateway(InProcess(self._pool), self.settings)

    async def load(self) -> None:
        """Waits until the model is loaded. Raises StartupError if it cannot be."""
        try:
            self.description = await self.gateway.default.description()
        except Unavailable:
            self._require_alive()
            raise

    def _require_alive(self) -> None:
        if self._failures:
            raise StartupError(self._failures[0])

    @property
    def window(self) -> int:
        """Returns how many rows to keep in flight."""
        size = self.description["max_batch_size"]
        return min(2048, max(2 * size, 16 if self.description["slow"] else _LIGHT_WINDOW))

    async def answer(self, call: RouteCall) -> Answer:
        self._require_alive()
        return await answer(self._app, call)

    def fingerprint(self) -> Fingerprint:
        return fingerprint(self.description, self.settings)

    async def close(self) -> None:
        await self.gateway.close()
        await self._pool.close()


class ModelThread:
    """A LocalModel for callers that block, even those that run inside an event loop, as a notebook's cells do."""

    def __init__(self, settings: Settings, observe: Callable[[Progress], None] = lambda _: None) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="tiffin", daemon=True)
        self._thread.start()

        async def start() -> LocalModel:
            return LocalModel(settings, observe)

        self.model = self.run(start())
        try:
            self.run(self.model.load())
        except BaseException:
            self.close()
            raise

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # This stops the work after Ctrl-C.

    def close(self) -> None:
        closing = asyncio.run_coroutine_threadsafe(self.model.close(), self._loop)
        closing.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
        if threading.current_thread() is not self._thread:  # The garbage collector may call this on any thread.
            self._thread.join()
            self._loop.close()
