"""huggingface_hub's InferenceClient works for every task that it and we share."""

from contextlib import ExitStack

import pytest
from huggingface_hub import InferenceClient

from tests.helpers.files import MEDIA, drawing, samples, saved
from tests.helpers.in_process import front
from tests.helpers.language import Reference
from tests.helpers.servers import call
from tests.support import DETR, GPT2, MINILM, NER, SQUAD, SST2, T5, WHISPER

PHOTO = saved(drawing(64, 48))


@pytest.fixture
def client(loaded):
    with ExitStack() as servers:
        yield lambda *model, **settings: InferenceClient(servers.enter_context(front(loaded(*model, **settings))).url)


@pytest.mark.slow
def test_text(client, tiny):
    (entity,) = client(NER).token_classification("We saw New York.")
    assert (entity.entity_group, entity.word) == ("LOC", "New York")
    assert client(SQUAD).question_answering("Who sang?", "Ana sang.").answer == "Ana"
    assert client("distilbert/distilbert-base-uncased").fill_mask("The sky is [MASK].")[0].token_str == "blue"
    assert client(MINILM, "feature-extraction").feature_extraction("tea").shape == (3, 384)
    labels = client(tiny("bart_nli"), "zero-shot-classification").zero_shot_classification("a", ["x", "y"])
    assert sorted(each.label for each in labels) == ["x", "y"]
    assert client(tiny("tapas")).table_question_answering({"A": ["x"]}, "What?").aggregator


@pytest.mark.slow
def test_generated_text(client):
    translator = client(T5, "translation_en_to_fr")
    assert translator.translation("Good morning.", src_lang="en", tgt_lang="de").translation_text == "Guten Morgen."
    options = {"generate_parameters": {"max_new_tokens": 3}, "truncation": "longest_first"}
    assert 0 < len(client(T5, "summarization").summarization("It rained all day.", **options).summary_text.split()) <= 3
    assert client(GPT2).text_generation("New York", max_new_tokens=2, do_sample=False) == Reference(GPT2).text(
        "New York", 2
    )


@pytest.mark.slow
def test_sound(client, tiny):
    file = MEDIA / "welcome.wav"
    for audio in (file, file.read_bytes()):
        assert "new office" in client(WHISPER).automatic_speech_recognition(audio).text
    assert len(client(tiny("sound_classifier")).audio_classification(file, top_k=2)) == 2
    assert len(samples(client(tiny("vits")).text_to_speech("hello", do_sample=False))) > 100


@pytest.mark.slow
def test_images(client, tiny):
    assert len(client(tiny("resnet")).image_classification(PHOTO)) == 5
    assert len(client(DETR).object_detection(PHOTO, threshold=0)) == 100
    segment = client(tiny("segformer")).image_segmentation(PHOTO)[0]
    assert (segment.score, segment.mask.size) == (1, (64, 48))
    assert len(client(tiny("clip")).zero_shot_image_classification(PHOTO, ["x", "y"])) == 2
    assert client(tiny("blip_captions")).image_to_text(PHOTO).generated_text
    assert len(client(tiny("vilt")).visual_question_answering(PHOTO, "What?", top_k=2)) == 2
    boxes = [["Total", [1, 1, 9, 9]]]
    assert client(tiny("layoutlm")).document_question_answering(PHOTO, "What?", word_boxes=boxes)[0].answer == "Total"


def test_drawing(client, tiny):
    folder, few = tiny("stable_diffusion"), {"num_inference_steps": 2}
    assert client(folder).text_to_image("a cat", width=40, height=24, seed=1, **few).size == (40, 24)
    size = {"width": 32, "height": 16}
    assert client(folder, "image-to-image").image_to_image(PHOTO, "a cat", target_size=size, **few).size == (32, 16)
    assert client(tiny("swin2sr")).image_to_image(PHOTO).width >= 128


def test_the_variables_give_the_same_shapes_to_any_caller(loaded):
    settings = {"api_inference_compat": True, "default_top_k": 1, "default_content_type": "text/plain"}
    with front(loaded(SST2, **settings)) as server:
        assert [[each["label"] for each in row] for row in call(server, {"inputs": "Lovely"}).json] == [["POSITIVE"]]
        assert [each["label"] for each in call(server, b"Lovely\nAwful").json[0]] == ["POSITIVE", "NEGATIVE"]


def test_default_accept_applies_where_accept_has_no_wish(loaded, tiny):
    with front(loaded(tiny("vits"), default_accept="audio/flac")) as server:
        assert call(server, {"inputs": "hello"}, headers={"Accept": "*/*"}).body.startswith(b"fLaC")
        assert call(server, {"inputs": "hello"}, headers={"Accept": "application/json"}).json["sampling_rate"] == 16000
        assert call(server, {"inputs": ["a", "b"]}).status == 406
