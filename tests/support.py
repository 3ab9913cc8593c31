"""These load a model in this process and check its answers. Nothing here imports torch."""

import time
from collections import defaultdict
from copy import deepcopy

import orjson
import pytest

from tiffin.config.settings import Settings
from tiffin.errors import BadInput
from tiffin.formats.packing import pack, unpack
from tiffin.messages import Blob, Request
from tiffin.runner.load import load_handler
from tiffin.runner.work import Work

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
SPARSE = "opensearch-project/opensearch-neural-sparse-encoding-doc-v2-distill"
NER = "dslim/bert-base-NER"
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
T5 = "google-t5/t5-small"
WHISPER = "openai/whisper-tiny"
WAV2VEC2 = "facebook/wav2vec2-base-960h"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
RESNET = "microsoft/resnet-50"
DETR = "facebook/detr-resnet-50"
TEXTS = [
    "ok",
    "The soup was cold and the waiter was rude.",
    "Déjà vu, 東京 🙂",
    "",
    "  A warm, funny and generous film.\n",
    "It rained all week, so we stayed in and read. " * 6,
]


def eventually(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        try:
            if result := condition():
                return result
        except ConnectionError:  # The server is not listening yet.
            pass
        time.sleep(0.02)
    raise AssertionError("the condition never held")


def close_to(value, tolerance=1e-3):
    """Returns what equals any JSON value of the same shape whose floats are within the tolerance."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: close_to(item, tolerance) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [close_to(item, tolerance) for item in value]
    return pytest.approx(value, abs=tolerance) if isinstance(value, float) else value


class Loaded:
    """Runs a model in this process, with no server."""

    def __init__(self, model, task=None, **settings):
        self.settings = Settings(hf_model_id=str(model), hf_task=task, **settings)
        self.handler, self.info = load_handler(self.settings)

    def work(self):
        """Returns a runner's work loop, and the replies that it collects by request number."""
        replies, self.passes = defaultdict(list), []

        def on_reply(number, reply):
            replies[number].append(unpack(pack(reply)))

        size = self.info["max_batch_size"]
        return Work(self.handler, self.info["task"], size, on_reply, self.passes.append), replies

    def all_replies(self, requests):
        work, replies = self.work()
        for number, request in enumerate(requests):
            work.submit(number, request)
        while work.delay() is not None:
            work.step()
        return [replies[number] for number in range(len(requests))]

    def replies(self, requests):
        return [each[-1] for each in self.all_replies(requests)]

    def ask(self, inputs, **parameters):
        return as_json(self.replies([Request(inputs, parameters)])[0])


def as_json(reply):
    if reply.error:
        raise reply.error
    if isinstance(reply.result, Blob):
        return orjson.loads(reply.result.data)
    return orjson.loads(orjson.dumps(reply.result, option=orjson.OPT_SERIALIZE_NUMPY))


def assert_answers(model, cases, wanted, tolerance=1e-3, sharing="any", read=as_json):
    """Each case of inputs and parameters gets its wanted answer, alone and in a batch."""
    promised = model.info["batch_sharing"]
    alone = [model.replies([Request(*deepcopy(case))])[0] for case in cases]
    assert list(map(read, alone)) == close_to(wanted, tolerance)
    together = model.replies([Request(*deepcopy(case)) for case in cases])
    assert list(map(read, together)) == close_to(wanted, tolerance)
    assert max(each.requests for each in model.passes) > 1
    # A model that fails its own check of a batch answers one by one, and says so here.
    assert model.handler.describe()["batch_sharing"] == promised == sharing


def refusal(model, inputs, **parameters):
    with pytest.raises(BadInput) as caught:
        model.ask(inputs, **parameters)
    return str(caught.value)
