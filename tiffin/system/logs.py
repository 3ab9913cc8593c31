"""Formats every process's log as text or JSON, and keeps secrets and callers' inputs out of it."""

import functools
import json
import logging
import re
import time
import traceback
from collections.abc import Callable, Iterable
from contextvars import ContextVar

from tiffin.config.settings import Settings

request_id: ContextVar[str] = ContextVar("request_id", default="")

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_SHORTEST_SECRET = 8  # Hiding a secret such as "1" would garble every line.


class Formatter(logging.Formatter):
    def __init__(self, settings: Settings, component: str, context: Callable[[], dict[str, str]] = dict) -> None:
        """`context` returns the ids of the requests that are being worked on."""
        super().__init__()
        self._as_json = settings.tiffin_log_format == "json"
        self._secrets = settings.secrets
        self._component = component
        self._context = context

    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        ids = {name: value for name, value in self._context().items() if value}
        when = _written_time(int(record.created))
        if self._as_json:
            entry = {"time": when, "level": record.levelname, "component": self._component, "logger": record.name}
            entry |= {"message": message, **ids, **getattr(record, "fields", {})}
            entry |= {"exception": trace} if trace else {}
            return json.dumps({k: redacted(v, self._secrets) if isinstance(v, str) else v for k, v in entry.items()})
        suffix = f" ({','.join(map('='.join, ids.items()))})" if ids else ""
        line = f"{when} [{record.levelname}] [{self._component}] {message}{suffix}"
        return redacted(f"{line}\n{trace}" if trace else line, self._secrets)


@functools.lru_cache(1)
def _written_time(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(seconds))


def use(formatter: Formatter, *loggers: str) -> None:
    """Gives the formatter to the root's handlers, and to those of the named loggers."""
    for name in (None, *loggers):
        for handler in logging.getLogger(name).handlers:
            handler.setFormatter(formatter)


def redacted(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def printable(text: str, limit: int = 200) -> str:
    """Escapes a caller's text, so that it cannot start a log line of its own."""
    text = text[:limit]
    return text if text.isprintable() else _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def log_fault(logger: logging.Logger, what: str, error: BaseException, level: int = logging.ERROR) -> None:
    """An exception's message may quote an input, so only LOG_LEVEL=DEBUG shows more than its kind and its place."""
    if logger.isEnabledFor(logging.DEBUG):
        logger.log(level, "%s", what, exc_info=error)
    else:
        frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        logger.log(level, "%s: %s, whose message LOG_LEVEL=DEBUG shows\n%s", what, type(error).__name__, frames)
