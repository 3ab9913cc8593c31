"""Reads a body of any supported type as a JSON object."""

import re
from collections.abc import Callable
from itertools import islice
from typing import Any

from tiffin.errors import BadInput, TooLarge, UnreadableType, quoted
from tiffin.formats.json_lines import json_line_for_model
from tiffin.formats.jsons import json_object, require_within_limits
from tiffin.formats.media_types import FORM_TYPE, media_type
from tiffin.formats.tables import csv_inputs
from tiffin.formats.text import decode_text, lines_of, numbered_lines
from tiffin.messages import MAX_INPUTS, Blob

Body = dict[str, Any]


class Rows(list[Any]):
    """A list of inputs that came one to a line."""


MAX_LINES = 1_000_000
JSON_LINES_TYPES = ("application/jsonl", "application/jsonlines", "application/x-jsonlines", "application/x-ndjson")
CSV_TYPES = ("text/csv", "application/csv", "text/tab-separated-values")

_JSON_REQUEST = re.compile(r'\s*\{.*"inputs"\s*:', re.DOTALL)
# A byte order mark of UTF-8, UTF-16 or UTF-32 may come first.
_STARTS_AS_JSON = re.compile(rb"[\s\0\xef\xbb\xbf\xfe\xff]{0,4096}[{\[]")
# These are a missing type, and the types that curl and other clients send by default.
_UNTYPED = ("", "application/x-www-form-urlencoded", "application/octet-stream", "binary/octet-stream")
_MEDIA = ("image/", "audio/", "video/", "application/ogg", "application/x-image", "application/x-audio")


def _limit_lines(text: str) -> None:
    if max(text.count("\n"), text.count("\r")) > MAX_LINES:
        raise TooLarge(f"the body has more than {MAX_LINES} lines")


def _numbered_lines(text: str) -> list[tuple[int, str]]:
    _limit_lines(text)
    lines = list(islice(numbered_lines(lines_of(text)), MAX_INPUTS + 1))
    if len(lines) > MAX_INPUTS:
        raise TooLarge(f"a request may hold {MAX_INPUTS} inputs, and the body has more lines")
    if not lines:
        raise BadInput("the body is empty")
    return lines


def _plain_text(text: str) -> Body:
    if _JSON_REQUEST.match(text):  # A browser's fetch() labels JSON as text.
        return json_object(text)
    return {"inputs": Rows(line for _, line in _numbered_lines(text))}


def _json_lines(text: str) -> Body:
    lines = _numbered_lines(text)
    require_within_limits(text, "the body")
    inputs = Rows()
    parameters = None
    for number, line in lines:
        row = json_line_for_model(line, f"line {number}")
        request = row if isinstance(row, dict) and "inputs" in row else {"inputs": row}
        own = request.get("parameters") or None
        if inputs and own != parameters:
            raise BadInput(f"line {number} has other parameters than the lines before it; send it separately")
        inputs.append(request["inputs"])
        parameters = own
    return {"inputs": inputs, "parameters": parameters} if parameters else {"inputs": inputs}


def _csv(text: str) -> Body:
    _limit_lines(text)
    return {"inputs": Rows(csv_inputs(text))}


_READERS: dict[str, Callable[[str], Body]] = {
    **dict.fromkeys(("application/json", "text/json"), json_object),
    **dict.fromkeys(_UNTYPED, json_object),
    **dict.fromkeys(JSON_LINES_TYPES, _json_lines),
    **dict.fromkeys(CSV_TYPES, _csv),
    "text/plain": _plain_text,
}


def decode_body(data: bytes, content_type: str, takes_media: bool) -> Body:
    require_readable(content_type, takes_media)
    name, parameters = media_type(content_type)
    if takes_media and data and (name.startswith(_MEDIA) or name in _UNTYPED) and not _STARTS_AS_JSON.match(data):
        return {"inputs": Blob(data, name)}
    return _READERS.get(name, json_object)(decode_text(data, parameters.get("charset")))


def is_untyped_json(data: bytes, name: str) -> bool:
    return name in _UNTYPED and bool(_STARTS_AS_JSON.match(data))


def require_readable(content_type: str, takes_media: bool) -> None:
    name = media_type(content_type).name
    if not (name in _READERS or (takes_media and name.startswith(_MEDIA)) or name.endswith("+json")):
        media = "an image or audio type, " if takes_media else ""
        raise UnreadableType(
            f"Content-Type {quoted(name)} is not supported by this model; "
            f"use {media}application/json, application/jsonl, text/csv, text/plain or {FORM_TYPE}"
        )


def parameters_of(body: Body) -> dict[str, Any]:
    parameters = {} if body.get("parameters") is None else body["parameters"]
    if not isinstance(parameters, dict):
        raise BadInput('"parameters" must be an object')
    return parameters
