"""Encodes as JSON any value that a row's columns may hold."""

import base64
import json
import math
from decimal import Decimal
from typing import Any

import orjson


class Carried:
    """A cell's value, with the form that it had in its file, for an output of the same format."""

    __slots__ = ("form", "value")

    def __init__(self, value: Any, form: Any) -> None:
        self.value = value
        self.form = form


class LongNumber(Decimal):
    """A JSON number that a float would round."""


def encode(value: Any) -> bytes:
    try:
        return orjson.dumps(value, default=_exact)
    except TypeError:  # orjson refuses an integer past 64 bits, and half a surrogate pair.
        return json.dumps(value, default=_plain, separators=(",", ":")).encode()


def encode_whole(value: Any) -> bytes:
    """Encodes a value with NaN and infinity as text, since JSON has neither and a null would lose them."""
    return encode(_spelled(value))


def _spelled(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, dict):
        return {name: _spelled(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_spelled, value))
    return _spelled(value.value) if isinstance(value, Carried) else value


def loaded(value: Any) -> Any:
    """Returns the Python value of a carried cell, or of an answer, which is kept as JSON text."""
    if isinstance(value, Carried):
        return value.value
    return json.loads(orjson.dumps(value)) if isinstance(value, orjson.Fragment) else value


def _exact(value: Any) -> Any:
    return orjson.Fragment(str(value)) if isinstance(value, LongNumber) else _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, orjson.Fragment | Carried):
        return loaded(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
