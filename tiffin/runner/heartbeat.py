"""A page of memory in which a runner shows that it lives, and which requests it is working on.

Unlike a message, it wakes nobody, and it can be read after the runner has died.
"""

import mmap
import os
import struct
import tempfile
from collections.abc import Sequence

_WORD = struct.Struct("=Q")
_BEATS, _TURN, _COUNT, _NUMBERS = range(4)
_MAX_NUMBERS = 4092


class Heartbeat:
    def __init__(self, descriptor: int) -> None:
        self._page = mmap.mmap(descriptor, 0)

    @staticmethod
    def new_file() -> int:
        if hasattr(os, "memfd_create"):  # The disk may be read-only.
            descriptor = os.memfd_create("heartbeat")
        else:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        os.ftruncate(descriptor, _WORD.size * (_NUMBERS + _MAX_NUMBERS))
        return descriptor

    def beat(self) -> None:
        _WORD.pack_into(self._page, _WORD.size * _BEATS, self.beats + 1)

    def show(self, numbers: Sequence[int]) -> None:
        numbers = numbers[:_MAX_NUMBERS]
        struct.pack_into(f"={2 + len(numbers)}Q", self._page, _WORD.size * _TURN, self.turn + 1, len(numbers), *numbers)

    @property
    def beats(self) -> int:
        return self._word(_BEATS)

    @property
    def turn(self) -> int:
        """Returns a number that changes whenever the runner starts or ends a piece of work."""
        return self._word(_TURN)

    @property
    def numbers(self) -> tuple[int, ...]:
        return struct.unpack_from(f"={self._word(_COUNT)}Q", self._page, _WORD.size * _NUMBERS)

    def _word(self, at: int) -> int:
        return int(_WORD.unpack_from(self._page, _WORD.size * at)[0])
