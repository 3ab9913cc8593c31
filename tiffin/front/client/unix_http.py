"""A small HTTP client for light calls over a Unix socket. With aiohttp, a tiny model answers a fifth fewer."""

import asyncio
from typing import Any

import httptools


class UnixHttp:
    def __init__(self, socket_path: str, headers: dict[str, str], keep_alive_seconds: float) -> None:
        self._path = socket_path
        self._headers = {"Host": "localhost", **headers}
        self._keep_alive = keep_alive_seconds
        self._idle: list[tuple[float, _Connection]] = []  # Each has the time until which it may be used.

    async def post(self, api: str, body: bytes, headers: dict[str, str]) -> tuple[int, bytes]:
        """Returns the status and the body, or raises OSError. Cancelling it closes the connection."""
        loop = asyncio.get_running_loop()
        connection = self._reusable(loop.time()) or (await loop.create_unix_connection(_Connection, self._path))[1]
        lines = "".join(f"{name}: {value}\r\n" for name, value in (self._headers | headers).items())
        try:
            answer = await connection.request(f"POST /{api} HTTP/1.1\r\n{lines}\r\n".encode() + body)
        except BaseException:
            connection.transport.abort()
            raise
        if not connection.transport.is_closing():
            self._idle.append((loop.time() + self._keep_alive, connection))
        return answer

    def close(self) -> None:
        self._reusable(float("inf"))

    def _reusable(self, now: float) -> "_Connection | None":
        while self._idle:
            # Taking the oldest spreads the calls over all the workers' connections.
            until, connection = self._idle.pop(0)
            if now < until and not connection.transport.is_closing():
                return connection
            connection.transport.close()
        return None


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._answer: asyncio.Future[tuple[int, bytes]] | None = None
        self._pieces: list[bytes] = []

    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport

    def request(self, message: bytes) -> asyncio.Future[tuple[int, bytes]]:
        if self.transport.is_closing():
            raise ConnectionResetError
        self._answer = asyncio.get_running_loop().create_future()
        self.transport.write(message)
        return self._answer

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        answer, pieces, self._answer, self._pieces = self._answer, self._pieces, None, []
        if answer and not answer.done():
            answer.set_result((self._parser.get_status_code(), b"".join(pieces)))
        if not self._parser.should_keep_alive():
            self.transport.close()

    def connection_lost(self, _: Exception | None) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_exception(ConnectionResetError())
