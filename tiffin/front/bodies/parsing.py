"""Receives a body of any supported type, or a form of them."""

from pathlib import PurePath

from starlette.requests import Request as HttpRequest

from tiffin.errors import BadInput, TooLarge, quoted
from tiffin.formats.bodies import MAX_LINES, Body, Rows, decode_body, parameters_of, require_readable
from tiffin.formats.jsons import json_object, scalar
from tiffin.formats.media_types import FORM_TYPE, media_type
from tiffin.formats.text import decode_text
from tiffin.front.bodies.forms import Form, Upload, read_form
from tiffin.front.bodies.raw import body_limit, read_body
from tiffin.messages import JSON, MAX_INPUTS

_TYPE_BY_SUFFIX = {
    ".csv": "text/csv",
    ".tsv": "text/csv",
    ".txt": "text/plain",
    ".json": JSON,
    ".jsonl": "application/jsonl",
    ".ndjson": "application/jsonl",
}


async def read_request(http: HttpRequest, content_type: str, takes_media: bool) -> Body:
    limit = body_limit(http, takes_media)
    if media_type(content_type).name == FORM_TYPE:
        return _form_body(await read_form(http, limit), takes_media)
    require_readable(content_type, takes_media)
    return decode_body(await read_body(http, limit), content_type, takes_media)


async def read_text(http: HttpRequest, takes_media: bool = False) -> str:
    charset = media_type(http.headers.get("content-type", "")).parameters.get("charset")
    return decode_text(await read_body(http, body_limit(http, takes_media)), charset)


def _form_body(form: Form, takes_media: bool) -> Body:
    """Turns a form into a body. Its files, or its fields named `inputs`, are the inputs; the rest are parameters."""
    fields = dict(form.fields)
    texts = fields.pop("inputs", [])
    if bool(texts) == bool(form.files):
        raise BadInput('a form needs either files or fields named "inputs"')
    bodies = [{"inputs": text} for text in texts] or _upload_bodies(form.files, takes_media)
    body: Body = bodies[0]
    if len(bodies) > 1:
        if any(each.keys() - {"parameters"} != {"inputs"} or each.get("parameters") for each in bodies):
            raise BadInput("a file that is a whole request, with parameters of its own, must be sent alone")
        listed = (each["inputs"] if isinstance(each["inputs"], list) else [each["inputs"]] for each in bodies)
        body = {"inputs": Rows(one for inputs in listed for one in inputs)}
    written = fields.pop("parameters", ["null"])[-1]
    parameters = {} if written == "null" else json_object(written, 'the field "parameters"')
    loose = {name: values if len(values) > 1 else scalar(values[0]) for name, values in fields.items()}
    if loose or parameters:
        body["parameters"] = {**loose, **parameters, **parameters_of(body)}
    return body


def _upload_bodies(files: list[Upload], takes_media: bool) -> list[Body]:
    """Decodes each file. The limits on inputs and lines hold for all the files together."""
    bodies: list[Body] = []
    inputs = lines = 0
    for file in files:
        bodies.append(body := _upload_body(file, takes_media))
        if isinstance(body.get("inputs"), Rows):
            inputs += len(body["inputs"])
            lines += max(file.data.count(b"\n"), file.data.count(b"\r"))
        if inputs > MAX_INPUTS or lines > MAX_LINES:
            raise TooLarge(f"a request may hold {MAX_INPUTS} inputs on {MAX_LINES} lines, and the files have more")
    return bodies


def _upload_body(file: Upload, takes_media: bool) -> Body:
    # The file's name is more reliable than its type: curl types few files, and Windows calls a CSV an Excel sheet.
    by_name = _TYPE_BY_SUFFIX.get(PurePath(file.filename).suffix.lower())
    content_type = f"{by_name};{file.content_type.partition(';')[2]}" if by_name else file.content_type
    try:
        return decode_body(file.data, content_type, takes_media)
    except BadInput as error:
        raise type(error)(f"file {quoted(file.filename)}: {error}") from None
