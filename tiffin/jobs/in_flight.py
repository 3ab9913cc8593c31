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
        self, ask: Callable[[RouteCall], Awaitable[Answer]], save: Callable[[Answers], Awaitable[None]], window: int
    ) -> None:
        """`save` is called a few times a second, even with no answers, and may raise to end the run."""
        self._ask = ask
        self._save = save
        self._window = window
        self._flying: dict[asyncio.Task[Answer], tuple[int, RouteCall]] = {}
        self._flying_bytes = 0
        self._landed: list[asyncio.Task[Answer]] = []
        self._woken = asyncio.Event()
        self._unsaved: Answers = []
        self._unloadable_since: dict[str, float] = {}  # The key is the model, since a batch may name several.

    async def run(self, rows: Iterator[Numbered]) -> None:
        ahead: deque[Numbered] = deque()
        unread, saved = True, time.monotonic()
        try:
            while unread or ahead or self._flying:
                if unread and not ahead:
                    # Rows of similar length need little padding.
                    some = await asyncio.to_thread(take, rows, min(_SORTED_ROWS, 16 * self._window))
                    ahead, unread = deque(sorted(some, key=lambda row: -len(row[1].body))), bool(some)
                self._launch(ahead)
                if self._flying:
                    alarm = asyncio.get_running_loop().call_later(SAVE_SECONDS, self._woken.set)
                    await self._woken.wait()
                    self._woken.clear()
                    alarm.cancel()
                self._collect()
                if time.monotonic() >= saved + SAVE_SECONDS:
                    self._launch(ahead)
                    await self._flush()
                    saved = time.monotonic()
        except asyncio.CancelledError:
            self._collect()
            await self._flush()
            raise
        finally:
            for task in self._flying:
                task.cancel()
        await self._flush()

    async def _flush(self) -> None:
        answers, self._unsaved = self._unsaved, []
        await self._save(answers)

    def _launch(self, ahead: deque[Numbered]) -> None:
        while ahead and len(self._flying) < self._window and self._flying_bytes < _MAX_BYTES:
            number, call = ahead.popleft()
            if isinstance(call, Answer):
                self._unsaved.append((number, call))
            else:
                self._start(number, call)

    def _start(self, number: int, call: RouteCall) -> None:
        task = asyncio.create_task(self._ask_patiently(call))
        self._flying[task] = number, call
        self._flying_bytes += len(call.body)
        task.add_done_callback(self._land)

    def _land(self, task: asyncio.Task[Answer]) -> None:
        if not task.cancelled():
            task.exception()  # Otherwise asyncio would log every exception after the first.
            self._landed.append(task)
            self._woken.set()

    def _collect(self) -> None:
        while self._landed:
            task = self._landed.pop()
            number, call = self._flying.pop(task)
            self._flying_bytes -= len(call.body)
            self._unsaved.append((number, task.result()))

    async def _ask_patiently(self, call: RouteCall) -> Answer:
        while True:
            try:
                answer = await self._ask(call)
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
