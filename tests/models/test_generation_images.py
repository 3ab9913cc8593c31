"""Vision-language models on the paged decoder give the tokens of transformers' `generate`."""

import base64
import functools
import io
import logging
from dataclasses import replace

import pytest
import torch
import transformers
from tiffin.handlers import vision_chat

from tests.helpers.completions import choices, completion, prompts
from tests.helpers.files import drawing
from tests.helpers.language import Reference
from tests.helpers.vision_language import VISION_LANGUAGE, tiny_vision_language_model
from tests.support import Loaded, as_json, close_to, refusal
from tiffin.engines.generation import tower
from tiffin.engines.model import ModelSource
from tiffin.errors import BadInput
from tiffin.messages import Request
from tiffin.runner import generation

pytestmark = pytest.mark.skipif(transformers.__version__.startswith("4."), reason="these take the general path there")

PHOTOS = [drawing(64, 48, 1), drawing(64, 48, 2), drawing(30, 90, 3)]
QUESTION = "What do you see in this picture?"


def chat(*parts):
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return [{"role": "user", "content": content}]


def sent(*parts):
    """Returns the same conversation as a caller sends it."""
    (message,) = chat(*parts)
    for part in message["content"]:
        if part["type"] == "image":
            part["image"].save(file := io.BytesIO(), "PNG")
            part["image"] = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return [message]


class Library:
    def __init__(self, folder):
        self.pipeline = transformers.pipeline("image-text-to-text", folder, device="cpu", dtype="float32")

    def generate(self, parts, count):
        """Returns the greedy tokens and their logprobs."""
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs, model = self.pipeline.processor.apply_chat_template(chat(*parts), **options), self.pipeline.model
        places = [getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video")]
        options = {"output_logits": True, "return_dict_in_generate": True, "suppress_tokens": [*filter(None, places)]}
        output = model.generate(**inputs, max_new_tokens=count, do_sample=False, **options)
        ids = output.sequences[0, inputs["input_ids"].shape[1] :]
        return ids.tolist(), torch.cat(output.logits).log_softmax(-1)[range(len(ids)), ids]


def asking(parts, count, **parameters):
    return completion(sent(*parts), count, do_sample=False, details=True, **parameters)


def assert_like_generate(model, folder, cases, count):
    library, got = Library(folder), choices(model, [asking(parts, count) for parts in cases])
    for parts, choice in zip(cases, got, strict=True):
        ids, logprobs = library.generate(parts, count)
        assert choice.ids == ids
        assert [token.logprob for token in choice.tokens] == close_to(logprobs, 2e-3)
    assert max(each.requests for each in model.passes) > 1
    return got


def quick(*chosen):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in chosen)) for name in VISION_LANGUAGE]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: tiny_vision_language_model(tmp_path_factory.mktemp(name), name, torch.bfloat16))


@pytest.fixture(scope="module")
def idefics3(folder_of):
    return Loaded(folder_of("idefics3"))


@pytest.fixture
def encoded_images(monkeypatch):
    seen, encode = [], tower._encode
    monkeypatch.setattr(tower, "_encode", lambda model, image: seen.append(image) or encode(model, image))
    return seen


CASES = [
    (PHOTOS[0], QUESTION),
    (PHOTOS[1], QUESTION),  # These two have the same tokens.
    ("Here is a longer start, before any image. ", PHOTOS[2], " and ", PHOTOS[0]),
    (QUESTION,),
]


@pytest.mark.parametrize("name", quick("idefics3", "gemma3", "qwen3_vl", "qwen3_5"))
def test_each_family_in_a_batch_and_from_the_prefix_cache(name, folder_of):
    model, path = Loaded(folder_of(name)), VISION_LANGUAGE[name][1]
    assert model.info["generation_path"] == path, model.info["engine_reason"]
    first = assert_like_generate(model, folder_of(name), CASES, 8)
    assert first[0].tokens != first[1].tokens
    for parts, earlier in zip(CASES, first, strict=True):
        (again,) = choices(model, [asking(parts, 8)])
        assert again.ids == earlier.ids and (again.cached_tokens >= 16) == (path != "general")


@pytest.mark.parametrize("name", [pytest.param("gemma3"), pytest.param("qwen3_5", marks=pytest.mark.slow)])
def test_on_torch_with_a_cache_that_preempts(name, folder_of):
    model = Loaded(folder_of(name), tiffin_engine="torch", tiffin_kv_cache_mb={"gemma3": 0.085, "qwen3_5": 0.14}[name])
    assert model.info["generation_path"] == "paged", model.info["engine_reason"]
    assert_like_generate(model, folder_of(name), [CASES[0], CASES[1], CASES[3]], 70)
    assert model.handler.engine.report().preemptions


