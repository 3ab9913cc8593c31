"""Reads a body of any supported type as a JSON object."""

import re
from collections.abc import Callable
from typing import Any

import orjson
from starlette.requests import Request as HttpRequest

from tiffin.errors import BadInput, TooLarge, UnreadableType, quoted
from tiffin.front.media import decode_text, media_type, read_body
from tiffin.front.tables import csv_inputs

Body = dict[str, Any]


class Rows(list[Any]):
    """Inputs that came one to a line."""


MAX_LINES = 1_000_000

_LINE_END = re.compile(r"\r\n|\r|\n")  # not splitlines(), which also breaks at characters inside texts
_JSON_REQUEST = re.compile(r'\s*\{.*"inputs"\s*:', re.DOTALL)


def json_object(text: str) -> Body:
    if not text.strip():
        raise BadInput("the body is empty")
    body = _json(text, "the body")
    if not isinstance(body, dict):
        raise BadInput('the body must be a JSON object, such as {"inputs": "a text"}')
    return body


def _json(text: str, what: str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if "\n" in text else f"column {error.colno}"
        raise BadInput(f"{what} is not valid JSON: {error.msg} at {place}") from None


def _limit_lines(text: str) -> None:
    if max(text.count("\n"), text.count("\r")) > MAX_LINES:
        raise TooLarge(f"the body has more than {MAX_LINES} lines")


def _numbered_lines(text: str) -> list[tuple[int, str]]:
    _limit_lines(text)
    lines = [(number, line) for number, line in enumerate(_LINE_END.split(text), 1) if line.strip()]
    if not lines:
        raise BadInput("the body is empty")
    return lines


def _plain_text(text: str) -> Body:
    if _JSON_REQUEST.match(text):  # a browser's fetch() labels JSON as text
        return json_object(text)
    return {"inputs": Rows(line for _, line in _numbered_lines(text))}


def _json_lines(text: str) -> Body:
    inputs = Rows()
    parameters = None
    for number, line in _numbered_lines(text):
        row = _json(line.removeprefix("\ufeff"), f"line {number}")  # joined files keep their marks
        request = row if isinstance(row, dict) and "inputs" in row else {"inputs": row}
        own = request.get("parameters") or None
        if inputs and own != parameters:
            raise BadInput(f"line {number} has other parameters than the lines before it; send it separately")
        inputs.append(request["inputs"])
        parameters = own
    return {"inputs": inputs, "parameters": parameters}


def _csv(text: str) -> Body:
    _limit_lines(text)
    if text.startswith("```"):
        raise BadInput("the CSV is wrapped in a Markdown code fence; remove its first and last lines")
    return {"inputs": Rows(csv_inputs(text))}


_READERS: dict[str, Callable[[str], Body]] = {
    **dict.fromkeys(("application/json", "text/json"), json_object),
    # No type at all, and what curl and other clients send unless told otherwise.
    **dict.fromkeys(("", "application/x-www-form-urlencoded", "application/octet-stream"), json_object),
    **dict.fromkeys(
        ("application/jsonl", "application/jsonlines", "application/x-jsonlines", "application/x-ndjson"),
        _json_lines,
    ),
    **dict.fromkeys(("text/csv", "application/csv", "text/tab-separated-values"), _csv),
    "text/plain": _plain_text,
}


async def read_request(http: HttpRequest) -> Body:
    kind = media_type(http.headers.get("content-type", ""))
    reader = json_object if kind.name.endswith("+json") else _READERS.get(kind.name)
    if reader is None:
        raise UnreadableType(
            f"Content-Type {quoted(kind.name)} is not supported; "
            "use application/json, application/jsonl, text/csv or text/plain"
        )
    return reader(await read_text(http))


async def read_text(http: HttpRequest) -> str:
    charset = media_type(http.headers.get("content-type", "")).parameters.get("charset")
    return decode_text(await read_body(http), charset)
