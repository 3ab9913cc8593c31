"""The model service's side of the calls that the front makes."""

import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from itertools import islice

import bentoml
from _bentoml_impl.server.app import ServiceAppFactory
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tiffin.formats.packing import MEDIA_TYPE, pack, unpack
from tiffin.messages import PackedRequest

_CALLS_BEFORE_CLOSING = 12


class DirectCalls:
    """Reads the front's calls in our own format, and hands them straight to their dispatcher or their method.

    It skips routing and four passes of pydantic over bytes that the front has just made, and keeps no copy of them.
    """

    def __init__(self, app: ASGIApp, factory: ServiceAppFactory, workers: int) -> None:
        self._app = app
        self._factory = factory
        self._has_siblings = workers > 1
        self._calls = 0

    @functools.cached_property
    def _dispatch(self) -> Callable[[list[PackedRequest]], Awaitable[list[bytes]]]:
        """Builds once what BentoML's `batch_infer` builds for every call."""
        factory, own = self._factory, bentoml.server_context
        predict = factory._service_instance.predict.local
        labels = (factory.service.name, own.worker_index, "predict", own.bento_version, own.bento_name)
        sizes = factory.adaptive_batch_size_hist.labels(*labels) if factory.enable_metrics else None

        async def merged(calls: Sequence[list[PackedRequest]]) -> list[list[bytes]]:
            if sizes:
                sizes.observe(len(calls))
            results = iter(await predict([packed for call in calls for packed in call]))
            return [list(islice(results, len(call))) for call in calls]

        return factory.dispatchers["predict"](merged)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        kinds = [value.lower() for name, value in scope.get("headers", ()) if name == b"content-type"]
        if any(b"pickle" in kind for kind in kinds):  # Loading it would run the sender's code.
            return await Response(status_code=415)(scope, receive, send)
        api = scope.get("path", "").removeprefix("/")
        if api not in self._factory.service.apis or MEDIA_TYPE.encode() not in kinds:
            return await self._app(scope, receive, send)
        try:
            arguments = unpack(await Request(scope, receive).body())
        except ValueError:
            return await Response(status_code=400)(scope, receive, send)
        if api == "stream":
            return await _send_stream(self._factory._service_instance.stream.local(**arguments), send)
        if api not in self._factory.dispatchers:
            results = await getattr(self._factory._service_instance, api).local(**arguments)
            return await Response(pack(results), media_type=MEDIA_TYPE)(scope, receive, send)
        self._calls += 1
        # A connection stays with the worker that accepted it, so a busy worker closes some for the others to take.
        headers = {"Connection": "close"} if self._has_siblings and self._calls > _CALLS_BEFORE_CLOSING else None
        try:
            results = await self._dispatch(arguments["requests"])
        finally:
            self._calls -= 1
        return await Response(pack(results), headers=headers, media_type=MEDIA_TYPE)(scope, receive, send)


async def _send_stream(pieces: AsyncGenerator[bytes, None], send: Send) -> None:
    async with aclosing(pieces):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", MEDIA_TYPE.encode())]})
        async for piece in pieces:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
    await send({"type": "http.response.body"})
