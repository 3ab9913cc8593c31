"""Reads a multipart body."""

from typing import NamedTuple

from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request as HttpRequest

from tiffin.errors import BadInput, UnreadableType
from tiffin.front.media import MAX_BODY_BYTES, MAX_MEDIA_BODY_BYTES, body_chunks, media_type

FORM_TYPE = "multipart/form-data"


class Upload(NamedTuple):
    field: str
    filename: str
    content_type: str
    data: bytes


class Form(NamedTuple):
    fields: dict[str, list[str]]
    files: list[Upload]


class _Parser(MultiPartParser):
    spool_max_size = MAX_MEDIA_BODY_BYTES  # the disk may be read-only
    whole = False

    def on_end(self) -> None:
        self.whole = True


async def read_form(http: HttpRequest, limit: int) -> Form:
    if media_type(http.headers.get("content-type", "")).name != FORM_TYPE:
        raise UnreadableType(f"this route takes {FORM_TYPE}, as curl's -F sends")
    parser = _Parser(http.headers, body_chunks(http, limit), max_part_size=MAX_BODY_BYTES)
    try:
        parts = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise BadInput(f"the multipart body cannot be read: {str(error)[:200]}") from None
    if not parser.whole:
        raise BadInput("the multipart body ends before its closing boundary")
    form = Form({}, [])
    for name, part in parts.multi_items():
        if isinstance(part, str):
            form.fields.setdefault(name, []).append(part)
        elif part.filename or part.size:  # a browser sends a file input that was left empty
            form.files.append(Upload(name, part.filename or "", part.content_type or "", await part.read()))
    await parts.close()
    return form
