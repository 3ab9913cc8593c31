"""Images and recordings as people really send them, to real servers."""

import base64
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps

from tests.files import MEDIA, drawing, encoded, form, recoded, samples, saved, wav
from tests.support import call, close_to, eventually, frozen, in_progress
from tiffin.errors import BadInput
from tiffin.media import audio
from tiffin.media.images import read_image
from tiffin.media.source import file_bytes

PHOTO = drawing(320, 200)
MEETING = " Please send me the report before the meeting."
FLAC = (MEDIA / "meeting.flac").read_bytes()


def test_half_a_jpeg_is_refused_and_harms_no_neighbour(image_classifier):
    server, whole = image_classifier, saved(PHOTO, "JPEG")
    solo = call(server, whole).json
    with ThreadPoolExecutor(4) as pool:
        with frozen(server):
            answers = [pool.submit(call, server, body) for body in (whole, whole[: len(whole) // 2], whole, whole)]
            eventually(lambda: in_progress(server) == 4)
        first, half, *rest = (answer.result() for answer in answers)
    assert half.status == 400 and "incomplete" in half.json["error"]
    assert [each.json for each in (first, *rest)] == close_to([solo] * 3)


def test_a_sideways_photo_is_read_upright(image_classifier):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = saved(PHOTO.rotate(90, expand=True), exif=exif)
    assert call(image_classifier, sideways).json == close_to(call(image_classifier, saved(PHOTO)).json)


def test_black_text_on_a_transparent_png_is_read_as_on_white(image_classifier):
    pages = Image.new("RGBA", (200, 80), (0, 0, 0, 0)), Image.new("RGB", (200, 80), "white")
    for page in pages:
        pen = ImageDraw.Draw(page)
        pen.fontmode = "1"
        pen.text((10, 20), "TOTAL 84", "black", font_size=32)
    clear, white = (call(image_classifier, saved(page)).json for page in pages)
    assert clear == close_to(white)


@pytest.mark.parametrize("place", [str(MEDIA / "text-total.jpg"), "http://127.0.0.1:9/a.jpg", "file:///a.wav"])
def test_a_path_or_a_url_is_never_opened(image_classifier, transcriber, place):
    for server in (image_classifier, transcriber):
        answer = call(server, {"inputs": place})
        assert answer.status == 400 and "never opened" in answer.json["error"]


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "BMP", "TIFF", "GIF", "16-bit", "CMYK"])
def test_every_lossless_form_gives_the_same_pixels(kind):
    grey = ImageOps.grayscale(PHOTO)
    if kind == "16-bit":
        data = saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))
    else:
        data = saved(grey.convert("CMYK"), "TIFF") if kind == "CMYK" else saved(grey, kind, lossless=True)
    assert read_image(data, "it").tobytes() == grey.convert("RGB").tobytes()


def test_too_many_pixels_are_refused_from_the_header(image_classifier):
    header = b"IHDR" + struct.pack(">IIBBBBB", 9000, 9000, 8, 2, 0, 0, 0)
    data = saved(PHOTO)
    answer = call(image_classifier, data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    assert (answer.status, answer.json) == (413, {"error": "inputs has more than 64 million pixels"})
    assert "200 times" in call(image_classifier, saved(Image.new("RGB", (1, 5000)))).json["error"]


def test_files_in_a_form_are_inputs_and_its_fields_parameters(image_classifier):
    photos = [saved(PHOTO), saved(drawing(50, 60, 1))]
    wanted = call(image_classifier, {"inputs": list(map(encoded, photos)), "parameters": {"top_k": 2}}).json
    body, headers = form({"top_k": "2"}, [("a.png", photos[0]), ("b", photos[1])])
    assert call(image_classifier, body, headers=headers).json == close_to(wanted)
    assert "closing boundary" in call(image_classifier, body[:-200], headers=headers).json["error"]


def test_a_table_in_a_form_gives_a_result_for_each_row(classifier):
    body, headers = form({}, [("reviews.CSV", b"id,inputs\n1,Lovely\n2,Awful\n")])
    assert [each["label"] for each in call(classifier, body, headers=headers).json] == ["POSITIVE", "NEGATIVE"]
    assert call(classifier, saved(PHOTO), headers={"Content-Type": "image/png"}).status == 415


@pytest.mark.parametrize(
    "kind",
    ["audio/mp3", "audio/mp4", "audio/AMR-WB+", "application/octet-stream", "application/x-www-form-urlencoded", None],
)
def test_a_recording_is_sniffed_whatever_its_type_says(transcriber, kind):
    assert call(transcriber, FLAC, headers={"Content-Type": kind} if kind else {}).json == {"text": MEETING}


def test_an_m4a_with_its_index_at_the_end_and_a_browsers_webm_are_heard_as_the_wav(transcriber):
    sound = samples("meeting.flac")
    long = np.concatenate([samples("station.mp3"), np.zeros(32 * 16000, np.float32), sound])
    m4a = recoded(long, "ipod", "aac", 44100, "stereo")
    assert m4a.index(b"moov") > m4a.index(b"mdat")
    assert call(transcriber, m4a).json == call(transcriber, wav(samples(m4a))).json
    assert call(transcriber, m4a).json["text"].endswith("Thank you for waiting." + MEETING)
    webm = recoded(sound, "webm", "libopus", live=True)
    assert call(transcriber, webm, headers={"Content-Type": "audio/webm;codecs=opus"}).json == {"text": MEETING}


def test_base64_needs_no_parameters_and_may_be_a_list_or_a_data_uri(transcriber):
    assert call(transcriber, {"inputs": encoded(FLAC)}).json == {"text": MEETING}
    clips = [f"data:audio/flac;base64,{encoded(FLAC)}", base64.encodebytes(FLAC).decode()]
    assert call(transcriber, {"inputs": clips}).json == [{"text": MEETING}] * 2


@pytest.mark.parametrize(
    "data",
    [
        saved(PHOTO),
        wav(np.zeros(0)),
        b"ffconcat version 1.0\nfile welcome.wav\n",
        b"#EXTM3U\n#EXTINF:1,\nwelcome.wav\n",
    ],
    ids=["photo", "empty", "script", "playlist"],
)
def test_what_is_no_recording_is_refused(transcriber, data):
    assert call(transcriber, data, headers={"Content-Type": "audio/wav"}).status == 400


def test_a_recording_past_the_limit_is_refused_from_its_header(transcriber):
    answer = call(transcriber, wav(np.zeros(13 * 3600 * 10), rate=10))
    assert (answer.status, answer.json) == (413, {"error": "inputs is longer than 12 hours"})


@given(st.binary(), st.sampled_from([base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes]), st.booleans())
def test_base64_is_read_in_each_of_its_forms(data, encode, padded):
    assert file_bytes(encode(data).decode().rstrip("" if padded else "=\n"), "it") == data


@pytest.mark.parametrize("read", [read_image, lambda *given: list(audio.read_audio(*given, 16000))])
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused_as_the_callers_mistake(read, data):
    small = drawing(16, 16)
    files = [saved(small, kind) for kind in ("PNG", "JPEG", "GIF", "TIFF", "WEBP", "BMP")] + [
        FLAC[:9000],
        wav(np.ones(99)),
    ]
    file = bytearray(data.draw(st.sampled_from(files)))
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
