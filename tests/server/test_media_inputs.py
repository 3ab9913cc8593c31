"""Real servers get images and recordings as people send them."""

import base64
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageDraw
from transformers import pipeline

from tests.helpers.files import MEDIA, drawing, encoded, form, recoded, samples, saved, wav
from tests.helpers.servers import call, frozen, get, in_progress
from tests.support import close_to, eventually

PHOTO = drawing(320, 200)
MEETING = " Please send me the report before the meeting."
FLAC = (MEDIA / "meeting.flac").read_bytes()


def test_an_image_classifier_gives_the_librarys_answer_on_onnx_runtime(image_classifier, tiny):
    wanted = pipeline("image-classification", tiny("resnet"), device="cpu")(PHOTO)
    assert call(image_classifier, saved(PHOTO)).json == close_to(wanted)
    assert get(image_classifier, "/info").json["engine"] == "onnx"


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
    upright = close_to(call(image_classifier, saved(PHOTO)).json)
    assert call(image_classifier, sideways).json == upright
    assert call(image_classifier, saved(PHOTO.rotate(90, expand=True))).json != upright


def test_black_text_on_a_transparent_png_is_read_as_on_white(image_classifier):
    pages = Image.new("RGBA", (200, 80), (0, 0, 0, 0)), Image.new("RGB", (200, 80), "white")
    for page in pages:
        pen = ImageDraw.Draw(page)
        pen.fontmode = "1"
        pen.text((10, 20), "TOTAL 84", "black", font_size=32)
    clear, white = (call(image_classifier, saved(page)).json for page in pages)
    assert clear == close_to(white)
    assert call(image_classifier, saved(Image.new("RGB", (200, 80), "white"))).json != close_to(white)


@pytest.mark.parametrize("place", [str(MEDIA / "text-total.jpg"), "http://127.0.0.1:9/a.jpg", "file:///a.wav"])
def test_a_path_or_a_url_is_never_opened(image_classifier, transcriber, place):
    for server in (image_classifier, transcriber):
        answer = call(server, {"inputs": place})
        assert answer.status == 400 and "never opened" in answer.json["error"]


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
