"""OpenAI's audio and image routes with its own SDK, /v1/rerank, and TEI's routes."""

import re

import openai
import pytest
from sentence_transformers import CrossEncoder
from torch.nn import Sigmoid
from transformers import AutoTokenizer

from tests.files import MEDIA, opened, samples
from tests.in_process import front
from tests.support import MARCO, MINILM, WAV2VEC2, call, close_to

STATION = "The train will leave the station in 10 minutes. Thank you for waiting."


def sdk(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)


def transcribe(server, name="station.mp3", **options):
    return sdk(server).audio.transcriptions.create(model="whisper-1", file=MEDIA / name, **options)


def test_transcripts_as_text(transcriber):
    assert transcribe(transcriber, language="en", temperature=0).text == STATION
    assert transcribe(transcriber, response_format="text").strip() == STATION
    assert transcribe(transcriber, prompt="the train will leave").text.endswith("for waiting.")
    assert "time" in sdk(transcriber).audio.translations.create(model="x", file=MEDIA / "german.mp3").text
    with pytest.raises(openai.BadRequestError, match="response_format"):
        transcribe(transcriber, response_format="xml")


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
    assert all(-1 < each.avg_logprob < 0 < each.no_speech_prob < 0.5 for each in result.segments)
    assert all(0 <= each.start <= each.end <= result.duration for each in [*result.words, *result.segments])


def test_subtitles_from_a_ctc_model(loaded):
    with front(loaded(WAV2VEC2)) as server:
        assert "PLEASE SEND ME" in transcribe(server, "meeting.flac", response_format="srt", language="en")


def test_speech(loaded, tiny):
    with front(loaded(tiny("vits"))) as server:

        def speak(**options):
            return sdk(server).audio.speech.create(model="tts-1", voice="alloy", input="good morning " * 20, **options)

        assert speak().response.headers["content-type"] == "audio/mpeg"
        length = len(samples(speak(response_format="wav").content))
        assert len(samples(speak(response_format="flac", speed=2).content)) == pytest.approx(length / 2, rel=0.1)
        assert len(speak(response_format="pcm").content) == pytest.approx(length * 2 * 24000 / 16000, rel=0.01)


def test_images(loaded, tiny):
    model = loaded(tiny("stable_diffusion"), default_num_inference_steps=3, default_guidance_scale=2)
    with front(model) as server:
        first, second = sdk(server).images.generate(prompt="a cat", n=2, size="40x24", extra_body={"seed": 5}).data
        assert first.b64_json != second.b64_json
        assert opened(first.b64_json).getpixel((9, 9)) == pytest.approx(
            opened(model.ask("a cat", seed=5, width=40, height=24)).getpixel((9, 9)), abs=1
        )
        (linked,) = sdk(server).images.generate(prompt="a cat", response_format="url", output_format="jpeg").data
        assert opened(linked.url.removeprefix("data:image/jpeg;base64,")).format == "JPEG"


def test_reranking(loaded):
    query, texts = "What do pandas eat?", ["It opened in 1932.", "Pandas eat bamboo.", "Bears eat fish."]
    scores = CrossEncoder(MARCO, device="cpu").predict([(query, x) for x in texts], activation_fn=Sigmoid()).tolist()
    order = sorted(range(3), key=lambda at: -scores[at])
    with front(loaded(MARCO)) as server:
        tei = call(server, {"query": query, "texts": texts, "return_text": True}, "/rerank").json
        assert tei == close_to([{"index": at, "score": scores[at], "text": texts[at]} for at in order])
        body = {"model": "any", "query": query, "documents": [*texts[:2], {"text": texts[2]}], "top_n": 1}
        best = {"index": 1, "relevance_score": scores[1], "document": {"text": texts[1]}}
        assert call(server, body, "/v1/rerank").json["results"] == close_to([best])
        assert call(server, {"query": query}, "/rerank").json["error_type"] == "Validation"


def test_scoring_cuts_a_long_pair_only_when_asked_to(loaded):
    body = {"text_1": "What do pandas eat?", "text_2": "Pandas eat bamboo. " * 300}
    (score,) = CrossEncoder(MARCO, device="cpu").predict([tuple(body.values())], activation_fn=Sigmoid()).tolist()
    with front(loaded(MARCO)) as server:
        refused, cut = call(server, body, "/v1/score"), call(server, {**body, "truncate": True}, "/v1/score")
    assert refused.status == 400 and "512" in refused.json["error"]["message"]
    assert (cut.json["data"][0]["score"], cut.headers["X-Truncated"]) == (close_to(score), "1")


def test_tei_embeds_and_tokenizes(embedder):
    wanted = call(embedder, {"inputs": ["tea"]}).json["embeddings"]
    assert call(embedder, {"inputs": "tea", "truncation_direction": "Right"}, "/embed").json == close_to(wanted)
    (tokens,) = call(embedder, {"inputs": "Café tea"}, "/tokenize").json
    assert [each["id"] for each in tokens] == AutoTokenizer.from_pretrained(MINILM).encode("Café tea")
    spans = [("[CLS]", None, None), ("Café", 0, 5), ("tea", 6, 9), ("[SEP]", None, None)]
    assert [(each["text"], each["start"], each["stop"]) for each in tokens] == spans


def test_a_route_for_another_task_says_so(transcriber):
    answer = call(transcriber, {"prompt": "a cat"}, "/v1/images/generations")
    assert answer.status == 400 and "HF_TASK=text-to-image" in answer.json["error"]["message"]
