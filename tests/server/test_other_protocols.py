"""A real server answers OpenAI's transcription routes and TEI's routes."""

import re

import openai
import pytest
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer

from tests.helpers.files import MEDIA, samples
from tests.helpers.openai_client import client_of, transcribe
from tests.helpers.servers import call
from tests.support import MINILM, close_to

STATION = "The train will leave the station in 10 minutes. Thank you for waiting."


def test_transcripts_as_text(transcriber):
    assert transcribe(transcriber, language="en", temperature=0).text == STATION
    assert transcribe(transcriber, response_format="text").strip() == STATION
    assert transcribe(transcriber, prompt="the train will leave").text.endswith("for waiting.")
    assert "time" in client_of(transcriber).audio.translations.create(model="x", file=MEDIA / "german.mp3").text
    with pytest.raises(openai.BadRequestError, match="response_format"):
        transcribe(transcriber, response_format="xml")


def test_hints_for_a_transcript(transcriber):
    def text(**options):
        return transcribe(transcriber, "german.mp3", **options).text

    assert text(languages=["fr"], chunking_strategy="auto") == text(language="fr") != text()
    hinted = text(keywords=["ZEIT", "KEINE"], chunking_strategy={"type": "server_vad"})
    assert hinted == text(prompt="ZEIT, KEINE") != text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"include": ["logprobs"]}, "no log probabilities"),
        ({"known_speaker_names": ["Ana"]}, "speakers are not told apart"),
        ({"chunking_strategy": {"type": "server_vad", "threshold": 0.9}}, "has no settings"),
        ({"languages": ["de", "fr"]}, "may name one language"),
    ],
)
def test_what_a_transcript_cannot_have_is_refused(transcriber, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        transcribe(transcriber, **options)


@pytest.mark.parametrize(("kind", "point"), [("srt", ","), ("vtt", r"\.")])
@pytest.mark.slow
def test_subtitles_run_to_the_end(transcriber, kind, point):
    text = transcribe(transcriber, "long.mp3", response_format=kind)
    assert text.startswith("1\n00:00:00,000 --> " if kind == "srt" else "WEBVTT\n\n00:00:00.000 --> ")
    seconds = [int(each) for each in re.findall(rf"00:00:(\d\d){point}\d{{3}}", text)]
    assert seconds == sorted(seconds) and 38 <= seconds[-1] <= 40 and text.endswith("good day.\n\n")


def test_a_verbose_transcript(transcriber):
    result = transcribe(transcriber, "german.mp3", response_format="verbose_json", timestamp_granularities=["word"])
    assert (result.language, result.duration) == ("german", pytest.approx(len(samples("german.mp3")) / 16000))
    assert (
        " ".join(word.word for word in result.words) == "".join(x.text for x in result.segments).strip() == result.text
    )
    assert "keine Zeit" in result.text
    assert all(-1 < each.avg_logprob < 0 < each.no_speech_prob < 0.5 for each in result.segments)
    assert all(0 <= each.start <= each.end <= result.duration for each in [*result.words, *result.segments])


def test_tei_embeds_and_tokenizes(embedder):
    wanted = SentenceTransformer(MINILM, device="cpu").encode(["tea"])
    assert call(embedder, {"inputs": "tea", "truncation_direction": "Right"}, "/embed").json == close_to(wanted)
    (tokens,) = call(embedder, {"inputs": "Café tea"}, "/tokenize").json
    assert [each["id"] for each in tokens] == AutoTokenizer.from_pretrained(MINILM).encode("Café tea")
    spans = [("[CLS]", None, None), ("Café", 0, 5), ("tea", 6, 9), ("[SEP]", None, None)]
    assert [(each["text"], each["start"], each["stop"]) for each in tokens] == spans


def test_a_route_for_another_task_says_so(transcriber):
    answer = call(transcriber, {"prompt": "a cat"}, "/v1/images/generations")
    assert answer.status == 400 and "HF_TASK=text-to-image" in answer.json["error"]["message"]
