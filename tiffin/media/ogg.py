"""Splits chained Ogg files, which FFmpeg reads wrongly, and finds bad checksums, which FFmpeg does not report."""

import re
import zlib
from collections.abc import Iterator

_FIRST_PAGE = re.compile(rb"OggS\x00\x02\x00{8}")
_HEADER_BYTES = 27
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def links(data: bytes) -> Iterator[bytes]:
    """Yields the files that were chained to make this one. FFmpeg would stop where their channels change."""
    start = headers_end = 0
    for page in _FIRST_PAGE.finditer(data) if data.startswith(b"OggS") else ():
        if page.start() > headers_end:  # The streams of one link have their first pages side by side.
            yield data[start : page.start()]
            start = page.start()
        headers_end = _page_end(data, page.start())
    yield data[start:]


def is_intact(data: bytes) -> bool:
    """Returns whether each page matches its checksum. FFmpeg silently skips a page that does not."""
    start = 0
    while data.startswith(b"OggS", start) and (end := _page_end(data, start)) <= len(data):
        # Ogg's checksum is zlib's with the bits in the other order, and with no inversion.
        page = (data[start : start + 22] + bytes(4) + data[start + 26 : end]).translate(_MIRRORED)
        checksum = zlib.crc32(page, 0xFFFFFFFF) ^ 0xFFFFFFFF
        if checksum.to_bytes(4, "big").translate(_MIRRORED) != data[start + 22 : start + 26]:
            return False
        start = end
    return data.find(b"OggS", start + 1) < 0


def _page_end(data: bytes, start: int) -> int:
    table = start + _HEADER_BYTES
    count = int.from_bytes(data[table - 1 : table])
    return table + count + sum(data[table : table + count])
