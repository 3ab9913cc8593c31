"""Reads a multipart body."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request as HttpRequest

from tiffin.errors import BadInput, UnreadableType
from tiffin.formats.media_types import FORM_TYPE, media_type
from tiffin.front.bodies.raw import body_chunks
from tiffin.messages import MAX_BODY_BYTES, MAX_MEDIA_BODY_BYTES


class Upload(NamedTuple):
    field: str
    filename: str
    content_type: str
    data: bytes


class Form(NamedTuple):
    fields: dict[str, list[str]]
    files: list[Upload]


class _Parser(MultiPartParser):
    whole = False

    def on_end(self) -> None:
        self.whole = True


@asynccontextmanager
async def spooled_form(http: HttpRequest, limit: int, in_memory: int = 1 << 20) -> AsyncIterator[FormData]:
    """Parses a form. A file larger than `in_memory` stays in the temporary folder while the form is open."""
    if media_type(http.headers.get("content-type", "")).name != FORM_TYPE:
        raise UnreadableType(f"this route takes {FORM_TYPE}, as curl's -F sends")
    parser = _Parser(http.headers, body_chunks(http, limit), max_part_size=MAX_BODY_BYTES)
    parser.spool_max_size = in_memory
    try:
        parts = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise BadInput(f"the multipart body cannot be read: {str(error)[:200]}") from None
    try:
        if not parser.whole:
            raise BadInput("the multipart body ends before its closing boundary")
        yield parts
    finally:
        await parts.close()


async def read_form(http: HttpRequest, limit: int) -> Form:
    form = Form({}, [])
    async with spooled_form(http, limit, MAX_MEDIA_BODY_BYTES) as parts:  # The disk may be read-only.
        for name, part in parts.multi_items():
            if isinstance(part, str):
                form.fields.setdefault(name, []).append(part)
            elif part.filename or part.size:  # A browser also sends a file input that was left empty.
                form.files.append(Upload(name, part.filename or "", part.content_type or "", await part.read()))
    return form
