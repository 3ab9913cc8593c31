"""Explains why a faster engine does not serve a model."""

import logging

from tiffin.engines.architectures.spec import Unsupported
from tiffin.errors import StartupError, one_line

logger = logging.getLogger(__name__)


def fallback_reason(error: Exception, failure: str, limit: int = 400) -> str:
    """Returns the reason for the log and /info. A StartupError is raised again, because no fallback would cure it."""
    if isinstance(error, StartupError):
        raise error
    logger.debug("Falling back, because %s", failure, exc_info=error)
    return str(error) if isinstance(error, Unsupported) else f"{failure}: {one_line(error, limit)}"
