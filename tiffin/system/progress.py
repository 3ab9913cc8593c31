"""Logs the progress of a slow step, so that a start never looks stuck."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

logger = logging.getLogger(__name__)

_INTERVAL_SECONDS = 5.0


@contextmanager
def logged_regularly(describe: Callable[[], str]) -> Iterator[None]:
    done = threading.Event()

    def report() -> None:
        while not done.wait(_INTERVAL_SECONDS):
            logger.info("%s", describe())

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def logged_wait(doing: str) -> AbstractContextManager[None]:
    """Counts the seconds of a step that has no other measure."""
    started = time.monotonic()
    return logged_regularly(lambda: f"{doing}: {time.monotonic() - started:.0f} s so far")
