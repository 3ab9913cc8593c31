"""Says which requests a fault is blamed on, and what their callers are told."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from tiffin.errors import InternalError, TiffinError, TooLarge
from tiffin.system.logs import log_fault
from tiffin.system.memory import is_out_of_memory

logger = logging.getLogger(__name__)

Focus = Callable[[Sequence[int]], AbstractContextManager[Any]]  # It is told which requests are being worked on.


def presentable(error: Exception) -> TiffinError:
    """Returns an error that a caller may see. Our own faults are logged, and the caller learns only their kind."""
    if isinstance(error, TiffinError):
        return error
    log_fault(logger, "A request failed in the model", error)
    if is_out_of_memory(error):
        return TooLarge("the model has not enough memory for one of the inputs, even alone")
    return InternalError(f"the model failed with {type(error).__name__}")
