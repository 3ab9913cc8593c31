"""Server-sent events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tiffin.errors import TooLate, Unavailable
from tiffin.front.admission import Ticket
from tiffin.front.responses.results import to_json

EVENT_STREAM = "text/event-stream"

# Clients that split on Python's idea of a line would break an event at these.
_LINE_BREAKS = {char.encode(): f"\\u{ord(char):04x}".encode() for char in "\x85\u2028\u2029"}


def event(value: Any) -> bytes:
    """Bytes go as they are, and anything else as JSON."""
    data = value if isinstance(value, bytes) else to_json(value)
    if not data.isascii():
        for char, escaped in _LINE_BREAKS.items():
            data = data.replace(char, escaped)
    return b"data: " + data + b"\n\n"


class EventStream(Response):
    """Unlike Starlette's, it closes its source however it ends. CancelOnDisconnect notices a caller who leaves."""

    media_type = EVENT_STREAM

    def __init__(self, pieces: AsyncGenerator[bytes, None], headers: dict[str, str], ticket: Ticket) -> None:
        self._pieces = pieces
        self._ticket = ticket
        self.status_code = 200
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no", **headers})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(TooLate, Unavailable):  # the caller does not read, so it cannot be told
            async with aclosing(self._pieces) as pieces:
                await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
                async for piece in pieces:
                    async with self._ticket.in_time():
                        await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body"})
