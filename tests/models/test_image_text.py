"""CLIP and SigLIP embed images and texts as sentence-transformers does, whatever else is in the batch."""

import base64
import functools
import io

import numpy as np
import pytest
from PIL import Image
from sentence_transformers import SentenceTransformer

from tests.helpers import sentence_models
from tests.helpers.in_process import front
from tests.helpers.servers import call
from tests.support import MINILM, TEXTS, Loaded, as_json, close_to, refusal
from tiffin import samples
from tiffin.media.images import image_base64, image_bytes
from tiffin.messages import Blob, Request

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 255, (40, 70, 3), np.uint8))
CLOCK = Image.open(io.BytesIO(samples.FILES["image"].path.read_bytes())).convert("RGB")
MIXED = [TEXTS[0], NOISE, CLOCK, *TEXTS[1:]]


def sent(value):
    return value if isinstance(value, str) else f"data:image/png;base64,{image_base64(value)}"


def embedded(folder, inputs, **options):
    """SigLIP is trained on texts of full length, and the library pads to that only when it is told to."""
    reference = SentenceTransformer(folder, device="cpu")
    if "siglip" in reference[0].config.model_type:
        options["processing_kwargs"] = {"text": {"padding": "max_length"}}
    return [reference.encode(each, **options) for each in inputs]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return functools.cache(lambda name: sentence_models.build(name, tmp_path_factory.mktemp(name)))


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        *((name, "numba") for name in ("clip", "siglip", "saved_clip", "clip_in_a_subfolder")),
        ("siglip2", "torch"),
        *(pytest.param(name, "triton", marks=pytest.mark.slow) for name in ("clip", "siglip")),
        pytest.param("google/siglip-base-patch16-224", "numba", marks=pytest.mark.slow),
    ],
)
def test_one_list_of_images_and_texts(built, name, engine):
    folder = name if "/" in name else built(name)
    model = Loaded(folder, "sentence-embeddings", tiffin_engine="auto" if engine == "numba" else engine)
    assert model.info["engine"] == engine, model.info["engine_reason"]
    wanted = embedded(model.info["model_dir"], MIXED)
    assert model.ask(list(map(sent, MIXED))) == close_to({"embeddings": wanted})
    assert max(each.items for each in model.passes) > 1
    assert [model.ask(sent(each))["embeddings"] for each in MIXED[:2]] == close_to(wanted[:2])


def test_a_plain_folder_classifies_and_embeds_with_no_setting(built):
    model, labels = Loaded(built("clip")), {"candidate_labels": ["cat", "dog"]}
    wanted = embedded(built("clip"), MIXED[:3], normalize_embeddings=True)
    assert (model.info["task"], model.info["engine"]) == ("zero-shot-image-classification", "numba")
    with front(model) as server:
        answer = call(server, {"input": list(map(sent, MIXED[:3]))}, "/v1/embeddings").json
        assert [each["embedding"] for each in answer["data"]] == close_to(wanted)
        assert call(server, {"inputs": sent(NOISE)}, "/embed").json == close_to(wanted[1:2])
        parts = [{"type": "text", "text": MIXED[0]}, {"type": "image_url", "image_url": {"url": sent(NOISE)}}]
        mixed = call(server, {"inputs": [{"content": [each]} for each in parts]}, "/v2/embed").json
        images = call(server, {"images": [sent(CLOCK)], "input_type": "image"}, "/v2/embed").json
        assert mixed["embeddings"]["float"] + images["embeddings"]["float"] == close_to(wanted)
        assert "must be a data: URI" in call(server, {"images": ["clock.png"]}, "/v2/embed").json["message"]
        raw = call(server, image_bytes(NOISE, "image/png"), "/?normalize=true", {"Content-Type": "image/png"})
        assert raw.json == close_to({"embeddings": wanted[1]})
    alone = model.ask(sent(NOISE), **labels)
    requests = [Request(sent(NOISE), labels), Request(image_base64(NOISE), {"normalize": True})]
    assert list(map(as_json, model.replies(requests))) == close_to([alone, {"embeddings": wanted[1]}])
    assert "candidate_labels" in refusal(Loaded(built("clip"), "zero-shot-image-classification"), sent(NOISE))


def test_a_damaged_image_is_named_and_fails_no_other_request(built):
    model, half = Loaded(built("saved_clip")), image_bytes(NOISE, "image/png")[:4000]
    damaged = f"data:image/png;base64,{base64.b64encode(half).decode()}"
    bad, good = model.replies(
        [Request(["tea", sent(NOISE), damaged]), Request([Blob(image_bytes(NOISE, "image/png"))])]
    )
    assert "input 2 is a damaged" in str(bad.error)
    assert as_json(good) == close_to({"embeddings": embedded(built("saved_clip"), [NOISE])})
    assert "input 0 is not base64" in refusal(model, "photo.jpg", modality="image")
    assert "input 1: it has" in refusal(model, [sent(NOISE), TEXTS[-1]], truncation=False)


def test_a_text_that_names_a_file_is_only_a_text(built, tmp_path):
    NOISE.save(path := tmp_path / "photo.png")
    wanted = embedded(built("saved_clip"), [{"text": str(path)}])
    assert Loaded(built("saved_clip")).ask([str(path)]) == close_to({"embeddings": wanted})


def test_a_text_model_refuses_images(loaded):
    for inputs, parameters in ((sent(NOISE), {}), (image_base64(NOISE), {"modality": "image"})):
        assert "only text can be embedded" in refusal(loaded(MINILM), inputs, **parameters)
