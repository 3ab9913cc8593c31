"""The messages between a model worker and its runner, and their framing.

Requests and replies cross the worker as the bytes that the front and the runner made of them.
"""

import pickle
import struct
from dataclasses import dataclass, field
from typing import Any

from tiffin.messages import ForwardPass
from tiffin.settings import Settings

LENGTH = struct.Struct("<Q")


@dataclass
class Load:
    settings: Settings
    worker: int


@dataclass
class Submit:
    requests: dict[int, bytes]


@dataclass
class Cancel:
    request_ids: list[int]


@dataclass
class Loaded:
    description: dict[str, Any]


@dataclass
class LoadFailed:
    reason: str


@dataclass
class Progress:
    replies: dict[int, bytes] = field(default_factory=dict)
    passes: list[ForwardPass] = field(default_factory=list)


def frame(message: Load | Submit | Cancel | Loaded | LoadFailed | Progress) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body
