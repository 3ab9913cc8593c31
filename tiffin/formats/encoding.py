"""JSON for whatever a row's columns hold."""

import base64
import json
from typing import Any

import orjson


def encode(value: Any) -> bytes:
    try:
        return orjson.dumps(value, default=_plain)
    except TypeError:  # an integer past 64 bits, or half a surrogate pair
        return json.dumps(value, default=_plain, separators=(",", ":")).encode()


def loaded(value: Any) -> Any:
    """An answer, which is kept as JSON text, as Python's values."""
    return json.loads(orjson.dumps(value)) if isinstance(value, orjson.Fragment) else value


def _plain(value: Any) -> Any:
    if isinstance(value, orjson.Fragment):
        return loaded(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
