"""Admits requests, and sends each to the model service by the lane that suits its size."""

import pickle
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from tiffin.errors import TooLarge, Unavailable
from tiffin.front.calls import ModelService
from tiffin.front.merging import MergedCalls
from tiffin.front.watch import Watch
from tiffin.messages import CALLS_PER_WORKER, LENGTH, MAX_INPUTS, Blob, Reply, Request
from tiffin.metrics import queue_histogram

MAX_ADMITTED = 4096
MAX_ADMITTED_BYTES = 1 << 30

# Beyond either, a request would hold up the others in a dispatcher's batch.
_LIGHT_INPUTS = 16
_LIGHT_BYTES = 2048
_MAX_REQUESTS_PER_CALL = 64
_BACKGROUND_CALLS_PER_WORKER = 3


class Gateway:
    def __init__(self, model: ModelService, own_url: str | None) -> None:
        self.model = model
        self.watch = Watch(model, own_url)
        self.queue_seconds = queue_histogram()
        self._admitted = 0
        self._admitted_bytes = 0
        self._light = MergedCalls(model, "predict", self._light_call_limit, _MAX_REQUESTS_PER_CALL)
        self._background = MergedCalls(model, "predict_heavy", self._background_call_limit, _MAX_REQUESTS_PER_CALL // 2)

    async def ask(self, request: Request) -> Reply:
        """Cancelling this drops whatever of the request's work has not started."""
        with self._admitting(request) as (inputs, payload):
            if not request.heavy:
                sent = self._background.send(payload) if request.background else self._light.send((inputs, payload))
                return pickle.loads(await sent)
            return pickle.loads((await self.model.call("predict_heavy", requests=[payload]))[0])

    async def stream(self, request: Request) -> AsyncGenerator[list[Reply], None]:
        """The replies that have arrived, each time. Closing this ends the request's work."""
        unread = bytearray()
        with self._admitting(request) as (_, payload):
            more = True
            async with aclosing(self.model.stream(payload)) as pieces:
                async for piece in pieces:
                    unread += piece
                    if replies := _take_replies(unread):
                        more = replies[-1].more
                        yield replies
        if more:
            raise Unavailable("the model service broke off")

    @contextmanager
    def _admitting(self, request: Request) -> Iterator[tuple[int, bytes]]:
        """Gives the count of inputs, and the request as it travels."""
        # To custom code, a whole body is one item, whatever lists it holds.
        inputs = 1 if self.watch.described.get("reads") == "body" else _count_inputs(request.inputs)
        if inputs > MAX_INPUTS:
            raise TooLarge(f"a request may hold {MAX_INPUTS} inputs, and this has {inputs}")
        request.heavy = (
            self.watch.described.get("slow", False)
            or isinstance(request.inputs, Blob)
            or inputs * _count_labels(request) > _LIGHT_INPUTS
            or _bytes_to_read(request, inputs) > _LIGHT_BYTES
        )
        payload = pickle.dumps(request, pickle.HIGHEST_PROTOCOL)
        request.inputs = None  # a long recording would otherwise be held twice while it waits
        if self._admitted >= MAX_ADMITTED or self._admitted_bytes + len(payload) > MAX_ADMITTED_BYTES:
            raise Unavailable("too many requests are waiting")

        self._admitted += 1
        self._admitted_bytes += len(payload)
        try:
            yield inputs, payload
        finally:
            self._admitted -= 1
            self._admitted_bytes -= len(payload)

    async def close(self) -> None:
        self.watch.stop()
        await self.model.close()

    def _light_call_limit(self) -> int:
        status = self.watch.status
        if status and status.max_wait_ms:  # a batch that waits to fill must be sent all there is
            return MAX_ADMITTED
        return CALLS_PER_WORKER * (status.workers if status else 1)

    def _background_call_limit(self) -> int:
        return _BACKGROUND_CALLS_PER_WORKER * (self.watch.status.workers if self.watch.status else 1)


def _take_replies(unread: bytearray) -> list[Reply]:
    replies = []
    while len(unread) >= LENGTH.size and len(unread) >= (end := LENGTH.size + LENGTH.unpack_from(unread)[0]):
        replies.append(pickle.loads(unread[LENGTH.size : end]))
        del unread[:end]
    return replies


def _count_inputs(inputs: Any) -> int:
    """About how many items the inputs will make, judged without knowing the task."""
    if isinstance(inputs, dict):
        return max(map(_count_inputs, inputs.values()), default=1)
    if isinstance(inputs, list):
        if len(inputs) > MAX_INPUTS:
            return len(inputs)
        return sum(_count_inputs(each) if isinstance(each, dict) else 1 for each in inputs)
    return 1


def _count_labels(request: Request) -> int:
    """A zero-shot model reads each input once for each of them."""
    labels = request.parameters.get("candidate_labels")
    return labels.count(",") + 1 if isinstance(labels, str) else max(1, _count_inputs(labels))


def _bytes_to_read(request: Request, inputs: int) -> int:
    """About how much text the model will read. A query or a prompt is read again with every input."""
    fields = request.inputs if isinstance(request.inputs, dict) else {}
    repeated = sum(len(value) for value in (*fields.values(), *request.parameters.values()) if isinstance(value, str))
    return len(pickle.dumps((request.inputs, request.parameters))) + repeated * (inputs - 1)
