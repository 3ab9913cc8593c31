"""Decides which requests are accepted, and how long each may take."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from tiffin.config.settings import Settings
from tiffin.errors import TiffinError, TooLarge, TooLate, Unavailable
from tiffin.front.siblings import BYTES, QUEUED, Siblings

_SMALL_BYTES = 64 << 10
_READ_AHEAD_BYTES = 1 << 20
_LARGE_SHARE = 0.9  # A few huge requests must not take all the bytes, and shut out the small ones.


class Admission:
    """Counts the accepted requests and their bytes. The limits hold for all front workers together."""

    def __init__(self, settings: Settings, siblings: Siblings | None = None) -> None:
        self.stopping = False
        self._settings = settings
        self._max_bytes = settings.tiffin_max_queue_mb * 2**20
        self._siblings = siblings or Siblings()
        self._tickets: set[Ticket] = set()

    @property
    def queued(self) -> int:
        return self._siblings.total(QUEUED)

    @property
    def accepting(self) -> bool:
        return not self.stopping and self.queued < self._settings.tiffin_max_queue

    def enter(self) -> "Ticket":
        """Raises Unavailable, before any of the body is read. The ticket must be closed."""
        if self.stopping:
            raise Unavailable("the server is stopping")
        self._require_place(1)
        ticket = Ticket(self, self._settings.tiffin_request_timeout)
        self._tickets.add(ticket)
        return ticket

    async def drain(self) -> None:
        """Accepts no more, and returns when all that was accepted has an answer."""
        self.stopping = True
        grace = self._settings.graceful_timeout
        for ticket in self._tickets:
            ticket.limit(grace, Unavailable(f"the server is stopping, and has waited {grace:g} s (GRACEFUL_TIMEOUT)"))
        while self._tickets:
            await asyncio.sleep(0.02)

    def _take(self, column: int, amount: int, check: Callable[..., None], *arguments: int) -> None:
        """Counts before the check, so that two workers cannot both take the last place."""
        self._siblings.add(column, amount)
        try:
            check(*arguments)
        except TiffinError:
            self._siblings.add(column, -amount)
            raise

    def _require_place(self, more: int) -> None:
        if self.queued + more > self._settings.tiffin_max_queue:
            raise Unavailable("too many requests are waiting")

    def _require_room(self, held: int, wanted: int) -> None:
        limit = self._max_bytes * (1 if wanted <= _SMALL_BYTES else _LARGE_SHARE)
        if wanted > limit:
            raise TooLarge(f"the request is larger than the {limit / 2**20:g} MiB that TIFFIN_MAX_QUEUE_MB allows one")
        if self._siblings.total(BYTES) - held + wanted > limit:
            raise Unavailable("too many bytes of requests are waiting")


class Ticket:
    """One request's share of the limits. Its bytes count as they arrive, but an upload takes no place until it ends."""

    def __init__(self, admission: Admission, seconds: float) -> None:
        self.bytes = 0
        self._admission = admission
        self._queued = False
        self._deadline = math.inf
        self._lateness: TiffinError | None = None
        self._timer: asyncio.Timeout | None = None
        if seconds:
            self.limit(seconds, TooLate(f"the request was not answered within {seconds:g} s (TIFFIN_REQUEST_TIMEOUT)"))

    def hold(self, more: int, expected: int = 0) -> None:
        """Counts more bytes, and refuses early if all that is `expected` would not fit."""
        held = self.bytes + more
        self._admission._take(BYTES, more, self._admission._require_room, held, max(held, expected))
        self.bytes += more

    def queue(self) -> None:
        if not self._queued:
            self._admission._take(QUEUED, 1, self._admission._require_place, 0)
            self._queued = True

    def close(self) -> None:
        self._admission._tickets.discard(self)
        self._admission._siblings.add(BYTES, -self.bytes)
        self._admission._siblings.add(QUEUED, -self._queued)
        self.bytes, self._queued = 0, False

    def limit(self, seconds: float, lateness: TiffinError) -> None:
        if (deadline := asyncio.get_running_loop().time() + seconds) < self._deadline:
            self._deadline, self._lateness = deadline, lateness
            if self._timer and not self._timer.expired():
                self._timer.reschedule(deadline)

    @asynccontextmanager
    async def in_time(self) -> AsyncIterator[None]:
        """Cancels what runs inside at the deadline. It may be nested."""
        if self._timer:
            yield
            return
        self._timer = timer = asyncio.timeout_at(self._deadline if self._lateness else None)
        try:
            async with timer:
                yield
        except TimeoutError:
            if self._lateness and timer.expired():
                raise self._lateness from None
            raise
        finally:
            self._timer = None


class CountedBody:
    """A request's body, whose bytes are counted as they arrive."""

    def __init__(self, http: Request, ticket: Ticket) -> None:
        self._receive = http.receive
        self._length = int(http.headers.get("content-length", 0))
        self._ticket = ticket
        self._ahead: deque[Message] = deque()
        self._ended = False

    async def receive(self) -> Message:
        return self._ahead.popleft() if self._ahead else await self._next()

    async def read_ahead(self) -> None:
        """Reads the body before a long wait, because a disconnect can be seen only after the body's end."""
        while not self._ended and self._ticket.bytes < _READ_AHEAD_BYTES:
            self._ahead.append(message := await self._next())
            if message["type"] == "http.disconnect":
                raise ClientDisconnect

    async def _next(self) -> Message:
        message = await self._receive()
        self._ticket.hold(len(message.get("body", b"")), self._length)
        self._ended = not message.get("more_body")
        return message
