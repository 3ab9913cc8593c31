"""Keeps a window of rows in flight, and saves their answers as they arrive."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

import orjson

from tiffin.errors import Unavailable, Unloadable
from tiffin.jobs.calls import Answer, RouteCall, refusal

Numbered = tuple[int, RouteCall | Answer]  # An Answer here is the refusal of a row that makes no valid request.
Answers = list[tuple[int, Answer]]
Save = Callable[[Answers], None]

SAVE_SECONDS = 0.25
RETRY_SECONDS = 1
LOAD_PATIENCE_SECONDS = 60
_SORTED_ROWS = 4096
_MAX_BYTES = 32 << 20  # This many bytes are read ahead, and as many again may be in flight.


def take(rows: Iterator[Numbered], most: int) -> list[Numbered]:
    taken: list[Numbered] = []
    size = 0
    while len(taken) < most and size < _MAX_BYTES and (row := next(rows, None)):
        taken.append(row)
        size += len(row[1].body)
    return taken


def _model_of(call: RouteCall) -> str:
    with suppress(orjson.JSONDecodeError):  # The body may be a recording.
        if isinstance(body := orjson.loads(call.body), dict):
            return str(body.get("model") or "")
    return ""


class InFlightRows:
    def __init__(
        self, send: Callable[[RouteCall], Awaitable[Answer]], save: Callable[[Answers], Awaitable[None]], window: int
    ) -> None:
        """`save` is called a few times a second, even with no answers, and may raise to end the run."""
        self._send = send
        self._save = save
        self._window = window
        self._in_flight: dict[asyncio.Task[Answer], tuple[int, RouteCall]] = {}
        self._in_flight_bytes = 0
        self._done: list[asyncio.Task[Answer]] = []
        self._woken = asyncio.Event()
        self._unsaved: Answers = []
        self._unloadable_since: dict[str, float] = {}  # The key is the model, since a batch may name several.

    async def run(self, rows: Iterator[Numbered]) -> None:
        waiting: deque[Numbered] = deque()
        unread, saved = True, time.monotonic()
        try:
            while unread or waiting or self._in_flight:
                if unread and not waiting:
                    # Rows of similar length need little padding.
                    some = await asyncio.to_thread(take, rows, min(_SORTED_ROWS, 16 * self._window))
                    waiting, unread = deque(sorted(some, key=lambda row: -len(row[1].body))), bool(some)
                self._fill_window(waiting)
                if self._in_flight:
                    timer = asyncio.get_running_loop().call_later(SAVE_SECONDS, self._woken.set)
                    await self._woken.wait()
                    self._woken.clear()
                    timer.cancel()
                self._collect()
                if time.monotonic() >= saved + SAVE_SECONDS:
                    self._fill_window(waiting)
                    await self._flush()
                    saved = time.monotonic()
        except asyncio.CancelledError:
            self._collect()
            await self._flush()
            raise
        finally:
            for task in self._in_flight:
                task.cancel()
        await self._flush()

    async def _flush(self) -> None:
        answers, self._unsaved = self._unsaved, []
        await self._save(answers)

    def _fill_window(self, waiting: deque[Numbered]) -> None:
        while waiting and len(self._in_flight) < self._window and self._in_flight_bytes < _MAX_BYTES:
            number, call = waiting.popleft()
            if isinstance(call, Answer):
                self._unsaved.append((number, call))
                continue
            task = asyncio.create_task(self._send_with_retries(call))
            self._in_flight[task] = number, call
            self._in_flight_bytes += len(call.body)
            task.add_done_callback(self._on_done)

    def _on_done(self, task: asyncio.Task[Answer]) -> None:
        if not task.cancelled():
            task.exception()  # Otherwise asyncio would log every exception after the first.
            self._done.append(task)
            self._woken.set()

    def _collect(self) -> None:
        while self._done:
            task = self._done.pop()
            number, call = self._in_flight.pop(task)
            self._in_flight_bytes -= len(call.body)
            self._unsaved.append((number, task.result()))

    async def _send_with_retries(self, call: RouteCall) -> Answer:
        while True:
            try:
                answer = await self._send(call)
            except Unloadable as error:
                since = self._unloadable_since.setdefault(_model_of(call), time.monotonic())
                if time.monotonic() >= since + LOAD_PATIENCE_SECONDS:
                    return refusal(error, 503)
            except Unavailable:
                pass
            else:
                if self._unloadable_since and not answer.error:
                    self._unloadable_since.pop(_model_of(call), None)
                return answer
            await asyncio.sleep(RETRY_SECONDS)
