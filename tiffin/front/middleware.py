"""The middleware that runs before all of a service's routes, BentoML's own included."""

import hmac
import json
import logging
import os
import re
import time
from collections.abc import Callable

from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tiffin.config.settings import Settings
from tiffin.front import access
from tiffin.front.app import error_response
from tiffin.front.pages import OPEN_PATHS
from tiffin.metrics import front_metrics
from tiffin.system import logs

access_log = logging.getLogger("bentoml.access")  # BentoML's users look for it under this name.

_REQUEST_ID = re.compile(rb"[\w.:/=+-]{1,128}")
_PAGE_OF_A_MODEL = re.compile(f"/models/.+?({'|'.join(re.escape(path) for path in OPEN_PATHS if path[-1] != '/')})")
_OWN_HEADERS = ("X-Request-Id", "X-Batch-Size", "X-Truncated", "X-Output-Truncated", "Server-Timing", "Retry-After")


def probes(settings: Settings) -> list[str]:
    of_vertex = [str(settings.aip_health_route)] if settings.on_vertex else []
    return ["/health", "/healthz", "/livez", "/readyz", "/ping", *of_vertex]


class AccessLog:
    """Gives each request its id, and logs it when it ends. A query string may hold inputs, so it is left out."""

    def __init__(self, app: ASGIApp, settings: Settings, is_stopping: Callable[[], bool]) -> None:
        self._unlogged = {*probes(settings), "/metrics", "/stats"}  # The playground asks for /stats every second.
        self._app = app
        self._is_stopping = is_stopping

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        asked = dict(scope["headers"])
        given = asked.get(b"x-request-id", b"")
        request_id = given.decode() if _REQUEST_ID.fullmatch(given) else os.urandom(16).hex()
        started = time.perf_counter()
        response: Message = {"status": 500, "headers": ()}

        async def send_with_id(message: Message) -> None:
            nonlocal response
            if message["type"] == "http.response.start":
                closing = [(b"connection", b"close")] if self._is_stopping() else []
                headers = [*message.get("headers", ()), (b"x-request-id", request_id.encode()), *closing]
                message = response = {**message, "headers": headers}
            await send(message)

        note = access.AccessNote(scope["path"])
        token, note_token = logs.request_id.set(request_id), access.note.set(note)
        try:
            return await self._app(scope, receive, send_with_id)
        finally:
            if note.is_work:
                front_metrics().answered(note.model, response["status"])
            is_logged = scope["method"] == "POST" or note.route not in self._unlogged
            if is_logged and access_log.isEnabledFor(logging.INFO):
                _log(scope, asked, response, note, (time.perf_counter() - started) * 1000)
            logs.request_id.reset(token)
            access.note.reset(note_token)


def _log(
    scope: Scope, asked: dict[bytes, bytes], response: Message, note: access.AccessNote, milliseconds: float
) -> None:
    client, path = "{}:{}".format(*scope["client"]) if scope.get("client") else "_", logs.printable(scope["path"])
    method, status = scope["method"], response["status"]
    work: dict[str, str | int] = {"model": logs.printable(note.model)} if note.model else {}
    if note.input_tokens or note.output_tokens:
        work |= {"input_tokens": note.input_tokens, "output_tokens": note.output_tokens}
    shown = [f"{name}={value}" for name, value in work.items()]
    if note.reason:
        reason = note.reason if access_log.isEnabledFor(logging.DEBUG) else access.without_inputs(note.reason)
        work["reason"] = logs.printable(reason, 300)
        shown.append(f"reason={json.dumps(reason[:300])}")
    line = (
        f"{client} (scheme={scope['scheme']},method={method},path={path},{_content(asked)}) "
        f"(status={status},{_content(dict(response['headers']))}) {milliseconds:.3f}ms"
    )
    line += f" ({','.join(shown)})" if shown else ""
    # `info` would first search the stack for its caller, which no line shows.
    record = logging.LogRecord(access_log.name, logging.INFO, "", 0, line, None, None)
    fields = {"client": client, "method": method, "path": path, "status": status}
    record.fields = {**fields, "duration_ms": round(milliseconds, 3), **work}
    access_log.handle(record)


def _content(headers: dict[bytes, bytes]) -> str:
    kind, length = headers.get(b"content-type", b""), headers.get(b"content-length", b"")
    return logs.printable((b"type=%b,length=%b" % (kind, length)).decode("latin-1"))


class RequireKey:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._key = str(settings.api_key).encode()
        self._open = {"/", *probes(settings), *OPEN_PATHS}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope.get("method") in ("GET", "HEAD") and scope["path"] in self._open
        if scope["type"] == "lifespan" or is_open or any(map(self._opens, scope["headers"])):
            return await self._app(scope, receive, send)
        if scope["method"] in ("GET", "HEAD") and (page := _PAGE_OF_A_MODEL.fullmatch(scope["path"])):
            # A page is the same under any name, listed or not, so this gives no name away.
            return await self._app({**scope, "path": page[1]}, receive, send)
        message = "this server needs its API key, as in the header Authorization: Bearer KEY"
        return await error_response(scope["path"], message, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)

    def _opens(self, header: tuple[bytes, bytes]) -> bool:
        name, value = header
        if name == b"authorization" and value[:7].lower() == b"bearer ":
            name, value = b"x-api-key", value[7:]
        return name == b"x-api-key" and hmac.compare_digest(value.strip(), self._key)


def cors(settings: Settings) -> Middleware:
    origins, every = settings.tiffin_cors_origins, ["*"]
    return Middleware(CORSMiddleware, origins, every, allow_headers=every, expose_headers=_OWN_HEADERS)
