"""Ends a process whose GPU can no longer be used."""

import logging
import os
from typing import NoReturn

from tiffin.errors import one_line

logger = logging.getLogger(__name__)

# After one of these, every later CUDA call in the process fails too.
_FATAL = ("an illegal memory access", "device-side assert", "unspecified launch failure", "misaligned address")


def exit_if_device_is_lost(error: Exception) -> None:
    if any(words in str(error) for words in _FATAL):
        abandon_device(error)


def abandon_device(error: Exception) -> NoReturn:
    """Exits without unwinding, so that the worker sees which requests were running and starts another process."""
    logger.error("This process can no longer use its GPU: %s", one_line(error, 300))
    os._exit(1)
