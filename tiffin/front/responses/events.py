"""Sends a response as server-sent events."""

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


class TypedEvent(dict[str, Any]):
    """An event whose `type` is also sent as its name, by which Anthropic's clients tell events apart."""


def event(value: Any) -> bytes:
    """Encodes one event. Bytes are sent as they are, and anything else as JSON."""
    data = value if isinstance(value, bytes) else to_json(value)
    if not data.isascii():
        for char, escaped in _LINE_BREAKS.items():
            data = data.replace(char, escaped)
    name = f"event: {value['type']}\n".encode() if isinstance(value, TypedEvent) else b""
    return name + b"data: " + data + b"\n\n"


class EventStream(Response):
    """A stream that, unlike Starlette's, always closes its source. CancelOnDisconnect notices a caller who leaves."""

    media_type = EVENT_STREAM

    def __init__(self, pieces: AsyncGenerator[bytes, None], headers: dict[str, str], ticket: Ticket) -> None:
        self._pieces = pieces
        self._ticket = ticket
        self.status_code = 200
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no", **headers})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(TooLate, Unavailable):  # The caller has stopped reading, so it cannot be told.
            async with aclosing(self._pieces) as pieces:
                await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
                async for piece in pieces:
                    async with self._ticket.in_time():
                        await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body"})
