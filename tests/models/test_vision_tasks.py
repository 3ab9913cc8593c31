"""Each task that reads an image gives the reference library's answers."""

import av
import numpy as np
import pytest
from PIL import Image
from transformers import pipeline

from tests.helpers.files import drawing, encoded, opened, video
from tests.helpers.old_answers import old_answers
from tests.support import DETR, RESNET, Loaded, as_json, assert_answers, close_to, refusal
from tiffin.messages import Request

IMAGES = [drawing(64, 48, 1), drawing(30, 90, 2), drawing(64, 48, 3)]
WORDS = [["Total", [10, 10, 90, 30]], ["84", [100, 10, 140, 30]], ["due", [10, 50, 60, 70]], ["May", [70, 50, 99, 70]]]


def sent(value):
    if isinstance(value, dict):
        return {key: sent(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(sent, value))
    return encoded(value) if isinstance(value, Image.Image) else value


def compare(name, task, cases, sharing, **options):
    reference = pipeline(task, name, device="cpu", dtype="float32")
    wanted = [reference(**x, **own) if isinstance(x, dict) else reference(x, **own) for x, own in cases]
    model = Loaded(name, **options)
    assert model.info["task"] == task
    assert_answers(model, sent(cases), sent(wanted), sharing=sharing)
    return model


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        ("resnet", "onnx"),
        pytest.param(RESNET, "onnx", marks=pytest.mark.slow),
        pytest.param("timm/resnet18.a1_in1k", "onnx", marks=pytest.mark.slow),
        ("timm/resnet18.a1_in1k", "torch"),
        pytest.param("google/vit-base-patch16-224", "numba", marks=pytest.mark.slow),
    ],
)
def test_classification(tiny, name, engine):
    """Users get our engine or ONNX Runtime by default, and torch when neither can serve."""
    cases = [(IMAGES[0], {}), (IMAGES[1:], {"top_k": 2}), (IMAGES[1], {"function_to_apply": "none"})]
    folder, asked = name if "/" in name else tiny(name), "torch" if engine == "torch" else "auto"
    assert compare(folder, "image-classification", cases, "equal", tiffin_engine=asked).info["engine"] == engine


@pytest.mark.slow
def test_features():
    cases = [(IMAGES[0], {}), (IMAGES, {"pool": True})]
    assert compare("facebook/dinov2-small", "image-feature-extraction", cases, "equal").info["engine"] == "numba"


@pytest.mark.slow
def test_siglip():
    cases = [(IMAGES[0], {"candidate_labels": ["cat", "a drawing"]}), (IMAGES[1:], {"candidate_labels": ["squares"]})]
    model = compare("google/siglip-base-patch16-224", "zero-shot-image-classification", cases, "any")
    assert model.info["engine"] == "numba"


def test_zero_shot_classification(tiny):
    cases = [
        (IMAGES[0], {"candidate_labels": ["cat", "a long dog"]}),
        (IMAGES[1:], {"candidate_labels": ["x", "y", "z"], "hypothesis_template": "{}!"}),
    ]
    model = compare(tiny("clip"), "zero-shot-image-classification", cases, "any")
    assert model.info["engine"] == "numba"
    assert {x["label"] for x in model.ask(sent(IMAGES[0]), candidate_labels='["a, b", "c"]')} == {"a, b", "c"}
    assert "the model's limit is 77" in refusal(model, sent(IMAGES[0]), candidate_labels=["long " * 30])


@pytest.mark.slow
def test_detection_batches_only_equal_shapes():
    photos = [drawing(640, 480, 4), drawing(300, 900, 5), drawing(640, 480, 6)]
    reference, model = pipeline("object-detection", DETR, device="cpu"), Loaded(DETR)
    replies = model.replies([Request(encoded(photo), {"threshold": 0.02}) for photo in photos])
    assert [reply.batch_size for reply in replies] == [2, 1, 2]
    for photo, reply in zip(photos, replies, strict=True):
        wanted = reference(photo, threshold=0.02)
        boxes = [{**each, "box": pytest.approx(each["box"], abs=1)} for each in wanted]  # Boxes are in whole pixels.
        assert wanted and as_json(reply) == close_to(boxes)


def test_zero_shot_detection(tiny):
    cases = [
        (IMAGES[0], {"candidate_labels": ["cat", "tall tree"], "top_k": 3}),
        (IMAGES[1], {"candidate_labels": ["ox"]}),
    ]
    compare(tiny("owlvit"), "zero-shot-object-detection", cases, "any")


def test_segmentation(tiny):
    model = compare(tiny("segformer"), "image-segmentation", [(IMAGES[0], {}), (IMAGES[1:], {})], "equal")
    assert "panoptic" in refusal(model, sent(IMAGES[0]), subtask="panoptic")


def test_depth(tiny):
    def read(reply):
        return {**as_json(reply), "depth": np.asarray(opened(as_json(reply)["depth"]), float).tolist()}

    results = map(pipeline("depth-estimation", tiny("dpt"), device="cpu"), IMAGES)
    # The picture's levels are rounded.
    wanted = [{**x, "depth": [pytest.approx(row, abs=1) for row in np.asarray(x["depth"]).tolist()]} for x in results]
    assert_answers(Loaded(tiny("dpt")), [(sent(image), {}) for image in IMAGES], wanted, sharing="equal", read=read)


