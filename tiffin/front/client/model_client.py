"""Sends requests to one model, each by the lane that suits its size."""

import asyncio
import contextvars
import itertools
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from tiffin.config.catalog import answered_tasks
from tiffin.config.settings import Settings
from tiffin.errors import BadInput, TiffinError, TooLarge, Unavailable, Unloadable
from tiffin.formats.packing import pack, unpack
from tiffin.front.client.status_poller import StatusPoller
from tiffin.front.client.transport import ModelService
from tiffin.front.guard import LatencyGuard
from tiffin.messages import LENGTH, MAX_INPUTS, Blob, PackedRequest, Reply, Request, Target

# A request past either limit would hold up the others in the dispatcher's batch.
_LIGHT_INPUTS = 16
_LIGHT_BYTES = 2048
_UNKNOWN_TASKS_SECONDS = 5

_numbers = itertools.count(secrets.randbits(62))  # The start is random, since several fronts may share a model service.


class ModelClient:
    def __init__(
        self, model: ModelService, poller: StatusPoller, target: Target, settings: Settings, name: str, key: str
    ) -> None:
        """The key is empty for a default model that no reload can change, and before the first status."""
        self.target = target
        self.name = name
        self.key = key
        self.guard = LatencyGuard(settings)
        self._model = model
        self._poller = poller
        self._described: dict[str, Any] | None = None
        self._tasks: list[str] | None = None
        self._ask_tasks_at = 0.0
        self._is_default = target == Target()
        self._address = {"model": key, "task": target.task} if key or target.task else {}
        self._left: list[int] = []  # These requests' callers have left, and the model service has not been told yet.
        self._withdrawing: asyncio.Task[None] | None = None

    @property
    def described(self) -> dict[str, Any] | None:
        status = self._poller.status
        is_in_status = status and self._is_default and self.key in ("", status.key(status.model_id))
        return (status.loaded if status and is_in_status else None) or self._described

    async def tasks(self) -> list[str] | None:
        """Returns the tasks that the model answers, or None if they cannot be told. It loads no model."""
        if described := self.described:
            return answered_tasks(described)
        if self._tasks is None and time.monotonic() >= self._ask_tasks_at:
            self._tasks = await self._model.call("tasks", model=self.key)
            self._ask_tasks_at = time.monotonic() + _UNKNOWN_TASKS_SECONDS
        return self._tasks

    async def description(self) -> dict[str, Any]:
        """Returns the model's description, which says how to read a body. It waits for the model's first load."""
        if described := self.described:
            return described
        described = await self._model.call("describe", **self._address)
        if failure := described.get("failure"):
            if self.target.task:
                raise BadInput(f"the task {self.target.task} cannot be run: {failure[0]}")
            raise Unloadable(*failure)
        self._described = described
        return described

    async def ask(self, request: Request) -> Reply:
        """Returns the model's reply. Cancelling this drops whatever of the request's work has not started."""
        packed = _packed(request, await self.description())
        # The dispatcher runs one batch at a time, so a second model in it would hold up the first.
        if request.heavy or request.background or not self._is_default:
            answers = await self._model.call("predict_heavy", requests=[packed], **self._address)
        else:
            answers = await self._through_dispatcher(packed)
        reply: Reply = unpack(answers[0])
        if not request.background:
            self.guard.observe(reply, len(packed[2]))
        return reply

    async def ask_together(self, requests: list[Request]) -> list[Reply]:
        """Sends the requests in one call, so that they reach the runner together and are batched."""
        described = await self.description()
        packed_requests = [_packed(request, described, heavy=len(requests) > _LIGHT_INPUTS) for request in requests]
        answers = await self._model.call("predict_heavy", requests=packed_requests, **self._address)
        replies: list[Reply] = list(map(unpack, answers))
        self.guard.observe(replies[-1], len(packed_requests[-1][2]))
        return replies

    async def stream(self, request: Request) -> AsyncGenerator[list[Reply], None]:
        """Yields the replies that have arrived since the last time. Closing this ends the request's work."""
        packed, unread, last = _packed(request, await self.description()), bytearray(), Reply(more=True)
        async with aclosing(self._model.stream(request=packed, **self._address)) as pieces:
            async for piece in pieces:
                unread += piece
                if replies := _take_replies(unread):
                    last = replies[-1]
                    yield replies
        if last.more:
            raise Unavailable("the model service broke off")
        self.guard.observe(last, len(packed[2]))

    async def _through_dispatcher(self, packed: PackedRequest) -> list[bytes]:
        try:
            return await self._model.call("predict", requests=[(*packed, self.key) if self.key else packed])
        except asyncio.CancelledError:
            self._left.append(packed[0])  # Ending the call is not enough, since others wait for the same batch.
            if not self._withdrawing or self._withdrawing.done():
                # The call stays outside the trace and the log context of the request that happens to start it.
                self._withdrawing = asyncio.create_task(self._withdraw(), context=contextvars.Context())
            raise

    async def _withdraw(self) -> None:
        while self._left:
            numbers, self._left = self._left, []
            with suppress(TiffinError):
                await self._model.call("withdraw", numbers=numbers)


def _packed(request: Request, described: dict[str, Any], heavy: bool = False) -> PackedRequest:
    # To custom code, a whole body is one item, whatever lists it holds.
    inputs = 1 if described["reads"] == "body" else _count_inputs(request.inputs)
    if inputs > MAX_INPUTS:
        raise TooLarge(f"a request may hold {MAX_INPUTS} inputs, and this has {inputs}")
    request.heavy = (
        heavy
        or described["slow"]
        or isinstance(request.inputs, Blob)
        or inputs * _count_labels(request) > _LIGHT_INPUTS
        or _bytes_to_read(request, inputs) > _LIGHT_BYTES
    )
    payload = pack(request)
    request.inputs = None  # A long recording would otherwise be held twice while it waits.
    return next(_numbers), inputs, payload


def _take_replies(unread: bytearray) -> list[Reply]:
    replies = []
    while len(unread) >= LENGTH.size and len(unread) >= (end := LENGTH.size + LENGTH.unpack_from(unread)[0]):
        replies.append(unpack(unread[LENGTH.size : end]))
        del unread[:end]
    return replies


def _count_inputs(inputs: Any) -> int:
    """Estimates how many items the inputs will make, without knowing the task."""
    if isinstance(inputs, dict):
        return max(map(_count_inputs, inputs.values()), default=1)
    if isinstance(inputs, list):
        if len(inputs) > MAX_INPUTS:
            return len(inputs)
        return sum(_count_inputs(each) if isinstance(each, dict) else 1 for each in inputs)
    return 1


def _count_labels(request: Request) -> int:
    """Counts the candidate labels, because a zero-shot model runs each input once for each of them."""
    labels = request.parameters.get("candidate_labels")
    return labels.count(",") + 1 if isinstance(labels, str) else max(1, _count_inputs(labels))


def _bytes_to_read(request: Request, inputs: int) -> int:
    """Estimates how much text the model will read. A query or a prompt is read again with every input."""
    fields = request.inputs if isinstance(request.inputs, dict) else {}
    repeated = sum(len(value) for value in (*fields.values(), *request.parameters.values()) if isinstance(value, str))
    return len(pack([request.inputs, request.parameters])) + repeated * (inputs - 1)
