"""Keeps few calls to the model service in flight. Later requests wait, and travel together."""

import asyncio
import functools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from tiffin.errors import Unavailable
from tiffin.front.calls import ModelService


class _Waiting(NamedTuple):
    request: Any
    reply: asyncio.Future[bytes]


class MergedCalls:
    def __init__(self, model: ModelService, api: str, max_calls: Callable[[], int], max_per_call: int) -> None:
        self._model = model
        self._api = api
        self._max_calls = max_calls
        self._max_per_call = max_per_call
        self._calls = 0
        self._waiting: deque[_Waiting] = deque()
        self._merged: set[asyncio.Task[list[bytes]]] = set()

    async def send(self, request: Any) -> bytes:
        if self._calls >= self._max_calls():
            waiting = _Waiting(request, asyncio.get_running_loop().create_future())
            self._waiting.append(waiting)
            return await waiting.reply
        self._calls += 1
        try:
            return (await self._model.call(self._api, requests=[request]))[0]
        finally:
            self._hand_on_call()

    def _hand_on_call(self) -> None:
        """A call has ended: its place goes to the requests that wait, or is given back."""
        group: list[_Waiting] = []
        while self._waiting and len(group) < self._max_per_call:
            waiting = self._waiting.popleft()
            if not waiting.reply.cancelled():
                group.append(waiting)
        if not group:
            self._calls -= 1
            return
        call = asyncio.create_task(self._model.call(self._api, requests=[waiting.request for waiting in group]))
        self._merged.add(call)
        call.add_done_callback(functools.partial(self._end_merged_call, group))

        def drop_if_all_left(reply: asyncio.Future[bytes]) -> None:
            if reply.cancelled() and all(waiting.reply.cancelled() for waiting in group):
                call.cancel()

        for waiting in group:
            waiting.reply.add_done_callback(drop_if_all_left)

    def _end_merged_call(self, group: list[_Waiting], call: asyncio.Task[list[bytes]]) -> None:
        self._merged.discard(call)
        self._hand_on_call()
        error = Unavailable("the server is stopping") if call.cancelled() else call.exception()
        for position, (_, reply) in enumerate(group):
            if reply.cancelled():
                continue
            if error:
                reply.set_exception(error)
            else:
                reply.set_result(call.result()[position])
