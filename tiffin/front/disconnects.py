"""ASGI middleware that stops working for a caller who has left."""

import asyncio

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

KEEPS_WORKING = "tiffin.keeps_working"  # A route sets this in its scope if its work must not be dropped.
_UNWATCHED_SECONDS = 0.1  # Most requests end sooner, and are spared a second task.


class CancelOnDisconnect:
    """Cancels the route if the connection closes between the request's last byte and the response's last."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = asyncio.current_task()
        if scope["type"] != "http" or route is None:
            return await self._app(scope, receive, send)
        watcher: asyncio.TimerHandle | asyncio.Task[None] | None = None
        left = answered = False

        async def watch() -> None:
            nonlocal left
            await receive()  # After the body, only a disconnect can come.
            if not scope.get(KEEPS_WORKING):
                left = True
                route.cancel()

        def begin_watching() -> None:
            nonlocal watcher
            watcher = asyncio.create_task(watch())

        async def receive_then_watch() -> Message:
            nonlocal watcher
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                watcher = route.get_loop().call_later(_UNWATCHED_SECONDS, begin_watching)
            return message

        async def stop_watching_then_send(message: Message) -> None:
            nonlocal answered
            answered = True
            if watcher and message["type"] == "http.response.body" and not message.get("more_body"):
                watcher.cancel()
            await send(message)

        try:
            return await self._app(scope, receive_then_watch, stop_watching_then_send)
        except asyncio.CancelledError:
            if not left:
                raise
            route.uncancel()
            # The log and the metrics need a response to end.
            if answered:
                return await send({"type": "http.response.body"})
            return await Response(status_code=204)(scope, receive, send)
        finally:
            if watcher:
                watcher.cancel()
