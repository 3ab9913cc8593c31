"""A model's later starts on the native engine load no torch, and give the answers of its first."""

import base64
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.servers import ROOT
from tests.helpers import tiny_models
from tests.helpers.completions import completion, user
from tests.helpers.language import Reference, tiny_language_model
from tests.support import SMOL, WHISPER, Loaded
from tiffin.messages import Request

_PROGRAM = """
import json, sys
from tests.support import Loaded

for model, task, inputs, parameters in json.loads(sys.argv[1]):
    print(json.dumps(Loaded(model, task).ask(inputs, **parameters)))
print(json.dumps("torch" in sys.modules))
"""
SPEECH = base64.b64encode((ROOT / "tiffin/samples/welcome.mp3").read_bytes()).decode()


def test_a_second_start_imports_no_torch(loaded, tmp_path):
    tagger = tiny_models.save(tmp_path, "BertForTokenClassification")
    cases = [
        (str(tagger), "token-classification", "Tea in Oslo", {"aggregation_strategy": "first"}),
        (SMOL, None, user("Hi"), {"max_new_tokens": 4, "response_format": {"type": "json_object"}}),
        (WHISPER, None, SPEECH, {}),
    ]
    first = [(loaded(model, task) if task else loaded(model)).ask(given, **own) for model, task, given, own in cases]
    printed = subprocess.check_output([sys.executable, "-c", _PROGRAM, json.dumps(cases)], cwd=ROOT)
    assert list(map(json.loads, printed.splitlines())) == [*first, False]


@pytest.mark.parametrize(
    ("class_name", "dtype"), [("GPT2LMHeadModel", torch.float32), ("LlamaForCausalLM", torch.bfloat16)]
)
def test_a_beam_search_loads_the_library_while_streams_go_on(tmp_path, class_name, dtype):
    folder = tiny_language_model(tmp_path, class_name, dtype)
    first, second = Loaded(folder), Loaded(folder)
    assert first.handler.path.model and not second.handler.path.model and first.info == second.info

    def answers(model):
        searches = [Request(text, {"num_beams": 2, "max_new_tokens": 4}) for text in ("Tea is", "x " * 9000)]
        found, refused, streamed = model.replies([*searches, completion([5, 6, 7], 12)])
        return found.result, type(refused.error), streamed.result[0].ids

    assert answers(second) == answers(first)
    assert answers(second)[2] == Reference(folder).tokens([5, 6, 7], 12)


def test_other_weights_or_a_damaged_record_are_checked_anew(tmp_path):
    folder = tiny_language_model(tmp_path / "model", "LlamaForCausalLM")

    def is_checked():
        return bool(Loaded(folder, tiffin_cache_dir=tmp_path / "cache").handler.path.model)

    assert (is_checked(), is_checked()) == (True, False)
    (record,) = tmp_path.glob("cache/checks/*/passed.json")
    record.write_text(record.read_text()[:-9])
    assert (is_checked(), is_checked()) == (True, False)
    weights = {name: 2 * each for name, each in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert is_checked()


def test_whisper_loads_the_library_for_timestamps(loaded):
    wanted, second = loaded(WHISPER).ask(SPEECH, return_timestamps=True), Loaded(WHISPER)
    assert not second.handler._library
    assert second.ask(SPEECH, return_timestamps=True) == wanted
