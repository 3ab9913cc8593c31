"""A small HTTP client for calls to the model service. With aiohttp's, a tiny model answers a fifth fewer requests."""

import asyncio
import ssl
from collections import deque
from collections.abc import AsyncGenerator
from functools import partial
from urllib.parse import urlsplit
from urllib.request import url2pathname

import httptools

_SLICE_BYTES = 1 << 20


class StatusError(Exception):
    """The server answered with the status in `args`, which is not 200."""


class HttpClient:
    def __init__(self, url: str, headers: dict[str, str], keep_alive_seconds: float) -> None:
        """A `file:` URL names a Unix socket."""
        address = urlsplit(url)
        if address.scheme == "file":
            self._connect = partial(asyncio.open_unix_connection, url2pathname(address.path))
        else:
            tls = ssl.create_default_context() if address.scheme == "https" else None
            port = address.port or (443 if tls else 80)
            self._connect = partial(asyncio.open_connection, address.hostname, port, ssl=tls)
        self._root = "" if address.scheme == "file" else address.path.rstrip("/")
        self._headers = {"Host": address.netloc or "localhost", **headers}
        self._keep_alive = keep_alive_seconds
        self._idle: deque[tuple[float, _Connection]] = deque()  # Each has the time until which it may be used.

    async def post(self, api: str, body: list[bytes], headers: dict[str, str]) -> AsyncGenerator[bytes, None]:
        """Yields the answer as it arrives, or raises StatusError or OSError. Closing this closes the connection."""
        clock = asyncio.get_running_loop().time
        connection = self._reusable(clock()) or _Connection(*await self._connect())
        headers = {**self._headers, **headers, "Content-Length": str(sum(map(len, body)))}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        try:
            await connection.send(f"POST {self._root}/{api} HTTP/1.1\r\n{lines}\r\n".encode(), body)
            while not connection.is_answered:
                yield await connection.receive()
        except BaseException:
            connection.writer.transport.abort()
            raise
        self._idle.append((clock() + self._keep_alive, connection))

    def close(self) -> None:
        self._reusable(float("inf"))

    def _reusable(self, now: float) -> "_Connection | None":
        while self._idle:
            # Taking the oldest spreads the calls over all the workers' connections.
            until, each = self._idle.popleft()
            if now < until and each.keeps_alive and not (each.reader.at_eof() or each.writer.is_closing()):
                return each
            each.writer.close()
        return None


class _Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        self.is_answered = self.keeps_alive = False
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)

    async def send(self, head: bytes, body: list[bytes]) -> None:
        self.is_answered = False
        for piece in body:
            for start in range(0, len(piece), _SLICE_BYTES):
                self.writer.write(head + piece[start : start + _SLICE_BYTES])
                head = b""
                await self.writer.drain()

    async def receive(self) -> bytes:
        """Returns the next part of the answer's body."""
        while not (self._pieces or self.is_answered):
            if not (data := await self.reader.read(_SLICE_BYTES)):
                raise ConnectionResetError
            try:
                self._parser.feed_data(data)
            except httptools.HttpParserError as error:
                raise ConnectionError("the answer is not HTTP") from error
        if (status := self._parser.get_status_code()) != 200:
            raise StatusError(status)
        body = b"".join(self._pieces)
        self._pieces.clear()
        return body

    def on_message_complete(self) -> None:
        self.is_answered, self.keeps_alive = True, self._parser.should_keep_alive()
