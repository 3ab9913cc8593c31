"""Decodes a recording a piece at a time, so that its length costs no memory."""

import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from tiffin.errors import BadInput, TooLarge
from tiffin.media import ogg
from tiffin.media.gaps import Gaps
from tiffin.media.lengths import LengthCheck
from tiffin.media.source import file_bytes

Samples = NDArray[np.float32]

MAX_HOURS = 12
MAX_LINKS = 10_000

# Playlists and scripts are left out, because they name other files.
_CONTAINERS = "aac,ac3,aiff,amr,amrnb,amrwb,asf,au,avi,caf,flac,gif,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav"
_MAX_BAD_PACKETS = 8  # Tags and truncated ends make a few bad packets.
_PAUSE_FRAMES = 80  # A frame is 10 ms, so this is longer than the gaps inside a sentence.
_PAUSE_ENERGY = 0.02  # A pause has at most this share of the mean energy.
_INAUDIBLE_ENERGY = 1e-8  # This is the energy of three steps of 16-bit sound.
_STEADY_RATIO = 4  # This ratio of energies is 6 dB.


class AudioWindow(NamedTuple):
    samples: Samples
    start: int
    left: int  # This many samples at the start, and `right` at the end, are only context that a neighbour covers.
    right: int


def open_container(data: bytes, where: str, what: str) -> Any:
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    try:
        return av.open(io.BytesIO(data), "r", options=options, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        raise BadInput(f"{where} is not {what} in a format that we read, or is incomplete") from None


def read_audio(value: Any, where: str, rate: int) -> Iterator[Samples]:
    """Yields a recording as mono pieces at the given sample rate."""
    count = 0
    try:
        for piece in _resampled(_frames(file_bytes(value, where), where), rate):
            count += len(piece)
            _require_short(count / rate, where)
            if not np.isfinite(piece).all():
                raise BadInput(f"{where} holds samples that are not numbers")
            yield piece
    except av.FFmpegError:
        raise BadInput(f"{where} is damaged after {count / rate:.1f} s, or uses a codec that we lack") from None
    if not count:
        raise BadInput(f"{where} has no sound")


def _require_short(seconds: float, where: str) -> None:
    if seconds > MAX_HOURS * 3600:
        raise TooLarge(f"{where} is longer than {MAX_HOURS} hours")


def _require_within_limits(data: bytes, where: str) -> None:
    """Checks the limits without decoding, so that no model processes hours of a recording that is then refused."""
    seconds = 0.0
    for at, link in enumerate(ogg.links(data)):
        if at == MAX_LINKS:
            raise TooLarge(f"{where} is a chain of more than {MAX_LINKS} Ogg files")
        with open_container(link, where, "audio") as container:
            if not container.streams.audio:
                raise BadInput(f"{where} has no sound")
            seconds += (container.duration or 0) / av.time_base
            _require_short(seconds, where)
            for packet in () if container.duration else container.demux(audio=0):
                seconds += (packet.duration or 0) * float(packet.time_base)
                _require_short(seconds, where)


def _frames(data: bytes, where: str) -> Iterator[Any]:
    _require_within_limits(data, where)
    for link in ogg.links(data):
        with open_container(link, where, "audio") as container:
            yield from _decoded(container, link, where)


def _decoded(container: Any, data: bytes, where: str) -> Iterator[Any]:
    stream, bad_packets = container.streams.audio[0], 0
    if stream.codec_context is None:
        raise BadInput(f"{where} uses a codec that we lack")
    if stream.codec_context.name == "flac":
        # Otherwise a damaged frame would be decoded as noise.
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
    length, gaps = LengthCheck(container, stream, data), Gaps(container, data, where)
    for packet in container.demux():
        length.count(packet)
        try:
            frames = packet.decode() if packet.stream is stream else []
        except av.FFmpegError:
            bad_packets += 1
            if bad_packets > _MAX_BAD_PACKETS and not gaps.weighs_bad_packets:
                raise
            continue
        seconds = sum(frame.samples / frame.sample_rate for frame in frames)
        length.decoded += seconds
        if frames and packet.size:
            gaps.count(packet, seconds)
        yield from frames
    length.require_whole(where)
    gaps.require_none()


def _resampled(frames: Iterable[Any], rate: int) -> Iterator[Samples]:
    resampler, known_form = None, None
    for frame in frames:
        form = (frame.format.name, frame.layout.name, frame.sample_rate)
        if resampler is None or form != known_form:  # Files that were joined may change their format midway.
            yield from _pieces(resampler, None)
            resampler, known_form = av.AudioResampler("flt", "mono", rate), form
        frame.pts = None
        yield from _pieces(resampler, frame)
    yield from _pieces(resampler, None)


def _pieces(resampler: Any, frame: Any) -> list[Samples]:
    return [each.to_ndarray()[0] for each in resampler.resample(frame)] if resampler else []


def windows(
    pieces: Iterable[Samples],
    length: int,
    left: int = 0,
    right: int = 0,
    find_end: Callable[[Samples], int | None] = lambda _: None,
) -> Iterator[AudioWindow]:
    """Yields overlapping windows, cut where transformers' pipeline cuts them.

    Where `find_end` names a better end for a window, the next starts there, with no overlap.
    """
    held: list[Samples] = []
    count = start = own_left = 0
    for piece in pieces:
        held.append(piece)
        count += len(piece)
        while count > length:
            samples = np.concatenate(held)
            end = find_end(samples[:length])
            yield AudioWindow(samples[: end or length], start, own_left, 0 if end else right)
            step, own_left = (end, 0) if end else (length - left - right, left)
            held, count, start = [samples[step:]], count - step, start + step
    yield AudioWindow(np.concatenate(held), start, own_left, 0)


def find_pause(samples: Samples, rate: int, or_quietest: bool = False) -> int | None:
    """Returns the middle of the quietest moment in the last third, if it is a pause or `or_quietest` is set."""
    frame = rate // 100
    energy = np.square(samples[: len(samples) // frame * frame], dtype=np.float64).reshape(-1, frame).sum(axis=1)
    first = len(energy) * 2 // 3
    width = min(_PAUSE_FRAMES, len(energy) - first)
    around = np.convolve(energy[first:], np.full(width, 1 / width), "valid")
    if around.min() > _PAUSE_ENERGY * energy.mean() and not or_quietest:
        return None
    return (first + int(around.argmin()) + width // 2) * frame


def is_steady(samples: Samples, rate: int) -> bool:
    """Returns whether the loudness stays level, as it does in silence, hiss or hum, but not in speech."""
    energy, frame = np.square(samples, dtype=np.float64), rate // 100
    if len(samples) < rate:  # A single syllable is level too, so a short sound counts only if it is inaudible.
        return bool(energy.mean() < _INAUDIBLE_ENERGY)
    frames = energy[: len(samples) // (10 * frame) * 10 * frame].reshape(-1, 10, frame).mean(axis=2)
    levels = np.median(frames, axis=1)  # The median ignores a click.
    return bool(levels.max() < _STEADY_RATIO * np.quantile(levels, 0.2) + _INAUDIBLE_ENERGY)
