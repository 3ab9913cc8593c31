"""The context of one HTTP request, through which every protocol reaches the model and responds."""

import functools
import logging
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse

from tiffin import errors
from tiffin.front.access import own_note
from tiffin.front.admission import CountedBody, Ticket
from tiffin.front.disconnects import KEEPS_WORKING
from tiffin.front.gateway import Gateway, listed_as, no_such_model, other_than_pinned, pin
from tiffin.front.media_urls import fetch_media
from tiffin.front.responses.events import EventStream, event
from tiffin.front.responses.results import PIECE_BYTES, json_pieces, to_json
from tiffin.messages import ANSWER_BYTES, MAX_RESULT_BYTES, Blob, Reply, Request
from tiffin.system import logs

logger = logging.getLogger(__name__)

Envelope = Callable[[Exception | str, int], Any]  # It makes an error's body from the error and its status.
Endpoint = Callable[[HttpRequest], Awaitable[Response]]

# A file may repeat a caller's text under a type that the caller chose, so no browser may run it.
NEVER_A_PAGE = {"X-Content-Type-Options": "nosniff", "Content-Security-Policy": "sandbox"}
_REQUESTS_AT_ONCE = 256  # Each request takes turns as a caller does, so a long list must not be sent all at once.
_STATUSES = {
    errors.TooLarge: 413,
    errors.UnreadableType: 415,
    errors.UnwritableType: 406,
    errors.NotFound: 404,
    errors.Forbidden: 403,
    errors.BadInput: 400,
    errors.Unavailable: 503,
    errors.TooLate: 504,
}


@dataclass
class JobRow:
    background: bool
    holds_files: bool = False
    error: Exception | None = None
    is_blob: bool = False


