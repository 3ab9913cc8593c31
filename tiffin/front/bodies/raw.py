"""Receives a body's bytes, within a limit."""

import io
from collections.abc import AsyncGenerator

from starlette.requests import Request as HttpRequest

from tiffin.errors import TooLarge, UnreadableType, quoted
from tiffin.messages import MAX_BODY_BYTES, MAX_MEDIA_BODY_BYTES

TRANSFORM_MB = 100  # A SageMaker batch transform may send this much, in one call or in all of its calls in flight.


def body_limit(http: HttpRequest, takes_media: bool) -> int:
    if takes_media:
        return MAX_MEDIA_BODY_BYTES
    return TRANSFORM_MB << 20 if http.app.state.settings.sagemaker_batch else MAX_BODY_BYTES


async def body_chunks(http: HttpRequest, limit: int) -> AsyncGenerator[bytes, None]:
    if (encoding := http.headers.get("content-encoding", "identity")).lower() != "identity":
        raise UnreadableType(f"Content-Encoding {quoted(encoding)} is not supported; send the body uncompressed")
    too_large = TooLarge(f"the body is larger than {limit >> 20} MiB")
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    received = 0
    async for chunk in http.stream():
        received += len(chunk)
        if received > limit:
            raise too_large
        yield chunk


async def read_body(http: HttpRequest, limit: int = MAX_BODY_BYTES) -> bytes:
    body = io.BytesIO()  # BytesIO returns its bytes without a copy.
    async for chunk in body_chunks(http, limit):
        body.write(chunk)
    return body.getvalue()
