"""On SIGTERM the front finishes what it has accepted, and the model's workers outlast it.

The supervisor signals both at once. A lock in the run directory, held by the front, puts them in order.
"""

import asyncio
import fcntl
import logging
import os
import signal
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path
from types import FrameType

from tiffin.config.settings import Settings

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 3  # Requests that ran out of time need this long for their refusals to be sent.


def drain_first(settings: Settings, drain: Callable[[], Awaitable[None]]) -> None:
    """Makes the front finish its accepted requests before it stops."""
    if settings.tiffin_run_dir:
        lock = _open_lock(settings.tiffin_run_dir)
        fcntl.flock(lock, fcntl.LOCK_SH)

        async def drain_and_release() -> None:
            logger.info("Stopping: finishing the accepted requests, for up to %g s", settings.graceful_timeout)
            await drain()
            os.close(lock)

        _before_stopping(drain_and_release, settings.graceful_timeout + _LAST_WORDS_SECONDS)


def outlast_front(settings: Settings) -> None:
    """Makes a model worker wait for the front before it stops. If it is served apart, it finds the lock free."""
    if settings.tiffin_run_dir:
        lock = _open_lock(settings.tiffin_run_dir)

        async def wait_for_front() -> None:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return os.close(lock)
                except BlockingIOError:
                    await asyncio.sleep(0.02)

        _before_stopping(wait_for_front, settings.graceful_timeout + _LAST_WORDS_SECONDS)


def _open_lock(run_dir: Path) -> int:
    return os.open(run_dir / "front.lock", os.O_RDWR | os.O_CREAT, 0o600)


def _before_stopping(prepare: Callable[[], Awaitable[None]], limit_seconds: float) -> None:
    """Puts `prepare` before the HTTP server's own handler, which closes the connections."""
    stop, loop = signal.getsignal(signal.SIGTERM), asyncio.get_running_loop()
    if not callable(stop) or threading.current_thread() is not threading.main_thread():
        return
    stopping: list[asyncio.Task[None]] = []

    async def prepare_and_stop() -> None:
        # A client that neither sends nor reads would hold the server for ever.
        loop.call_later(limit_seconds, os._exit, 0)
        await prepare()
        stop(signal.SIGTERM, None)

    def begin() -> None:
        if not stopping:
            stopping.append(loop.create_task(prepare_and_stop()))

    def on_signal(_number: int, _frame: FrameType | None) -> None:
        loop.call_soon_threadsafe(begin)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)