@pytest.mark.slow
def test_captions(tiny):
    short = {"max_new_tokens": 6, "generate_kwargs": {"num_beams": 1}}
    cases = [(IMAGES[0], short), (IMAGES[1:], short), (IMAGES[1], {**short, "prompt": "a photo"})]
    wanted = old_answers("image-to-text", tiny("blip_captions"), cases)
    assert_answers(Loaded(tiny("blip_captions")), sent(cases), wanted, sharing="equal")


@pytest.mark.parametrize(("name", "parameters"), [("vilt", {"top_k": 3}), ("blip_answers", {"max_new_tokens": 5})])
@pytest.mark.slow
def test_visual_questions(tiny, name, parameters):
    questions = ["What is it?", "Why?", "Who is in it?", "What is it?"]
    cases = [({"image": x, "question": q}, parameters) for x, q in zip([*IMAGES, IMAGES[1]], questions, strict=True)]
    own = {"max_new_tokens": 5} if name == "blip_answers" else {}  # Its pipeline takes these only when it is made.
    wanted = old_answers("visual-question-answering", tiny(name), cases, **own)
    assert_answers(Loaded(tiny(name)), sent(cases), wanted, sharing="any" if name == "vilt" else "equal")


def test_document_questions(tiny):
    cases = [
        ({"image": IMAGES[0], "question": "Total?", "word_boxes": WORDS}, {}),
        ({"image": IMAGES[1], "question": "When is it due?", "word_boxes": WORDS * 20}, {"top_k": 2}),
    ]
    model = compare(tiny("layoutlm"), "document-question-answering", cases, "any")
    assert "send word_boxes" in refusal(model, {"image": sent(IMAGES[0]), "question": "Total?"})


@pytest.mark.parametrize(
    ("name", "inputs", "cause"),
    [
        ("dpt", Image.new("RGB", (1, 1)), "at least 16 pixels"),
        ("swin2sr", Image.new("RGB", (3, 5)), "at least 16 pixels"),
        ("layoutlm", {"image": None, "question": "?", "word_boxes": [["a", [30, 40, 3, 4]]]}, "left, top, right"),
    ],
)
def test_what_would_break_the_model_is_refused(loaded, tiny, name, inputs, cause):
    assert cause in refusal(loaded(tiny(name)), sent(inputs))


def test_an_image_that_the_processor_blows_up_is_refused(tiny):
    model = Loaded(tiny("clip"))
    model.handler.pipeline.image_processor.do_center_crop = False
    model.handler.pipeline.image_processor.size = {"shortest_edge": 224}
    assert "less narrow" in refusal(model, sent(Image.new("RGB", (4, 400))), candidate_labels='["a, b", "c"]')


def chat(text, *images):
    return [
        {"role": "user", "content": [*({"type": "image", "image": x} for x in images), {"type": "text", "text": text}]}
    ]


def test_chat_about_images(tiny):
    short = {"max_new_tokens": 6}
    cases = [
        ({"images": IMAGES[0], "text": "<image> This is"}, short),
        ({"text": chat("Tell me all about it.", IMAGES[1])}, short),
        ({"text": chat("Alike?", *IMAGES[:2])}, {**short, "return_full_text": False}),
        ({"text": chat("Hello")}, short),
    ]
    model = compare(tiny("llava"), "image-text-to-text", cases, "any")
    for part in ({"type": "image", "url": "http://127.0.0.1:9/a.png"}, {"type": "image", "path": __file__}):
        assert "never opened" in refusal(model, [{"role": "user", "content": [part]}])
    assert "allowed: text" in refusal(model, [{"role": "user", "content": [{"type": "video", "path": __file__}]}])


@pytest.mark.slow
def test_chat_about_images_with_a_trained_model():
    short = {"max_new_tokens": 8, "return_full_text": False}
    red, blue = (Image.new("RGB", (512, 128), colour) for colour in ("red", "blue"))
    cases = [({"text": chat("What colour is this?", red)}, short), ({"text": chat("Name the colour.", blue)}, short)]
    compare("HuggingFaceTB/SmolVLM-256M-Instruct", "image-text-to-text", cases, "any")


@pytest.mark.slow
def test_upscaling(tiny):
    results = old_answers("image-to-image", tiny("swin2sr"), [(image, {}) for image in IMAGES])
    wanted = [np.asarray(image, float) for image in results]

    def read(reply):
        return np.asarray(opened(as_json(reply))).tolist()

    assert_answers(Loaded(tiny("swin2sr")), [(sent(image), {}) for image in IMAGES], wanted, 1, "equal", read)


def test_a_task_without_a_handler_of_ours_is_batched_too(tiny, tmp_path):
    reference, wanted, cases = pipeline("video-classification", tiny("videomae"), device="cpu"), [], []
    for seed in range(3):
        clip = tmp_path / f"{seed}.mp4"
        clip.write_bytes(video([drawing(64, 48 + 16 * seed, seed + frame) for frame in range(8)]))
        wanted.append(reference(np.stack([x.to_ndarray(format="rgb24") for x in av.open(clip).decode()]), top_k=2))
        cases.append((encoded(clip.read_bytes()), {"top_k": 2}))
    model = Loaded(tiny("videomae"))
    assert_answers(model, cases, wanted, sharing="equal")
    assert "never opened" in refusal(model, str(clip))
