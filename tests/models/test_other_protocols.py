"""OpenAI's routes and the reranking routes are answered by a model in this process."""

import base64
import io

import pytest
from PIL import Image
from sentence_transformers import CrossEncoder
from tokenizers import Tokenizer, models, normalizers, processors
from torch.nn import Sigmoid
from transformers import PreTrainedTokenizerFast

from tests.helpers.files import opened, samples
from tests.helpers.in_process import front
from tests.helpers.language import llama_tokenizer, tiny_language_model
from tests.helpers.openai_client import client_of, complete, transcribe
from tests.helpers.servers import call
from tests.support import MARCO, WAV2VEC2, Loaded, close_to


def test_subtitles_from_a_ctc_model(loaded):
    with front(loaded(WAV2VEC2)) as server:
        assert "PLEASE SEND ME" in transcribe(server, "meeting.flac", response_format="srt", language="en")


def test_speech(loaded, tiny):
    with front(loaded(tiny("vits"))) as server:

        def speak(**options):
            return client_of(server).audio.speech.create(
                model="tts-1", voice="alloy", input="good morning " * 20, **options
            )

        assert speak(instructions="Speak calmly.").response.headers["content-type"] == "audio/mpeg"
        length = len(samples(speak(response_format="wav").content))
        assert len(samples(speak(response_format="flac", speed=2).content)) == pytest.approx(length / 2, rel=0.1)
        assert len(speak(response_format="pcm").content) == pytest.approx(length * 2 * 24000 / 16000, rel=0.01)


def test_images(loaded, tiny):
    model = loaded(tiny("stable_diffusion"), default_num_inference_steps=3, default_guidance_scale=2)
    with front(model) as server:
        first, second = (
            client_of(server).images.generate(prompt="a cat", n=2, size="40x24", extra_body={"seed": 5}).data
        )
        assert first.b64_json != second.b64_json
        assert opened(first.b64_json).getpixel((9, 9)) == pytest.approx(
            opened(model.ask("a cat", seed=5, width=40, height=24)).getpixel((9, 9)), abs=1
        )
        (linked,) = client_of(server).images.generate(prompt="a cat", response_format="url", output_format="jpeg").data
        assert opened(linked.url.removeprefix("data:image/jpeg;base64,")).format == "JPEG"

        def drawn(**options):
            hints = {"partial_images": 0, "safety_identifier": "me", "complexity": "low", "user": "me"}
            (image,) = client_of(server).images.generate(prompt="a", extra_body={"seed": 5}, **hints, **options).data
            return base64.b64decode(image.b64_json)

        whole = Image.open(io.BytesIO(drawn(output_compression=10)))
        for kind in ("jpeg", "webp"):
            whole.save(file := io.BytesIO(), kind, quality=20)
            assert drawn(output_format=kind, output_compression=20) == file.getvalue()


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


def test_offsets_with_a_tokenizer_that_adds_a_space(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "▁The", "▁tea", "▁is", "▁hot", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.decoder = llama_tokenizer().backend_tokenizer.decoder
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>")
    model = Loaded(tiny_language_model(tmp_path, "LlamaForCausalLM", tokenizer=tokenizer), tiffin_engine="torch")
    with front(model) as server:

        def offsets(prompt, generated):
            options = {"max_tokens": 2, "echo": True, "logprobs": 0, "logit_bias": {pieces.index(generated): 100}}
            (choice,) = complete(client_of(server), prompt, **options).choices
            return choice.text, choice.logprobs.text_offset

        assert offsets("The tea is hot", "▁hot") == ("The tea is hot hot hot", [0, 0, 3, 7, 10, 14, 18])
        assert offsets("é</s>tea is", "<s>") == ("é</s>tea is", [0, 0, 0, 1, 1, 5, 8, 11, 11])
        assert offsets("", "▁tea") == ("tea tea", [0, 0, 3])
