"""Writes results as JSON."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import numpy as np
import orjson

from tiffin.messages import Reply

# Turning this many bytes of numbers into text takes a few milliseconds.
PIECE_BYTES = 1 << 20


def to_json(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


async def json_pieces(value: Any, size: int) -> AsyncIterator[bytes]:
    """Yields the bytes of `to_json` for a value of about `size` bytes, and lets other requests run in between."""
    if isinstance(value, dict) and value:
        for position, (key, member) in enumerate(value.items()):
            yield (b"," if position else b"{") + to_json(key) + b":"
            async for piece in json_pieces(member, size):
                yield piece
        yield b"}"
    elif isinstance(value, list | np.ndarray) and len(value):
        rows = max(1, len(value) * PIECE_BYTES // size)
        for start in range(0, len(value), rows):
            yield (b"," if start else b"[") + to_json(value[start : start + rows])[1:-1]
            await asyncio.sleep(0)
        yield b"]"
    else:
        yield to_json(value)


def marked(reply: Reply) -> Any:
    """Marks the result itself if its input was truncated, for platforms that keep nothing else of an answer."""
    result, mark = reply.result, {"truncated": True}
    if not reply.truncated:
        return result
    if isinstance(result, dict):
        return result | mark
    if isinstance(result, list) and result and all(isinstance(each, dict) for each in result):
        return [each | mark for each in result]
    return {"output": result, **mark}
