"""Logs a download's progress in bytes. huggingface_hub shows that only on a terminal."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

logger = logging.getLogger(__name__)

_INTERVAL_SECONDS = 5.0


@contextmanager
def logged_progress(storage: Path, total_bytes: int) -> Iterator[None]:
    """Watches `storage` grow, which works whichever transport fills it."""
    before = _stored_bytes(storage)
    of_total = f" of {total_bytes / 1e6:.0f}" if total_bytes else ""  # A mirror may not give sizes.
    done = threading.Event()

    def report() -> None:
        while not done.wait(_INTERVAL_SECONDS):
            logger.info("Downloaded %.0f%s MB", (_stored_bytes(storage) - before) / 1e6, of_total)

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _stored_bytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # A file is renamed when its download completes.
            # Blocks count, and not the size, because a file may be written out of order.
            total += path.lstat().st_blocks * 512
    return total
