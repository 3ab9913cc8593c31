"""Parses JSON within limits that are checked before the memory is spent."""

from typing import Any

import numpy as np
import orjson

from tiffin.errors import BadInput, TooLarge

MAX_DEPTH = 64
MAX_VALUES = 5_000_000

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


def json_object(text: str, what: str = "the body") -> dict[str, Any]:
    if not text or text.isspace():
        raise BadInput(f"{what} is empty")
    body = json_value(text, what)
    if not isinstance(body, dict):
        raise BadInput(f'{what} must be a JSON object, such as {{"inputs": "a text"}}')
    return body


def json_value(text: str, what: str) -> Any:
    require_within_limits(text, what)
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if "\n" in text else f"column {error.colno}"
        raise BadInput(f"{what} is not valid JSON: {error.msg} at {place}") from None


def require_within_limits(text: str, what: str) -> None:
    if text.count("[") + text.count("{") <= MAX_DEPTH and text.count(",") <= MAX_VALUES:
        return
    unescaped = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]  # This keeps the marks outside strings.
    if len(marks) > MAX_VALUES:
        raise TooLarge(f"{what} holds more than {MAX_VALUES} JSON values")
    steps = np.isin(marks, list(b"[{")).astype(np.int8) - np.isin(marks, list(b"]}"))
    if steps.cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
        raise BadInput(f"{what} is nested more than {MAX_DEPTH} levels deep")


def scalar(text: str) -> Any:
    """Parses a value of a query string or a form as a number, a boolean or null, and otherwise returns the text."""
    if text.lstrip().startswith(("[", "{", '"')):
        return text
    try:
        return orjson.loads(text.lower() if text in ("True", "False") else text)  # Python's clients capitalize them.
    except orjson.JSONDecodeError:
        return text
