"""In the tasks that run a library's code, a caller's mistake is named, and any other failure is ours."""

import pytest
import torch
from transformers import PretrainedConfig

from tests.helpers.files import drawing, encoded, video, wav
from tests.support import WHISPER, refusal
from tiffin.engines.pipelines.batching import Batching
from tiffin.engines.pipelines.intercept import ModelCall
from tiffin.errors import InternalError
from tiffin.messages import Request

PHOTO = encoded(drawing(64, 48))
CLIP = encoded(video([drawing(32, 32, seed) for seed in range(4)]))
PAGE = {"question": "Who?", "word_boxes": [["Total", [10, 10, 90, 30]]]}


def fail(kind):
    def failing(*_, **__):
        raise kind("a bug")

    return failing


@pytest.mark.parametrize("kind", [ValueError, TypeError, type("PanicException", (BaseException,), {})])
@pytest.mark.parametrize("step", ["before", "after"])
def test_an_error_around_the_model_is_ours(loaded, tiny, monkeypatch, caplog, kind, step):
    model = loaded(tiny("blip_captions"), "image-to-text")
    if step == "before":
        monkeypatch.setattr(model.handler, "processor", fail(kind))
    else:
        monkeypatch.setattr(model.handler.tokenizer, "batch_decode", fail(kind))
    (reply,) = model.replies([Request(PHOTO, {"max_new_tokens": 1})])
    assert isinstance(reply.error, InternalError) and 'File "' in caplog.text


def test_an_error_in_generate_is_ours(loaded, tiny, monkeypatch):
    model = loaded(tiny("blip_captions"), "image-to-text")
    monkeypatch.setitem(model.handler.batching.methods, "generate", fail(ValueError))
    assert isinstance(model.replies([Request(PHOTO)])[0].error, InternalError)


MISTAKES = {
    ("blip_captions", "image-to-text"): [
        (PHOTO, {"num_return_sequences": 2}, "needs as many num_beams"),
        (PHOTO, {"num_return_sequences": 3, "num_beams": 2, "do_sample": True}, "needs as many num_beams"),
        (PHOTO, {"suppress_tokens": [3], "forced_bos_token_id": 3}, "suppress_tokens forbids"),
        (PHOTO, {"prompt": "a b c d", "max_length": 2}, "leaves no room"),
        (PHOTO, {"eos_token_id": 3}, "its own eos_token_id"),
    ],
    ("vilt", "visual-question-answering"): [(encoded(drawing(200, 2)), {"question": "Who?"}, "too narrow")],
    ("layoutlm", "document-question-answering"): [
        (None, {"question": "Who?"}, "needs an image, or word_boxes"),
        (None, {**PAGE, "doc_stride": 500}, "no room for the page"),
        (None, {**PAGE, "question": "a " * 300}, "no room for the page"),
        (None, {**PAGE, "max_question_len": 1}, "more than max_question_len"),
    ],
    ("tapas", "table-question-answering"): [
        ({"table": {"": [""]}, "query": "a"}, {}, "no cell"),
        ({"table": {str(at): ["x"] for at in range(200)}, "query": "a"}, {}, "at most 127 columns"),
        ({"table": {"a": ["x"] * 200}, "query": "a"}, {"truncation": "do_not_truncate"}, "at most 127 rows"),
    ],
    ("segformer", "image-segmentation"): [(PHOTO, {"subtask": "panoptic"}, "subtask panoptic")],
    ("segformer", "image-feature-extraction"): [(PHOTO, {"pool": True}, "no pooling layer")],
    ("videomae", "video-classification"): [
        (CLIP, {"top_k": -1}, "'top_k'"),
        (CLIP, {"colour": 1}, "'colour'"),
        (CLIP, {"function_to_apply": "x"}, "function_to_apply"),
        (CLIP, {"num_frames": 2}, "must be 4"),
        ({"colour": "red"}, {}, "'inputs'"),
        (3, {}, "must be a file"),
    ],
    ("musicgen", "text-to-audio"): [
        ("a waltz", {"num_beams": 2}, "no beam search"),
        ("a waltz", {"speaker_id": 1}, "'speaker_id'"),
        ("a waltz", {"guidance_scale": 0}, "at least 1"),
        ("a waltz", {"speaker_embeddings": [[1], [1, 2]]}, "differ in length"),
    ],
    ("llava", "image-text-to-text"): [
        ({"images": PHOTO, "text": "<image><image>"}, {}, "<image> tokens"),
        ([{"role": "assistant", "content": []}], {}, "continue_final_message"),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "task"), MISTAKES)
def test_a_callers_mistake_is_named(loaded, tiny, name, task):
    for inputs, parameters, cause in MISTAKES[name, task]:
        assert cause in refusal(loaded(tiny(name), task), inputs, **parameters)


def test_whispers_own_tokens_in_a_prompt_are_named(loaded):
    assert "<|en|>" in refusal(loaded(WHISPER), encoded(wav([0.0] * 99)), prompt="<|en|> Hello")


def test_a_batch_that_changes_a_token_to_its_neighbour_is_not_trusted():
    class Model(torch.nn.Linear):
        config, dtype = PretrainedConfig(), torch.float32

        def generate(self, input_ids):
            return input_ids + (len(input_ids) > 1)

    batching, ids = Batching(Model(1, 1)), torch.tensor([[30_000]])
    outputs = batching.run([ModelCall("generate", {"input_ids": ids}) for _ in range(2)])
    assert [each.tolist() for each in outputs] == [[[30_000]]] * 2 and batching.level == "none"
