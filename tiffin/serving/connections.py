"""Limits one connection: its head has a bounded size, and its caller must keep sending and reading."""

import asyncio
import logging
import socket
import sys
from http import HTTPStatus
from typing import Any, ClassVar

import httptools
import orjson
import uvicorn.config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tiffin.messages import ANSWER_BYTES
from tiffin.serving.internals import changed, require_names

logger = logging.getLogger(__name__)

MAX_HEAD_BYTES = 128 << 10

_TICK_SECONDS = 2.0  # Ticks are counted, not time, so that a busy or paused server blames no caller.
_SILENT_TICKS = 15
_UNREAD_TICKS = 30
_LEAST_BYTES = 1024  # A caller who sends less in all the silent ticks counts as silent.
_LEAST_SHARE = 1 / 256  # A large upload must grow by this share of itself, or a trickle could keep its room.
_UNSENT_BYTES = 128 << 10  # The kernel would hold megabytes, and hide the progress of a slow reader.


def guard_connections(max_unread_bytes: float) -> None:
    """BentoML's worker makes its uvicorn server after this call, and has no option for the protocol."""
    require_names(HttpToolsProtocol, "on_headers_complete", "on_body", "on_message_complete", "send_400_response")
    require_names(HttpToolsProtocol, "_should_upgrade", "_unsupported_upgrade_warning")
    if "auto" not in uvicorn.config.HTTP_PROTOCOLS:
        raise changed("the HTTP protocol `auto`")
    GuardedProtocol.max_unread_bytes = max_unread_bytes
    uvicorn.config.HTTP_PROTOCOLS["auto"] = f"{__name__}:{GuardedProtocol.__name__}"


class _HeadWithBody:
    """Sends an answer's head with its body if that has a known length. Each write would wake the caller."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head = b""
        self._started = False
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if not (self._started or data.startswith(b"HTTP/1.1 100 ")):
            self._started = True
            if b"\r\ncontent-length: " in data:
                self._head = data
                return
        head, self._head = self._head, b""
        self._transport.writelines((head, data))

    def close(self) -> None:
        if self._head:
            self.write(b"")
        self._transport.close()


class GuardedProtocol(HttpToolsProtocol):
    """Adds limits to uvicorn's protocol, which would wait for ever for a head, a body or a reader."""

    max_unread_bytes: ClassVar[float] = float("inf")
    _unread_bytes: ClassVar[int] = 0  # This adds up all the connections whose callers have stopped reading.

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._unparsed = self._received = self._heard = self._silent = self._unread = self._buffered = self._counted = 0
        self._timer: asyncio.TimerHandle | None = None
        self._declined = b""  # This holds the head of a request that offered another protocol, without that offer.
        self._rest_start = 0
        if self.client:  # A Unix socket has no client address, and only our own front calls it.
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
            self._timer = self.loop.call_later(_TICK_SECONDS, self._tick)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._count_unread(0)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unparsed += len(data)
        self._heard += len(data)
        super().data_received(data)
        while self._declined and not self.transport.is_closing():
            data, self._declined = self._declined + data[self._rest_start :], b""
            # The old parser has seen a whole request, and takes no more if that asked to close the connection.
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # uvicorn sets this too.
            super().data_received(data)
        if self._unparsed > MAX_HEAD_BYTES:
            self._refuse_head()

    def on_headers_complete(self) -> None:
        size, self._unparsed = self._unparsed, 0
        if size > MAX_HEAD_BYTES and len(self.url) + sum(len(a) + len(b) for a, b in self.headers) > MAX_HEAD_BYTES:
            self._refuse_head()
            raise ValueError  # This stops the parser.
        if self.parser.should_upgrade() and b"upgrade" in dict(self.headers):
            # Java offers HTTP/2 by default, and the parser would skip the body. So it reads the request again.
            kept = (b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade")
            start = b"%s %s HTTP/%s\r\n" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
            self._declined = b"".join([start, *kept, b"\r\n"])
        else:
            super().on_headers_complete()
            if self.cycle.scope["method"] == "POST":
                self.cycle.transport = _HeadWithBody(self.transport)  # type: ignore[assignment]

    def _should_upgrade(self) -> bool:
        return False

    def _unsupported_upgrade_warning(self) -> None:
        """uvicorn calls this while it handles the parser's exception, which says where the head ended."""
        error = sys.exception()
        assert error
        self._rest_start = error.args[0]

    def on_body(self, body: bytes) -> None:
        self._unparsed, self._received = 0, self._received + len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._received = self._heard = self._silent = 0
        if not self._declined:
            super().on_message_complete()

    def resume_writing(self) -> None:
        self._buffered = 0
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        if not self.transport.is_closing():
            super().send_400_response(msg)

    def _tick(self) -> None:
        self._timer = self.loop.call_later(_TICK_SECONDS, self._tick)
        buffered, self._buffered = self._buffered, self.transport.get_write_buffer_size()
        if 0 < buffered <= self._buffered:
            self._unread += 1
            self._count_unread(self._buffered + self.cycle.scope["state"].get(ANSWER_BYTES, 0))
            if self._unread >= _UNREAD_TICKS or GuardedProtocol._unread_bytes > self.max_unread_bytes:
                logger.warning("Closing a connection whose caller does not read its answer")
                self._count_unread(0)
                self.transport.abort()
            return
        self._unread = 0
        self._count_unread(0)
        least = max(_LEAST_BYTES, int(self._received * _LEAST_SHARE))
        if self._heard >= least or self._buffered or not self._awaits_caller():
            self._heard = self._silent = 0
        elif (silent := self._silent + 1) < _SILENT_TICKS:
            self._silent = silent
        else:
            self._refuse(408, f"less than {least} bytes of the request came in {silent * _TICK_SECONDS:g} s")

    def _awaits_caller(self) -> bool:
        cycle = self.cycle
        if cycle is None or cycle.response_complete:
            return self.timeout_keep_alive_task is None  # Between two requests, uvicorn's own timer runs.
        return cycle.more_body and not cycle.waiting_for_100_continue and not self.flow.read_paused

    def _count_unread(self, size: int) -> None:
        GuardedProtocol._unread_bytes += size - self._counted
        self._counted = size

    def _refuse_head(self) -> None:
        self._refuse(431, f"a request's URL and headers may have {MAX_HEAD_BYTES >> 10} KiB")

    def _refuse(self, status: int, message: str) -> None:
        cycle = self.cycle
        if not self.transport.is_closing() and (cycle is None or cycle.response_complete or not cycle.response_started):
            logger.warning("Refusing a request with %d: %s", status, message)
            body = orjson.dumps({"error": message})
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
            self.transport.write(f"{head}content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode() + body)
        self.transport.close()
