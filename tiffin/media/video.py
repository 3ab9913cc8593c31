"""Takes evenly spaced frames from a video."""

from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from tiffin.errors import BadInput, TooLarge
from tiffin.media.audio import open_container
from tiffin.media.lengths import LengthCheck
from tiffin.media.source import file_bytes

MAX_FRAME_PIXELS = 4096 * 2304
MAX_FRAMES = 100_000


def read_frames(value: Any, where: str, count: int) -> NDArray[np.uint8]:
    data = file_bytes(value, where)
    try:
        with open_container(data, where, "a video") as container:
            if not container.streams.video:
                raise BadInput(f"{where} has no pictures")
            stream, total = container.streams.video[0], 0
            if stream.codec_context is None:
                raise BadInput(f"{where} uses a codec that we lack")
            width, height, length = stream.width, stream.height, LengthCheck(container, stream, data)
            for packet in container.demux():
                length.count(packet)
                if packet.stream is stream and packet.size:
                    total += 1
                    length.decoded += float((packet.duration or 0) * packet.time_base)
            length.require_whole(where)
        if width * height > MAX_FRAME_PIXELS or total > MAX_FRAMES:
            raise TooLarge(f"a video may have {MAX_FRAMES} frames of {MAX_FRAME_PIXELS} pixels")
        places = [at * total // count for at in range(count)]
        with open_container(data, where, "a video") as container:
            frames = [
                np.rot90(frame.to_ndarray(width=width, height=height, format="rgb24"), frame.rotation // 90)
                for at, frame in enumerate(container.decode(video=0))
                for _ in range(places.count(at))
            ]
    except av.FFmpegError:
        raise BadInput(f"{where} is damaged, or uses a codec that we lack") from None
    if not frames:
        raise BadInput(f"{where} has no pictures")
    return np.stack(frames + frames[-1:] * (count - len(frames)))
