"""The format between the two services: MessagePack, with a fixed list of our own types. Reading it runs no code."""

import dataclasses
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import msgpack
import numpy as np
import orjson

from tiffin import errors
from tiffin.messages import Blob, Choice, FetchedUrl, Part, Reply, Request, Token, TokenIds

MEDIA_TYPE = "application/vnd.tiffin+msgpack"

_BYTES_32 = b"\xc6"  # In MessagePack, this marks bytes whose length follows in four bytes.
_ERRORS = {
    name: kind for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, errors.TiffinError)
}


def _error_parts(error: errors.TiffinError) -> list[Any]:
    name = next(kind.__name__ for kind in type(error).__mro__ if kind in _ERRORS.values())
    return [name, str(error), *([error.retry_after] if isinstance(error, errors.Unavailable) else [])]


def _fetched_url(url: str, data: bytes) -> FetchedUrl:
    fetched = FetchedUrl(url)
    fetched.data = data
    return fetched


def _record(kind: Any) -> tuple[Any, Callable[..., Any], Callable[..., Any]]:
    names = [field.name for field in dataclasses.fields(kind)]
    return kind, attrgetter(*names) if len(names) > 1 else lambda value: [getattr(value, names[0])], kind


# Each entry has a type, a function that splits a value into parts, and one that rebuilds it. A value travels as a list:
# a tag, then its parts.
_TYPES: list[tuple[Any, Callable[..., Any], Callable[..., Any]]] = [
    *map(_record, (Request, Reply, Choice, Part, Blob, TokenIds)),
    (Token, tuple, Token),
    (tuple, tuple, lambda *parts: parts),
    (np.ndarray, lambda x: (x.dtype.str, list(x.shape), x.tobytes()), lambda a, b, c: np.frombuffer(c, a).reshape(b)),
    (np.number, lambda x: (x.dtype.str, x.tobytes()), lambda kind, data: np.frombuffer(data, kind)[0]),
    (FetchedUrl, lambda url: (str(url), url.data), _fetched_url),
    (errors.TiffinError, _error_parts, lambda name, *given: _ERRORS[name](*given)),
    (int, lambda number: [hex(number)], lambda digits: int(digits, 16)),  # Only integers past 64 bits come here.
]
_TAGS = [msgpack.ExtType(code, b"") for code in range(len(_TYPES))]
_CODES = {kind: code for code, (kind, _, _) in enumerate(_TYPES)}


def pack(value: Any) -> bytes:
    return msgpack.packb(value, default=_tagged, strict_types=True, unicode_errors="surrogatepass")


def unpack(data: bytes | bytearray) -> Any:
    """Returns the packed value. Raises ValueError if the data is not a message in this format."""
    try:
        return msgpack.unpackb(data, list_hook=_untagged, strict_map_key=False, unicode_errors="surrogatepass")
    except (TypeError, LookupError) as error:
        raise ValueError(f"not a message of Tiffin's: {error}") from None


def pack_in_pieces(value: Any) -> Iterator[bytes]:
    """Yields a packed value in pieces, without copying the bytes in it, so that a large request is not held twice."""
    if isinstance(value, bytes):
        yield from (_BYTES_32 + len(value).to_bytes(4), value)
    elif isinstance(value, dict):
        yield msgpack.Packer().pack_map_header(len(value))
        yield from (piece for pair in value.items() for each in pair for piece in pack_in_pieces(each))
    elif isinstance(value, list | tuple):
        yield msgpack.Packer().pack_array_header(len(value))
        yield from (piece for each in value for piece in pack_in_pieces(each))
    else:
        yield pack(value)


def _tagged(value: Any) -> Any:
    code = _CODES.get(type(value))
    if code is None:
        code = next((_CODES[kind] for kind in type(value).__mro__ if kind in _CODES), None)
    if code is not None:
        return [_TAGS[code], *_TYPES[code][1](value)]
    if isinstance(value, dict | list):  # With strict_types, MessagePack does not pack a subclass.
        return dict(value) if isinstance(value, dict) else list(value)
    # The caller would get it as JSON anyway.
    return orjson.loads(orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY))


def _untagged(values: list[Any]) -> Any:
    return _TYPES[values[0].code][2](*values[1:]) if values and type(values[0]) is msgpack.ExtType else values