@pytest.mark.slow
@pytest.mark.parametrize("name", ["idefics3", "gemma3", "qwen3_vl", "qwen3_5"])
def test_on_the_triton_engine(name, folder_of):
    pytest.importorskip("triton")
    model = Loaded(folder_of(name), tiffin_engine="triton", tiffin_max_batch_size=2)
    found = model.info["engine"], model.info["generation_path"]
    assert found == ("triton", VISION_LANGUAGE[name][1]), model.info["engine_reason"]
    assert_like_generate(model, folder_of(name), CASES[1:], 4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float16", "auto"])
@pytest.mark.parametrize("name", ["idefics3", "qwen3_5"])
def test_half_precision_passes_the_check_of_the_triton_engine(name, precision, folder_of, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(ModelSource, "may_halve", precision == "auto")
    model = Loaded(folder_of(name), tiffin_engine="triton", tiffin_precision=precision, tiffin_max_batch_size=1)
    assert model.info["engine"] == "triton", model.info["engine_reason"]
    (choice,), (_, logprobs) = choices(model, [asking(CASES[0], 1)]), Library(folder_of(name)).generate(CASES[0], 1)
    assert choice.tokens[0].logprob == close_to(logprobs[0], 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_the_text_model_alone(name, folder_of):
    model, (ids,) = Loaded(folder_of(name), "text-generation"), prompts(40)
    assert model.info["generation_path"] == VISION_LANGUAGE[name][1], model.info["engine_reason"]
    assert choices(model, [completion(ids, 8)])[0].ids == Reference(folder_of(name)).tokens(ids, 8)


def test_the_tower_runs_once_for_an_image_and_a_salt(idefics3, encoded_images):
    photo = drawing(64, 48, 4)
    choices(idefics3, [asking((photo, "One"), 1, n=2, temperature=1), asking((photo, "Two"), 1)])
    tiles = len(encoded_images)
    assert tiles == len({image.digest for image in encoded_images}) > 1
    (other,) = choices(idefics3, [asking((photo, "Three"), 1)])
    assert other.cached_tokens and len(encoded_images) == tiles
    (salted,) = choices(idefics3, [asking((photo, "Three"), 1, cache_salt="mine")])
    assert not salted.cached_tokens and len(encoded_images) == 2 * tiles


def test_a_stream_goes_on_between_the_layers_of_a_tower(idefics3, folder_of, encoded_images, monkeypatch):
    monkeypatch.setattr(tower, "_TURN_SECONDS", -1)
    parts, (work, replies) = (drawing(64, 48, 5), QUESTION), idefics3.work()
    work.submit(0, asking(parts, 3))
    work.submit(1, asking(("Hi",), 3, ignore_eos=True))
    for _ in range(3):
        work.step()
    assert list(replies) == [1] and len(encoded_images) == 1
    while work.delay() is not None:
        work.step()
    assert replies[0][0].result[0].ids == Library(folder_of("idefics3")).generate(parts, 3)[0]


def test_an_image_that_fails_the_tower_harms_only_its_own_request(idefics3, monkeypatch):
    encode, failures = tower._encode, [RuntimeError("spoilt")]

    def fail_once(*given):
        if failures:
            raise failures.pop()
        return encode(*given)

    monkeypatch.setattr(tower, "_encode", fail_once)
    spoilt, fine = idefics3.replies([asking((drawing(64, 48, seed), QUESTION), 2) for seed in (6, 7)])
    assert "RuntimeError" in str(spoilt.error) and fine.error is None
    assert idefics3.handler.engine.report().cache_used == 0


def test_the_toolkits_route_gives_the_pipelines_answers_from_the_engine(idefics3, folder_of, monkeypatch):
    pipeline = Library(folder_of("idefics3")).pipeline

    def wanted(parts, **options):
        return pipeline(text=chat(*parts), return_full_text=False, generate_kwargs=options)[0]["generated_text"]

    def texts(inputs, **options):
        return [each["generated_text"] for each in idefics3.ask(inputs, return_full_text=False, **options)]

    beams = {"max_new_tokens": 4, "num_beams": 2}
    assert texts(sent(*CASES[0]), **beams) == [wanted(CASES[0], **beams)]
    monkeypatch.setitem(idefics3.handler.batching.methods, "generate", None)
    for options in ({"max_new_tokens": 9, "repetition_penalty": 1.5}, {"max_length": 40, "max_new_tokens": None}):
        assert texts(sent("Hi"), **options) == [wanted(("Hi",), **options)]
    assert len(set(texts(sent(*CASES[0]), do_sample=True, num_return_sequences=3, max_new_tokens=6, seed=1))) == 3

    monkeypatch.setattr(generation, "_MAX_MEDIA_BYTES", 1)  # A list then opens one image at a time.
    listed = idefics3.ask([{"text": sent(*parts)} for parts in CASES], max_new_tokens=5, return_full_text=False)
    assert [each[0]["generated_text"] for each in listed] == [wanted(parts, max_new_tokens=5) for parts in CASES]
    assert max(each.items for each in idefics3.passes) == 1

    (replies,) = idefics3.all_replies([Request(sent(*CASES[0]), {"max_new_tokens": 5}, stream=True)])
    events = [as_json(reply) for reply in replies[1:-1]]
    whole = "".join(event["token"]["text"] for event in events)
    assert whole == events[-1]["generated_text"] == listed[0][0]["generated_text"] and len(events) == 5
    for options, start in (({}, ""), ({"return_full_text": True}, "Hi")):
        (replies,) = idefics3.all_replies([Request({"text": "Hi"}, {"max_new_tokens": 1, **options}, stream=True)])
        assert as_json(replies[1])["generated_text"] == start + as_json(replies[1])["token"]["text"]
    assert "one input" in str(idefics3.replies([Request([{"text": "a"}] * 2, {}, stream=True)])[0].error)
    assert "num_return_sequences" in refusal(idefics3, sent("Hi"), num_return_sequences=2)


def test_a_fault_in_the_images_never_serves(folder_of, monkeypatch):
    encode = tower._encode
    monkeypatch.setattr(tower, "_encode", lambda *given: encode(*given).roll(1, 0))
    info = Loaded(folder_of("idefics3")).info
    assert info["generation_path"] == "general" and "logits differ" in info["engine_reason"]


def test_the_reason_names_what_the_model_has(folder_of, idefics3, caplog):
    caplog.set_level(logging.INFO, "tiffin")
    reason = Loaded(folder_of("qwen3_5")).info["engine_reason"]
    assert "Gated DeltaNet layers" in reason and "M-RoPE" in reason and "description of qwen3_5_vision" in reason
    assert [line for line in caplog.messages if reason in line] == [f"Serving with torch: {reason}"]
    assert [idefics3.info[name] for name in ("engine", "tower_engine", "engine_reason")] == ["numba", "numba", None]


@pytest.mark.slow
def test_a_trained_model():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model = Loaded(name)
    assert [model.info[each] for each in ("engine", "tower_engine")] == ["numba", "numba"], model.info["engine_reason"]
    assert_like_generate(model, name, [(drawing(512, 128, 1), "Describe this image."), (QUESTION,)], 32)


def test_a_jobs_image_gets_through_the_tower_beside_a_stream(idefics3, monkeypatch):
    monkeypatch.setattr(tower, "_TURN_SECONDS", -1)
    work, replies = idefics3.work()
    work.submit(0, asking(("Hi",), 400, ignore_eos=True))
    work.submit(1, replace(asking((drawing(32, 32, 8), "?"), 1), background=True))
    while not replies:
        work.step()
    work.cancel(0)
    assert list(replies) == [1] and replies[1][0].error is None


def test_a_decoded_photo_is_freed_while_its_text_is_generated(idefics3, monkeypatch):
    read, opened = vision_chat.read_image, []
    monkeypatch.setattr(vision_chat, "read_image", lambda *given: opened.append(read(*given)) or opened[-1])
    work, replies = idefics3.work()
    work.submit(0, Request(sent(*CASES[0]), {"max_new_tokens": 2}))
    with pytest.raises(ValueError, match="closed image"):
        opened[0].load()
    while work.delay() is not None:
        work.step()
    assert as_json(replies[0][0])[0]["generated_text"][-1]["role"] == "assistant"


def test_a_text_that_spells_a_part_of_an_image_is_refused(folder_of):
    (reply,) = Loaded(folder_of("gemma3")).replies([asking((PHOTOS[0], "<soft>"), 1)])
    assert isinstance(reply.error, BadInput) and "one place for each image" in str(reply.error)
