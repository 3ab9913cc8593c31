"""Images, recordings and videos are decoded whole or refused."""

import base64
import functools
import io
import random
import struct
import zlib

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tests.helpers.files import MEDIA, drawing, opened, recoded, samples, saved, video, wav
from tiffin.errors import BadInput, TooLarge
from tiffin.media import audio
from tiffin.media.images import read_image
from tiffin.media.source import file_bytes
from tiffin.media.video import read_frames

PHOTO = drawing(320, 200)
FLAC = (MEDIA / "meeting.flac").read_bytes()
SPEECH = np.resize(samples("long.mp3"), 10 * 16000)
OPUS = recoded(SPEECH[:3200], "ogg", "libopus")


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "BMP", "TIFF", "GIF", "16-bit", "CMYK"])
def test_every_lossless_form_gives_the_same_pixels(kind):
    grey = ImageOps.grayscale(PHOTO)
    if kind == "16-bit":
        data = saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))
    else:
        data = saved(grey.convert("CMYK"), "TIFF") if kind == "CMYK" else saved(grey, kind, lossless=True)
    assert read_image(data, "it").tobytes() == grey.convert("RGB").tobytes()


@given(st.binary(), st.sampled_from([base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes]), st.booleans())
def test_base64_is_read_in_each_of_its_forms(data, encode, padded):
    assert file_bytes(encode(data).decode().rstrip("" if padded else "=\n"), "it") == data


@functools.cache
def small_files():
    images = [saved(drawing(16, 16), kind) for kind in ("PNG", "JPEG", "GIF", "TIFF", "WEBP", "BMP", "HEIF")]
    return [*images, FLAC[:9000], OPUS, wav(np.ones(99))]


@pytest.mark.parametrize("read", [read_image, lambda *given: list(audio.read_audio(*given, 16000))])
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused_as_the_callers_mistake(read, data):
    file = bytearray(data.draw(st.sampled_from(small_files())))
    for at, value in data.draw(st.lists(st.tuples(st.integers(0, 120), st.integers(0, 255)), max_size=3)):
        file[at % len(file)] = value
    try:
        assert read(bytes(file[: data.draw(st.integers(0, len(file)))]), "it")
    except BadInput as error:
        assert str(error).startswith("it ")


@given(st.lists(st.integers(1, 40), min_size=1), st.integers(0, 5), st.integers(0, 5), st.sampled_from([None, 9]))
def test_each_sample_belongs_to_one_window(sizes, left, right, end):
    pieces = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    cuts = list(audio.windows(pieces, 12, left, right, lambda window: end if window[0] % 2 else None))
    assert all(cut.samples[0] == cut.start and len(cut.samples) <= 12 for cut in cuts)
    owned = [cut.samples[cut.left : len(cut.samples) - cut.right] for cut in cuts]
    assert np.concatenate(owned).tolist() == list(range(sum(sizes)))


def heard(data):
    return np.concatenate(list(audio.read_audio(data, "it", 16000)))


def zeroed(data, share=0.2):
    start, count = len(data) * 2 // 5, int(len(data) * share)
    return data[:start] + bytes(count) + data[start + count :]


