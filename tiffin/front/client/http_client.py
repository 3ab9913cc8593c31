"""A small HTTP client for calls to the model service. With aiohttp's, a tiny model answers a fifth fewer requests."""

import asyncio
import ssl
import time
from collections import deque
from collections.abc import AsyncGenerator
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import httptools

_SLICE_BYTES = 1 << 20


class StatusError(Exception):
    """The server answered with the status in `args`, which is not 200."""


class HttpClient:
    def __init__(self, url: str, headers: dict[str, str], keep_alive_seconds: float) -> None:
        """A `file:` URL names a Unix socket."""
        self._address = address = urlsplit(url)
        self._tls = ssl.create_default_context() if address.scheme == "https" else None
        self._root = "" if address.scheme == "file" else address.path.rstrip("/")
        self._lines = _lines({"Host": address.netloc or "localhost", **headers})
        self._keep_alive = keep_alive_seconds
        self._idle: deque[tuple[float, _Connection]] = deque()  # Each has the time until which it may be used.

    async def post(self, api: str, body: list[bytes], headers: dict[str, str]) -> bytes:
        """Returns the whole answer, or raises StatusError or OSError."""
        connection, pieces = await self._sent(api, body, headers), []
        try:
            while not connection.is_answered:
                pieces.append(await connection.receive())
        finally:
            self._release(connection)
        return b"".join(pieces)

    async def stream(self, api: str, body: list[bytes], headers: dict[str, str]) -> AsyncGenerator[bytes, None]:
        """Yields the answer as it arrives. Closing this closes the connection."""
        connection = await self._sent(api, body, headers)
        try:
            while not connection.is_answered:
                yield await connection.receive()
        finally:
            self._release(connection)

    def close(self) -> None:
        self._reusable(float("inf"))

    async def _sent(self, api: str, body: list[bytes], headers: dict[str, str]) -> "_Connection":
        connection = self._reusable(time.monotonic()) or await self._connect()
        lines = f"{self._lines}{_lines(headers)}Content-Length: {sum(map(len, body))}\r\n"
        try:
            await connection.send(f"POST {self._root}/{api} HTTP/1.1\r\n{lines}\r\n".encode(), body)
        except BaseException:
            connection.transport.abort()
            raise
        return connection

    async def _connect(self) -> "_Connection":
        loop, address = asyncio.get_running_loop(), self._address
        if address.scheme == "file":
            return (await loop.create_unix_connection(_Connection, url2pathname(address.path)))[1]
        port = address.port or (443 if self._tls else 80)
        return (await loop.create_connection(_Connection, address.hostname or "", port, ssl=self._tls))[1]

    def _release(self, connection: "_Connection") -> None:
        if connection.is_answered and connection.keeps_alive:
            self._idle.append((time.monotonic() + self._keep_alive, connection))
        else:
            connection.transport.abort()

    def _reusable(self, now: float) -> "_Connection | None":
        while self._idle:
            # Taking the oldest spreads the calls over all the workers' connections.
            until, each = self._idle.popleft()
            if now < until and not each.transport.is_closing():
                return each
            each.transport.close()
        return None


def _lines(headers: dict[str, str]) -> str:
    return "".join([f"{name}: {value}\r\n" for name, value in headers.items()])


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.is_answered = self.keeps_alive = False  # It is answered once `receive` has returned the last part.
        self._is_complete = self._is_full = False
        self._failure: OSError | None = None
        self._pieces: list[bytes] = []
        self._waiter: asyncio.Future[None] | None = None
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)

    async def send(self, head: bytes, body: list[bytes]) -> None:
        self.is_answered = self._is_complete = False
        for piece in body:
            for start in range(0, len(piece), _SLICE_BYTES):
                while self._is_full and not self._failure:
                    await self._change()
                if self._failure or self.transport.is_closing():
                    raise self._failure or ConnectionResetError
                self.transport.write(head + piece[start : start + _SLICE_BYTES])
                head = b""

    async def receive(self) -> bytes:
        """Returns the next part of the answer's body."""
        while not (self._pieces or self._is_complete):
            if self._failure:
                raise self._failure
            await self._change()
        if (status := self._parser.get_status_code()) != 200:
            raise StatusError(status)
        body, self.is_answered = b"".join(self._pieces), self._is_complete
        self._pieces.clear()
        if not (self.transport.is_closing() or self.transport.is_reading()):
            self.transport.resume_reading()
        return body

    # The transport and the parser call the methods below.

    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        self._failure = self._failure or ConnectionResetError()
        self._wake()

    def data_received(self, data: bytes) -> None:
        if self._pieces:  # The reader is behind, so what follows waits in the model worker.
            self.transport.pause_reading()
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self._failure = ConnectionError("the answer is not HTTP")
            self.transport.abort()
        self._wake()

    def on_message_complete(self) -> None:
        self._is_complete, self.keeps_alive = True, self._parser.should_keep_alive()

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        self._wake()

    def _change(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
