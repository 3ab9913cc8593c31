"""Answers a row by calling one of the front's routes without a socket, so the row gets the server's own answer."""

import base64
from contextlib import suppress
from typing import Any, NamedTuple

import orjson
from starlette.applications import Starlette
from starlette.types import Message

from tiffin.errors import InternalError, TiffinError, Unavailable
from tiffin.front.context import JobRow
from tiffin.front.responses.results import to_json
from tiffin.messages import JSON

INPUT_CUT, OUTPUT_CUT = 1, 2
CUT_NAMES = {0: None, INPUT_CUT: "input", OUTPUT_CUT: "output", INPUT_CUT + OUTPUT_CUT: "both"}


class RouteCall(NamedTuple):
    path: str
    body: bytes
    content_type: str = JSON
    holds_files: bool = False


class Answer(NamedTuple):
    status: int
    body: bytes  # The body is always JSON.
    error: str | None = None
    cuts: int = 0  # This is the sum of the flags INPUT_CUT and OUTPUT_CUT.


def refusal(reason: object, status: int = 400) -> Answer:
    return Answer(status, b"null", str(reason).encode(errors="replace").decode())


async def answer(app: Starlette, call: RouteCall, background: bool = False) -> Answer:
    """Calls the route. Raises Unavailable if the model cannot answer now, since that is no fault of the row."""
    sent: list[Message] = []
    row = JobRow(background, call.holds_files)
    scope: dict[str, Any] = {
        "type": "http",
        "asgi": {"spec_version": "2.4"},  # From 2.4 on, a streamed response does not listen for a disconnect.
        "method": "POST",
        "path": call.path,
        "query_string": b"",
        "headers": [(b"content-type", call.content_type.encode()), (b"accept", b"application/json, */*;q=0.1")],
        "state": {"row": row},
    }

    async def receive() -> Message:
        return {"type": "http.request", "body": call.body}

    async def send(message: Message) -> None:
        sent.append(message)

    await app(scope, receive, send)
    status, given = sent[0]["status"], dict(sent[0]["headers"])
    body = b"".join(message.get("body", b"") for message in sent[1:]) or b"null"
    if error := row.error:
        if isinstance(error, Unavailable):
            raise error
        reason = error if isinstance(error, TiffinError) else InternalError("internal error")
        return refusal(reason, status)._replace(body=body)
    if row.is_blob:
        body = _as_json(body, given.get(b"content-type", b""))
    cuts = INPUT_CUT * (b"x-truncated" in given) + OUTPUT_CUT * (b"x-output-truncated" in given)
    return Answer(status, body, cuts=cuts)


def _as_json(data: bytes, media_type: bytes) -> bytes:
    if b"json" in media_type:
        with suppress(orjson.JSONDecodeError):
            orjson.loads(data)
            return data.replace(b"\n", b" ").replace(b"\r", b" ")
    is_text = media_type.startswith(b"text/") or b"json" in media_type
    return to_json(data.decode(errors="replace") if is_text else base64.b64encode(data).decode())
