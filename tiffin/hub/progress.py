"""Logs a download's progress in bytes. huggingface_hub shows that only on a terminal."""

from contextlib import AbstractContextManager, suppress
from pathlib import Path

from tiffin.system.progress import logged_regularly


def logged_progress(storage: Path, total_bytes: int) -> AbstractContextManager[None]:
    """Watches `storage` grow, which works whichever transport fills it."""
    before = _stored_bytes(storage)
    of_total = f" of {total_bytes / 1e6:.0f}" if total_bytes else ""  # A mirror may not give sizes.
    return logged_regularly(lambda: f"Downloaded {(_stored_bytes(storage) - before) / 1e6:.0f}{of_total} MB")


def _stored_bytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # A file is renamed when its download completes.
            # Blocks count, and not the size, because a file may be written out of order.
            total += path.lstat().st_blocks * 512
    return total
