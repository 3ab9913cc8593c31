"""One HTTP request and its response: what every protocol shares."""

import functools
import logging
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse

from tiffin import errors
from tiffin.front.events import EventStream, event
from tiffin.front.gateway import Gateway
from tiffin.front.results import PIECE_BYTES, json_pieces, to_json
from tiffin.messages import Blob, Reply, Request

logger = logging.getLogger(__name__)

Envelope = Callable[[str, int], Any]  # from an error's message and status to its body
Endpoint = Callable[[HttpRequest], Awaitable[Response]]

# Bytes may repeat a caller's text, under a type that the caller chose.
NEVER_A_PAGE = {"X-Content-Type-Options": "nosniff", "Content-Security-Policy": "sandbox"}
_STATUSES = {
    errors.TooLarge: 413,
    errors.UnreadableType: 415,
    errors.UnwritableType: 406,
    errors.NotFound: 404,
    errors.BadInput: 400,
    errors.Unavailable: 503,
}


@dataclass
class JobRow:
    background: bool
    error: Exception | None = None


class Exchange:
    def __init__(self, http: HttpRequest) -> None:
        self.http = http
        self.gateway: Gateway = http.app.state.gateway
        self.reply = Reply()
        self._row: JobRow | None = http.scope.get("state", {}).get(
            "row"
        )  # set when a batch job calls, in place of a client
        self._started = time.perf_counter()
        self._queue_seconds = 0.0

    async def ask(self, request: Request) -> Any:
        """The model's result, or its error raised."""
        asked, request.background = time.perf_counter(), bool(self._row and self._row.background)
        self.reply = await self.gateway.ask(request)
        if self.reply.error:
            raise self.reply.error
        self._count_queue_time(self.reply, asked)
        return self.reply.result

    async def stream(
        self,
        request: Request,
        envelope: Envelope,
        events: Callable[[Any], Iterable[Any]] = lambda result: [result],
        closing: Callable[[], Iterable[Any]] = tuple,
    ) -> EventStream:
        """Raises if the request is refused. A later failure becomes the stream's last event."""

        async def written() -> AsyncGenerator[bytes, None]:
            accepted = False
            try:
                async with aclosing(self.gateway.stream(request)) as arrivals:
                    async for replies in arrivals:
                        if not accepted and not replies[0].error:
                            self.reply, accepted = replies[0], True
                            yield b""
                        results = (reply.result for reply in replies if reply.result is not None)
                        if data := b"".join(event(each) for result in results for each in events(result)):
                            yield data
                        if replies[-1].error:
                            raise replies[-1].error
                self._count_queue_time(replies[-1], self._started)
                yield b"".join(map(event, closing()))
            except Exception as error:
                if not accepted:
                    raise
                yield event(self._failure(error, envelope)[0])

        if self._row:
            raise errors.BadInput("a batch cannot stream")
        request.stream, pieces = True, written()
        await anext(pieces)
        return EventStream(pieces, {"X-Truncated": str(self.reply.truncated)} if self.reply.truncated else {})

    def _count_queue_time(self, reply: Reply, asked: float) -> None:
        self._queue_seconds = max(0.0, time.perf_counter() - asked - reply.compute_seconds)
        self.gateway.queue_seconds.observe(self._queue_seconds)

    def respond(self, value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
        if isinstance(value, Response):
            return value
        seconds = {
            "queue": self._queue_seconds,
            "compute": self.reply.compute_seconds,
            "total": time.perf_counter() - self._started,
        }
        headers = {
            "X-Batch-Size": str(self.reply.batch_size),
            "Server-Timing": ", ".join(f"{name};dur={spent * 1000:.2f}" for name, spent in seconds.items()),
            **(headers or {}),
        }
        if self.reply.truncated:
            headers["X-Truncated"] = str(self.reply.truncated)
        if self.reply.unfinished:
            headers["X-Output-Truncated"] = str(self.reply.unfinished)
        if value is None:  # from custom code
            return Response(None, 204, headers)
        if isinstance(value, Blob):
            return Response(value.data, status, {**headers, **NEVER_A_PAGE}, value.media_type)
        if self.reply.output_bytes > PIECE_BYTES:
            return StreamingResponse(json_pieces(value, self.reply.output_bytes), status, headers, "application/json")
        return Response(to_json(value), status, headers, "application/json")

    def refuse(self, error: Exception, envelope: Envelope) -> Response:
        if self._row:
            self._row.error = error
        return self.respond(*self._failure(error, envelope))

    def _failure(self, error: Exception, envelope: Envelope) -> tuple[Any, int, dict[str, str]]:
        status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
        if status != 500:
            return envelope(str(error), status), status, {"Retry-After": "1"} if status == 503 else {}
        request_id = uuid.uuid4().hex
        ours = isinstance(error, errors.InternalError)  # the runner has logged its traceback
        logger.error("Request %s failed: %s", request_id, error, exc_info=None if ours else error)
        message = f"{error if ours else 'internal error'} (request id {request_id})"
        return envelope(message, status), status, {"X-Request-Id": request_id}


def plain_envelope(message: str, _status: int) -> dict[str, str]:
    return {"error": message}


def json_route(
    envelope: Envelope = plain_envelope,
) -> Callable[[Callable[[Exchange], Awaitable[Any]]], Endpoint]:
    """Makes an endpoint of a function that returns a JSON value, a Blob or a Response, or raises."""

    def decorate(answer: Callable[[Exchange], Awaitable[Any]]) -> Endpoint:
        @functools.wraps(answer)
        async def endpoint(http: HttpRequest) -> Response:
            exchange = Exchange(http)
            try:
                return exchange.respond(await answer(exchange))
            except ClientDisconnect:
                return Response(status_code=204)
            except Exception as error:
                return exchange.refuse(error, envelope)

        return endpoint

    return decorate
