"""Finds the parts that are missing from the middle of a recording that states no length."""

import re
from typing import Any

from tiffin.errors import BadInput
from tiffin.media.lengths import SLACK_SECONDS

_TIMED = ("flac", "mpeg", "mpegts")
_BARE = ("aac", "ac3", "mp3")  # These frames carry no times, so FFmpeg numbers them as it finds them.
_JITTER_SECONDS = 0.1
# Besides tags and zeros, a file may end in this much junk. More is sound that was overwritten.
_MAX_JUNK_BYTES = 1 << 16
_STEADY_FRAMES = 4  # Junk may pass for one frame, but not for this many in a row.
_TAG = re.compile(rb"ID3[\x02-\x04]\x00.([\x00-\x7f]{4})|APETAGEX.{4}(.{4})|TAG", re.DOTALL)
_ID3V1_BYTES, _ID3V2_HEADER_BYTES = 128, 10


class Gaps:
    """A check for holes in a recording. Its `count` must be called with each packet that was decoded."""

    def __init__(self, container: Any, data: bytes, where: str) -> None:
        self._kind, self._data, self._where = container.format.name, data, where
        # Bad packets are judged here by their bytes, because a picture in a tag can make any number of them.
        self.weighs_bad_packets = self._kind in _BARE
        self._decoded = self._lost = 0.0  # Both are in seconds.
        self._time: float | None = None
        self._decoded_bytes = self._read_to = self._run = self._run_start = 0
        self._steady_to: int | None = None

    def count(self, packet: Any, seconds: float) -> None:
        if self._kind in _TIMED:
            self._follow_times(packet, seconds)
        elif self._kind in _BARE:
            self._follow_bytes(bytes(packet).lstrip(b"\0"), seconds)
        self._decoded += seconds

    def require_none(self) -> None:
        if self._lost > SLACK_SECONDS:
            raise BadInput(f"{self._where} is damaged: about {self._lost:.1f} s are missing from its middle")
        if self._kind in _BARE and _without_tags(self._data[self._steady_to :].rstrip(b"\0")) > _MAX_JUNK_BYTES:
            raise BadInput(f"{self._where} is damaged after {self._decoded:.1f} s")

    def _follow_times(self, packet: Any, seconds: float) -> None:
        time = self._time if packet.pts is None else float(packet.pts * packet.time_base)
        if time is None:
            return
        # Times are rounded, and they go back where files were joined.
        if self._time is not None and time - self._time > _JITTER_SECONDS:
            self._lost += time - self._time
        self._time = time + seconds

    def _follow_bytes(self, frame: bytes, seconds: float) -> None:
        start = self._data.find(frame, self._read_to)  # FFmpeg's own position leaves out the bytes that it has skipped.
        if start < 0:
            raise BadInput(f"{self._where} is damaged after {self._decoded:.1f} s")
        self._run = self._run + 1 if start == self._read_to else 1
        if self._run == 1:
            self._run_start = start
        self._read_to = start + len(frame)
        self._decoded_bytes += len(frame)
        if self._run == _STEADY_FRAMES and self._steady_to is not None:
            skipped = _without_tags(self._data[self._steady_to : self._run_start])
            self._lost += skipped * (self._decoded + seconds) / self._decoded_bytes
        if self._run >= _STEADY_FRAMES:
            self._steady_to = self._read_to


def _without_tags(data: bytes) -> int:
    """Returns the number of bytes outside tags. Files that were joined keep their tags, which may hold a picture."""
    rest, start = len(data), 0
    while rest > 0 and (tag := _TAG.search(data, start)):
        if tag[1]:
            size = _ID3V2_HEADER_BYTES + sum(byte << 7 * at for at, byte in enumerate(reversed(tag[1])))
        else:
            size = int.from_bytes(tag[2], "little") if tag[2] else _ID3V1_BYTES
        rest -= size
        start = tag.end() if tag[2] else tag.start() + size  # An APE tag's mark may be at its end.
    return max(rest, 0)
