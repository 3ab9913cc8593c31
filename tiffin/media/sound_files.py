"""Writes sound as a file."""

import io
from collections.abc import Iterator
from typing import Any

import av
import numpy as np

from tiffin.media.audio import Samples
from tiffin.messages import AUDIO_TYPES

_CONTAINER_AND_CODEC = {
    "wav": ("wav", "pcm_s16le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
    "pcm": ("s16le", "pcm_s16le"),
}
_RAW_RATE = 24000  # Raw samples cannot state their rate, so they get the one that OpenAI uses.


def audio_bytes(samples: Samples, rate: int, media_type: str) -> bytes:
    """Encodes sound as a file of the media type. `samples` has a row for each channel."""
    kind = AUDIO_TYPES[media_type]
    container_name, codec = _CONTAINER_AND_CODEC[kind]
    rates = sorted(av.Codec(codec, "w").audio_rates or [rate])
    written_rate = _RAW_RATE if kind == "pcm" else next((each for each in rates if each >= rate), rates[-1])
    frame = _frame(samples.clip(-1, 1), rate)
    file = io.BytesIO()
    with av.open(file, "w", container_name) as container:
        stream: Any = container.add_stream(codec, written_rate, layout=frame.layout.name)
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def at_speed(samples: Samples, rate: int, speed: float) -> Samples:
    """Returns the sound faster or slower, at the same pitch."""
    frame = _frame(samples, rate)
    graph = av.filter.Graph()
    # One atempo filter sounds right only from 0.5 to 2, so other speeds take two.
    factors = [speed] if 0.5 <= speed <= 2 else [speed**0.5] * 2
    graph.link_nodes(
        graph.add_abuffer(sample_rate=rate, format="fltp", layout=frame.layout.name),
        *(graph.add("atempo", str(factor)) for factor in factors),
        graph.add("aformat", "sample_fmts=fltp"),
        graph.add("abuffersink"),
    ).configure()
    graph.push(frame)
    graph.push(None)
    return np.concatenate(list(_drained(graph)) or [samples], axis=1)


def _drained(graph: Any) -> Iterator[Samples]:
    try:
        while True:
            yield graph.pull().to_ndarray()
    except av.EOFError:
        return


def _frame(samples: Samples, rate: int) -> Any:
    layout = "mono" if len(samples) == 1 else "stereo"
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples, np.float32), "fltp", layout)
    frame.sample_rate, frame.pts = rate, 0
    return frame
