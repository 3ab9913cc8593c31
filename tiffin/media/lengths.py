"""Compares what was read of a file with the length that it states, because FFmpeg skips damage silently."""

import re
from typing import Any

import av

from tiffin.errors import BadInput
from tiffin.media import ogg

SLACK_SECONDS = 0.5  # Encoders pad their ends, and recorders round their lengths.
_FLAC_SLACK_SECONDS = 0.01  # FLAC states the exact number of its samples.
_MAX_FRAMING_BYTES = 1024  # A Matroska file has at most this much framing between two packets.
_OPEN_ENDED_BYTES = 1 << 30  # A WAV that was written to a pipe claims more bytes than this.
_MP3_FRAME_COUNT = re.compile(
    rb"\xff[\xe0-\xff].{2,4}\x00{9,32}(?:Xing|Info)\x00{3}[\x01\x03\x07\x0f](.{4})", re.DOTALL
)


class LengthCheck:
    """A check of one stream's length.

    Its `count` must be called with the packets of all streams, since Matroska states only the length of the longest.
    """

    def __init__(self, container: Any, stream: Any, data: bytes) -> None:
        self._container, self._stream, self._data = container, stream, data
        self._kind = container.format.name.partition(",")[0]
        self.decoded = 0.0  # The caller adds the seconds that it has decoded.
        self._reached = self._skipped = 0.0
        self._read_to = len(data)

    def count(self, packet: Any) -> None:
        if packet.pts is None or not (self._kind == "matroska" or packet.stream is self._stream):
            return
        unit = float(packet.time_base)
        if self._kind == "matroska" and packet.pos is not None:
            # A jump in time alone is a pause in the recording.
            if packet.pos - self._read_to > _MAX_FRAMING_BYTES:
                self._skipped += max(0, packet.pts * unit - self._reached)
            self._read_to = packet.pos + packet.size
        self._reached = max(self._reached, (packet.pts + (packet.duration or 0)) * unit)

    def require_whole(self, where: str) -> None:
        found = self._reached - self._skipped if self._kind in ("matroska", "mov") else self.decoded
        stated, slack = self._stated(), _FLAC_SLACK_SECONDS if self._kind == "flac" else SLACK_SECONDS
        # An intact Ogg file that falls short is a call whose pauses were not sent.
        if found < stated - slack and not (self._kind == "ogg" and ogg.is_intact(self._data)):
            raise BadInput(f"{where} is damaged or incomplete: it states {stated:.2f} s, and holds {found:.2f} s")
        if self._skipped > slack:  # This catches damage in a file that was written live, and so states no length.
            raise BadInput(f"{where} is damaged: about {self._skipped:.1f} s are missing from its middle")

    def _stated(self) -> float:
        """Returns the stated length in seconds, or 0 where FFmpeg's figure would be a guess from the size."""
        stream, data = self._stream, self._data
        if self._kind in ("aiff", "au", "flac", "mov", "ogg"):
            return float((stream.duration or 0) * stream.time_base)
        if self._kind == "matroska" and stream.duration is None:
            return (self._container.duration or 0) / av.time_base
        if self._kind == "wav" and data.startswith(b"RIFF"):
            size = int.from_bytes(data[4:8], "little")
            return self.decoded * size / len(data) if size < _OPEN_ENDED_BYTES else 0
        if self._kind == "mp3" and stream.rate and (frames := _MP3_FRAME_COUNT.search(data)):
            return int.from_bytes(frames[1]) * (1152 if stream.rate >= 32000 else 576) / stream.rate
        return 0
