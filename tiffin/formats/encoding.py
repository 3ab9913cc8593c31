"""JSON for whatever a row's columns hold."""

import base64
import json
from typing import Any

import orjson


class Carried:
    """A cell's value, with the form that it had in its file, for an output of the same format."""

    __slots__ = ("form", "value")

    def __init__(self, value: Any, form: Any) -> None:
        self.value = value
        self.form = form


def encode(value: Any) -> bytes:
    try:
        return orjson.dumps(value, default=_plain)
    except TypeError:  # an integer past 64 bits, or half a surrogate pair
        return json.dumps(value, default=_plain, separators=(",", ":")).encode()


def loaded(value: Any) -> Any:
    """An answer, which is kept as JSON text, or a carried cell, as Python's values."""
    if isinstance(value, Carried):
        return value.value
    return json.loads(orjson.dumps(value)) if isinstance(value, orjson.Fragment) else value


def _plain(value: Any) -> Any:
    if isinstance(value, orjson.Fragment | Carried):
        return loaded(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