def cut_short(data):
    return data[: len(data) * 4 // 5]


def remuxed(data, kind, pause=0, **options):
    """Copies the packets to a new container, with a gap of `pause` seconds after the first second."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", kind, options=options) as target:
        stream = target.add_stream_from_template(source.streams[0])
        for packet in filter(lambda each: each.size, source.demux()):
            packet.pts = packet.dts = packet.pts + int(pause / packet.time_base) * (packet.pts * packet.time_base > 1)
            packet.stream = stream
            target.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize(
    ("kind", "codec", "rate", "harms"),
    [
        ("flac", "flac", 16000, [zeroed, cut_short, lambda data: zeroed(data, 0.0001)]),
        ("mp3", "libmp3lame", 44100, [zeroed, cut_short]),
        ("mp3", "libmp3lame", 8000, [zeroed, cut_short]),
        ("ogg", "libopus", 48000, [zeroed, lambda data: zeroed(data, 0.001)]),
        ("webm", "libopus", 48000, [cut_short, lambda data: zeroed(remuxed(data, "webm", cluster_time_limit="500"))]),
        ("wav", "pcm_s16le", 16000, [cut_short]),
        ("aiff", "pcm_s16be", 16000, [cut_short]),
    ],
)
def test_a_recording_that_holds_less_than_it_states_is_refused(kind, codec, rate, harms):
    whole = recoded(SPEECH, kind, codec, rate)
    assert len(heard(whole)) == pytest.approx(len(SPEECH), abs=160)
    for harm in harms:
        with pytest.raises(BadInput, match=r"it is damaged or incomplete: it states 10\.\d\d s"):
            heard(harm(whole))


@pytest.mark.parametrize("kind", ["ogg", "webm", "mp4"])
def test_a_pause_that_was_not_stored_is_no_damage(kind):
    data = remuxed(recoded(SPEECH[:48000], "ogg", "libopus"), kind, pause=5)
    assert len(heard(data)) == pytest.approx(48000, abs=320)


def test_a_recording_that_states_no_length_or_too_little_is_heard_whole():
    piped = bytearray(wav(SPEECH))
    piped[4:8] = piped[40:44] = b"\xff" * 4
    assert len(heard(bytes(piped))) == len(SPEECH)
    assert len(heard(FLAC + b"TAG" + bytes(125))) == len(samples(FLAC))
    joined = (MEDIA / "station.mp3").read_bytes() + (MEDIA / "german.mp3").read_bytes()
    assert len(heard(joined)) == pytest.approx(len(samples("station.mp3")) + len(samples("german.mp3")), abs=4000)


NOISE = random.Random(0).randbytes(200_000)
BARE_STREAMS = [
    ("mp3", "libmp3lame", 44100),
    ("mp3", "libmp3lame", 8000),
    ("adts", "aac", 16000),
    ("ac3", "ac3", 48000),
]


def with_no_length(kind, codec, rate):
    data = recoded(SPEECH[:80000], kind, codec, rate, live=True)
    if kind == "flac":  # These bytes are the header's count of samples.
        return data[:22] + bytes(4) + data[26:]
    return remuxed(data, kind, live="1", cluster_time_limit="500") if kind == "webm" else data


@pytest.mark.parametrize(
    "form",
    [
        *BARE_STREAMS,
        ("mpegts", "aac", 16000),
        ("mpeg", "mp2", 48000),
        ("webm", "libopus", 48000),
        ("flac", "flac", 16000),
    ],
)
def test_a_recording_that_states_no_length_is_refused_for_a_hole_but_not_for_its_end(form):
    whole = with_no_length(*form)
    start, count = len(whole) * 2 // 5, len(whole) // 5
    for filling in (bytes(count), NOISE[:count]):
        with pytest.raises(BadInput, match=r"it is damaged: about [01]\.\d s are missing"):
            heard(whole[:start] + filling + whole[start + count :])
    for ordinary, seconds in ((whole, 5), (whole + NOISE[:5000], 5), (cut_short(whole), 4)):
        assert len(heard(ordinary)) / 16000 == pytest.approx(seconds, abs=0.4)


@pytest.mark.parametrize("form", BARE_STREAMS)
def test_tags_with_pictures_are_no_damage_but_an_overwritten_end_is(form):
    whole, size = with_no_length(*form), len(NOISE)
    id3 = b"ID3\x03\0\0" + bytes(size >> bits & 127 for bits in (21, 14, 7, 0)) + NOISE
    ape = NOISE + b"APETAGEX" + struct.pack("<IIII8x", 2000, size + 32, 1, 0)
    tagged = id3 + whole + ape * (form[0] == "mp3") + b"TAG" + bytes(125)
    assert len(heard(tagged * 2)) / 16000 == pytest.approx(10, abs=0.6)
    with pytest.raises(BadInput, match="it is damaged after"):
        heard(whole + NOISE)


def test_a_long_recording_is_refused_before_it_is_decoded_though_no_header_says_so(monkeypatch):
    monkeypatch.setattr(audio, "MAX_HOURS", 4 / 3600)
    for data in (with_no_length("flac", "flac", 16000), OPUS * 25):
        with pytest.raises(TooLarge):
            next(audio.read_audio(data, "it", 16000))


def test_a_video_that_is_cut_short_is_refused():
    whole = remuxed(video([drawing(64, 64, seed) for seed in range(40)]), "matroska")
    assert read_frames(whole, "it", 4).shape == (4, 64, 64, 3)
    with pytest.raises(BadInput, match=r"it states 5\.00 s"):
        read_frames(cut_short(whole), "it", 4)


def test_chained_ogg_files_may_differ_in_their_channels():
    links = [recoded(SPEECH[:16000], "ogg", "libopus", layout=layout) for layout in ("mono", "stereo", "mono")]
    assert heard(b"".join(links)) == pytest.approx(np.concatenate(list(map(samples, links))), abs=1e-4)


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG", "WEBP"])
def test_a_file_of_several_pages_or_frames_is_refused(kind):
    with pytest.raises(BadInput, match="several pages or frames"):
        read_image(saved(PHOTO, kind, save_all=True, append_images=[drawing(320, 200, 1)]), "it")


def test_a_preview_inside_a_photo_is_no_second_page():
    preview = PHOTO.resize((32, 20))
    phones = saved(PHOTO, "MPO", save_all=True, append_images=[preview])
    assert read_image(phones, "it").tobytes() == opened(saved(PHOTO, "JPEG")).tobytes()
    preview = PHOTO.resize((32, 20))
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    assert read_image(saved(PHOTO, "TIFF", save_all=True, append_images=[preview]), "it").tobytes() == PHOTO.tobytes()


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key", "second"),
    [
        (16, 0, "2020 2021", "2020", 0x20),
        (16, 2, "202020202020 202020202021", "202020202020", 0x20),
        (16, 2, "000000000000 000000000001", "000000000000", 0),
        (8, 0, "20 21", "0020", 0x21),
        (4, 0, "23", "0002", 0x33),
        (2, 0, "60", "0001", 0xAA),
        (1, 0, "00", "0000", 0xFF),
    ],
)
def test_only_a_pngs_transparent_level_is_white_at_any_depth(depth, colour_type, row, key, second):
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 2, 1, depth, colour_type, 0, 0, 0),
        b"tRNS" + bytes.fromhex(key),
        b"IDAT" + zlib.compress(bytes.fromhex("00" + row)),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    assert list(read_image(b"\x89PNG\r\n\x1a\n" + b"".join(framed), "it").tobytes()) == [255] * 3 + [second] * 3


def test_a_phones_tiled_and_sideways_heic_is_read_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = saved(PHOTO.rotate(90, expand=True), "HEIF", exif=exif.tobytes(), tile_size=128, quality=90, chroma=444)
    assert b"grid" in data
    assert np.abs(np.asarray(read_image(data, "it"), float) - np.asarray(PHOTO)).mean() < 2