class RequestContext:
    def __init__(self, http: HttpRequest) -> None:
        self.http = http
        self.gateway: Gateway = http.app.state.gateway
        self.pin = pin.get()
        self.client = self.gateway.own_client
        self._note = own_note()
        self.reply = Reply()
        self._row: JobRow | None = http.scope.get("state", {}).get("row")  # It is set if the caller is a batch job.
        self._ticket: Ticket | None = None
        self._upload: CountedBody | None = None
        self._started = time.perf_counter()
        self._queue_seconds = 0.0

    @property
    def is_row(self) -> bool:
        """Says whether the caller is a batch job."""
        return self._row is not None

    async def admit(self, answer: Callable[["RequestContext"], Awaitable[Any]]) -> Any:
        """Runs a route under the queue's limits. A batch job keeps its own window, and has no deadline."""
        if self._row:
            return await answer(self)
        status, self._note.is_work = self.gateway.poller.status, True
        if status and not status.listed and not self.http.path_params:  # Otherwise the model is not known yet.
            self._note.model = self.client.name
            self.client.guard.check()
        ticket = self._ticket = self.gateway.admission.enter()
        self._upload, value = CountedBody(self.http, ticket), None
        self.http = HttpRequest(self.http.scope, self._upload.receive)
        try:
            async with ticket.in_time():
                value = await answer(self)
            return value
        finally:
            if not isinstance(value, EventStream):
                ticket.close()

    async def choose_model(self, name: str | None, tasks: tuple[str, ...] = ()) -> None:
        """Picks the model that a body names, or else one that answers any of the tasks, by default the route's.

        A lone model takes any name, since clients must send their vendor's. So does the model in the path.
        """
        listed = (await self.gateway.poller.known_status()).listed
        if not listed:
            return
        if not self.pin:
            tasks = tasks or self.http.app.state.tasks_of(self.http.scope["endpoint"])
            self.client = await (self.gateway.client_for(name) if name else self.gateway.client_that_answers(tasks))
        elif name and self.pin.named is not None:
            if not (found := listed_as(name, self.pin.named)):
                raise no_such_model(name, self.pin.named)
            self.client = self.pin.named[found]
        elif name and (found := listed_as(name, listed)) not in (None, self.client.name):
            raise errors.BadInput(other_than_pinned(self.client.name, found))
        self._note.model = self.client.name

    async def model_name(self) -> str:
        return self.client.name or (await self.gateway.poller.known_status()).model_id

    async def description(self) -> dict[str, Any]:
        if self._ticket and self._upload:
            self._note.model = self.client.name
            self.client.guard.check()
            if not self.client.described:  # The request is about to wait for the model to load.
                self._ticket.queue()
                await self._upload.read_ahead()
        described = await self.client.description()
        self.http.scope[KEEPS_WORKING] = not described["discard_left"]
        return described

    async def takes_media(self) -> bool:
        """Says whether the body may hold media. With several models, only the body says which one is meant."""
        return bool((await self.gateway.poller.known_status()).listed or (await self.description())["takes_media"])

    async def ask(self, request: Request) -> Any:
        """Returns the model's result, or raises its error."""
        asked, request.background = time.perf_counter(), bool(self._row and self._row.background)
        request.holds_files = bool(self._row and self._row.holds_files)
        await self._join_queue(request)
        self.reply = await self.client.ask(request)
        if self.reply.error:
            raise self.reply.error
        self._note_tokens(self.reply)
        self._count_queue_time(self.reply, asked)
        return self.reply.result

    async def ask_each(self, requests: list[Request]) -> list[Reply]:
        """Returns a reply for each request, with its result or its caller's mistake. Any other error is raised."""
        asked, replies, whole = time.perf_counter(), [], self.reply
        for start in range(0, len(requests), _REQUESTS_AT_ONCE):
            group = requests[start : start + _REQUESTS_AT_ONCE]
            refusals = [await self._refusal(request) for request in group]
            fit = [request for request, refusal in zip(group, refusals, strict=True) if not refusal]
            answers = await self.client.ask_together(fit) if fit else []
            for reply in answers:
                if reply.error and not isinstance(reply.error, errors.BadInput):
                    raise reply.error
                self._note_tokens(reply)
                whole.batch_size = max(whole.batch_size, reply.batch_size)
                whole.truncated += reply.truncated
                whole.unfinished += reply.unfinished
                whole.output_bytes += reply.output_bytes
            if whole.output_bytes > MAX_RESULT_BYTES:
                raise errors.TooLarge(
                    f"the result would be larger than {MAX_RESULT_BYTES >> 20} MiB; send fewer inputs"
                )
            whole.compute_seconds += max((reply.compute_seconds for reply in answers), default=0)
            in_order = iter(answers)
            replies += [refusal or next(in_order) for refusal in refusals]
        self._count_queue_time(whole, asked)
        return replies

    async def _refusal(self, request: Request) -> Reply | None:
        try:
            await self._join_queue(request)
        except errors.BadInput as error:  # One of its URLs could not be fetched.
            return Reply(error=error)
        return None

    async def stream(
        self,
        request: Request,
        envelope: Envelope,
        events: Callable[[Any], Iterable[Any]] = lambda result: [result],
        closing: Callable[[], Awaitable[Iterable[Any]]] | None = None,
    ) -> EventStream:
        """Raises if the request is refused. A later failure becomes the stream's last event."""
        if not (ticket := self._ticket):
            raise errors.BadInput("a batch cannot stream")

        async def next_of(arrivals: AsyncGenerator[list[Reply], None]) -> list[Reply] | None:
            async with ticket.in_time():
                return await anext(arrivals, None)

        async def written() -> AsyncGenerator[bytes, None]:
            accepted, last = False, self.reply
            try:
                async with aclosing(self.client.stream(request)) as arrivals:
                    while replies := await next_of(arrivals):
                        self._note_stream(replies)
                        if not accepted and not replies[0].error:
                            self.reply, accepted = replies[0], True
                            yield b""
                        results = (reply.result for reply in replies if reply.result is not None)
                        if data := b"".join(event(each) for result in results for each in events(result)):
                            yield data
                        if failure := (last := replies[-1]).error:
                            raise failure
                self.reply = last
                self._count_queue_time(last, self._started)
                yield b"".join(map(event, await closing())) if closing else b""
            except Exception as error:
                if not accepted:
                    raise
                yield event(self._failure(error, envelope)[0])
            finally:
                ticket.close()

        await self._join_queue(request)
        request.stream, pieces = True, written()
        await anext(pieces)
        return EventStream(pieces, {"X-Truncated": str(self.reply.truncated)} if self.reply.truncated else {}, ticket)

    async def _join_queue(self, request: Request) -> None:
        described, ticket, request.id = await self.description(), self._ticket, logs.request_id.get()
        if ticket:
            ticket.queue()
        hosts = self.gateway.settings.tiffin_media_hosts
        are_texts = "text" in (request.parameters.get("modality"), request.extras.get("modality"))
        if hosts and described["takes_media"] and described["reads"] == "inputs" and not are_texts:
            await fetch_media(request, hosts, ticket.hold if ticket else lambda _: None)

    def _note_tokens(self, reply: Reply) -> None:
        self._note.input_tokens += reply.tokens
        self._note.output_tokens += reply.output_tokens

    def _note_stream(self, replies: list[Reply]) -> None:
        """Each reply has the counts so far, so a stream that is cut short has them too."""
        if counted := [reply for reply in replies if not reply.error]:
            self._note.input_tokens, self._note.output_tokens = counted[-1].tokens, counted[-1].output_tokens

    def _count_queue_time(self, reply: Reply, asked: float) -> None:
        self._queue_seconds = max(0.0, time.perf_counter() - asked - reply.compute_seconds)
        self.gateway.metrics.waited(self.client.name, self._queue_seconds)

    def respond(self, value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
        if isinstance(value, Response):
            return value
        queue, compute, total = self._queue_seconds, self.reply.compute_seconds, time.perf_counter() - self._started
        headers = {
            "X-Batch-Size": str(self.reply.batch_size),
            "Server-Timing": (
                f"queue;dur={queue * 1000:.2f}, compute;dur={compute * 1000:.2f}, total;dur={total * 1000:.2f}"
            ),
            **(headers or {}),
        }
        if self.reply.truncated:
            headers["X-Truncated"] = str(self.reply.truncated)
        if self.reply.unfinished:
            headers["X-Output-Truncated"] = str(self.reply.unfinished)
        if value is None:  # Custom code may return nothing.
            return Response(None, 204, headers)
        if isinstance(value, Blob):
            if self._row:
                self._row.is_blob = True
            return Response(value.data, status, {**headers, **NEVER_A_PAGE}, value.media_type)
        if self.reply.output_bytes > PIECE_BYTES:
            self.http.scope.setdefault("state", {})[ANSWER_BYTES] = self.reply.output_bytes
            return StreamingResponse(json_pieces(value, self.reply.output_bytes), status, headers, "application/json")
        return Response(to_json(value), status, headers, "application/json")

    def refuse(self, error: Exception, envelope: Envelope) -> Response:
        if self._row:
            self._row.error = error
        return self.respond(*self._failure(error, envelope))

    def _failure(self, error: Exception, envelope: Envelope) -> tuple[Any, int, dict[str, str]]:
        status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
        self._note.reason = str(error) if isinstance(error, errors.TiffinError) else "internal error"
        if status == 503:
            assert isinstance(error, errors.Unavailable)
            return envelope(error, status), status, {"Retry-After": str(max(1, math.ceil(error.retry_after)))}
        if status != 500:
            return envelope(error, status), status, {}
        if isinstance(error, errors.TiffinError):  # Its cause has been logged where it arose.
            logger.error("The request failed: %s", error)
        else:
            logs.log_fault(logger, "The request failed", error)
            error = errors.InternalError("internal error")
        request_id = logs.request_id.get()
        return envelope(f"{error} (request id {request_id})" if request_id else error, status), status, {}


def plain_envelope(error: Exception | str, _status: int) -> dict[str, str]:
    return {"error": str(error)}


def json_route(
    envelope: Envelope = plain_envelope,
) -> Callable[[Callable[[RequestContext], Awaitable[Any]]], Endpoint]:
    """Makes an endpoint of a function that returns a JSON value, a Blob or a Response, or raises."""

    def decorate(answer: Callable[[RequestContext], Awaitable[Any]]) -> Endpoint:
        @functools.wraps(answer)
        async def endpoint(http: HttpRequest) -> Response:
            context = RequestContext(http)
            try:
                return context.respond(await answer(context))
            except ClientDisconnect:
                return Response(status_code=204)
            except Exception as error:
                return context.refuse(error, envelope)

        return endpoint

    return decorate


def model_route(
    envelope: Envelope = plain_envelope,
) -> Callable[[Callable[[RequestContext], Awaitable[Any]]], Endpoint]:
    """Makes a json_route that gives a model work, and so must be admitted."""

    def decorate(answer: Callable[[RequestContext], Awaitable[Any]]) -> Endpoint:
        return json_route(envelope)(functools.wraps(answer)(lambda context: context.admit(answer)))

    return decorate
