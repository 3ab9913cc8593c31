"""The messages between a model worker and its runner, and their framing.

Requests and replies cross the worker as the bytes that the front and the runner made of them.
"""

import io
import pickle
from dataclasses import dataclass, field
from typing import Any

from tiffin.config.settings import Settings
from tiffin.messages import LENGTH, ForwardPass, GenerationReport


@dataclass
class Load:
    settings: Settings
    worker: int


@dataclass
class Submit:
    requests: dict[int, bytes]
    suspects: frozenset[int]


@dataclass
class Cancel:
    request_ids: list[int]


@dataclass
class Fetched:
    """The model's files are here. The runner waits for a Proceed before it takes the memory."""

    device: str
    device_bytes: int
    expected_bytes: int
    tries_triton: bool = False


@dataclass
class Proceed:
    pass


@dataclass
class Loaded:
    description: dict[str, Any]
    gpu_bytes: int


@dataclass
class LoadFailed:
    reason: str


@dataclass
class Progress:
    replies: list[tuple[int, bytes, bool]] = field(default_factory=list)  # Each says whether more will follow.
    passes: list[ForwardPass] = field(default_factory=list)
    generation: GenerationReport | None = None


ToRunner = Load | Proceed | Submit | Cancel
FromRunner = Fetched | Loaded | LoadFailed | Progress


def frame(message: ToRunner | FromRunner) -> bytes:
    framed = io.BytesIO()  # With this buffer, a large request is copied only once.
    framed.seek(LENGTH.size)
    pickle.dump(message, framed, pickle.HIGHEST_PROTOCOL)
    length = framed.tell() - LENGTH.size
    framed.seek(0)
    framed.write(LENGTH.pack(length))
    return framed.getvalue()
