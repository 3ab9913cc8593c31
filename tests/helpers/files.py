"""These make images and recordings. The recordings are our own sentences, spoken by espeak-ng."""

import base64
import io
import random
import wave
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw

MEDIA = Path(__file__).parents[1] / "recorded" / "media"


def drawing(width, height, seed=0):
    rng = random.Random(seed)
    image = Image.new("RGB", (width, height), tuple(rng.choices(range(256), k=3)))
    pen = ImageDraw.Draw(image)
    for _ in range(12):
        (left, right), (top, bottom) = (sorted(rng.sample(range(side), 2)) for side in (width, height))
        rng.choice([pen.ellipse, pen.rectangle])((left, top, right, bottom), tuple(rng.choices(range(256), k=3)))
    return image


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def encoded(value):
    return base64.b64encode(saved(value) if isinstance(value, Image.Image) else value).decode()


def opened(value):
    return Image.open(io.BytesIO(base64.b64decode(value) if isinstance(value, str) else value))


def samples(source, rate=16000):
    """Decodes a file in MEDIA, or a file's bytes."""
    with av.open(str(MEDIA / source) if isinstance(source, str) else io.BytesIO(source)) as container:
        resampler = av.AudioResampler("flt", "mono", rate)
        frames = [each for frame in [*container.decode(audio=0), None] for each in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def as_pcm(sound):
    """Returns the samples that `wav` keeps of a sound."""
    return (np.round(np.clip(sound, -1, 1) * 32767) / 32768).astype(np.float32)


def wav(sound, rate=16000):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(np.round(np.clip(sound, -1, 1) * 32767).astype("<i2").tobytes())
    return file.getvalue()


class _Unseekable(io.BytesIO):
    def seekable(self):
        return False


def recoded(sound, container_name, codec, rate=48000, layout="mono", live=False):
    """`live` writes as a browser's recorder does, with no length in the header."""
    file = _Unseekable() if live else io.BytesIO()
    frame = av.AudioFrame.from_ndarray(sound[None], "flt", "mono")
    frame.sample_rate, frame.pts = 16000, 0
    with av.open(file, "w", container_name, options={"live": "1"} if live else {}) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def video(frames):
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("mpeg4", 8)
        stream.width, stream.height = frames[0].size
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            container.mux(stream.encode(frame))
    return file.getvalue()


def form(fields, files):
    """Returns a multipart body and its headers. Each file is a pair of its name and its bytes."""
    parts = [(f'name="{name}"', value.encode()) for name, value in fields.items()]
    parts += [(f'name="file"; filename="{name}"', data) for name, data in files]
    body = b"".join(
        f"--edge\r\nContent-Disposition: form-data; {head}\r\n\r\n".encode() + x + b"\r\n" for head, x in parts
    )
    return body + b"--edge--\r\n", {"Content-Type": "multipart/form-data; boundary=edge"}
