"""Keeps few calls to the model service in flight, and coalesces the requests that wait into one call."""

import asyncio
import contextvars
import functools
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from opentelemetry import trace

from tiffin.errors import Unavailable
from tiffin.front.client.transport import ModelService
from tiffin.messages import PackedRequest

_REPLIES_PER_TURN = 2


class _Waiting(NamedTuple):
    packed: PackedRequest
    reply: asyncio.Future[bytes]


class Coalescer:
    def __init__(
        self, model: ModelService, api: str, address: dict[str, str], max_calls: Callable[[], float], max_per_call: int
    ) -> None:
        self._model = model
        self._call = functools.partial(model.call, api, **address)
        self._max_calls = max_calls
        self._max_per_call = max_per_call
        self._calls = 0
        self._waiting: OrderedDict[int, _Waiting] = OrderedDict()
        self._left: list[int] = []
        self._tasks: set[asyncio.Task[Any]] = set()

    async def send(self, packed: PackedRequest) -> bytes:
        try:
            if trace.get_current_span().is_recording():  # A call can belong to only one trace.
                return (await self._call(requests=[packed]))[0]
            if self._calls < self._max_calls():
                return await self._send_alone(packed)
            waiting = self._waiting[packed[0]] = _Waiting(packed, asyncio.get_running_loop().create_future())
            return await waiting.reply
        except asyncio.CancelledError:
            if not self._waiting.pop(packed[0], None):  # It is in a call or a batch that others may still wait for.
                self._left.append(packed[0])
                if len(self._left) == 1:
                    self._start(self._withdraw())
            raise

    async def _send_alone(self, packed: PackedRequest) -> bytes:
        self._calls += 1
        try:
            return (await self._call(requests=[packed]))[0]
        finally:
            self._hand_on_call()

    async def _withdraw(self) -> None:
        numbers, self._left = self._left, []
        await self._model.call("withdraw", numbers=numbers)

    def _start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Starts a task outside the trace and the log context of the request that happens to start it."""
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    def _hand_on_call(self) -> None:
        """Gives the place of a call that has ended to the requests that wait, if there are any."""
        group = [self._waiting.popitem(last=False)[1] for _ in range(min(len(self._waiting), self._max_per_call))]
        if not group:
            self._calls -= 1
            return
        call = self._start(self._call(requests=[waiting.packed for waiting in group]))
        call.add_done_callback(functools.partial(self._end_coalesced_call, group))

        def drop_if_all_left(reply: asyncio.Future[bytes]) -> None:
            if reply.cancelled() and all(waiting.reply.cancelled() for waiting in group):
                call.cancel()

        for waiting in group:
            waiting.reply.add_done_callback(drop_if_all_left)

    def _end_coalesced_call(self, group: list[_Waiting], call: asyncio.Task[list[bytes]]) -> None:
        self._hand_on_call()
        self._deliver(group, call, 0)

    def _deliver(self, group: list[_Waiting], call: asyncio.Task[list[bytes]], start: int) -> None:
        """Delivers a few replies in each turn of the loop, because hundreds would hold up probes and refusals."""
        error = Unavailable("the server is stopping") if call.cancelled() else call.exception()
        end = start + _REPLIES_PER_TURN
        for position, (_, reply) in enumerate(group[start:end], start):
            if reply.cancelled():
                continue
            if error:
                reply.set_exception(error)
            else:
                reply.set_result(call.result()[position])
        if end < len(group):
            call.get_loop().call_soon(self._deliver, group, call, end)
