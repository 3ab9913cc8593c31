"""These test a model's path, its tasks before it is loaded, and what a refusal leaves in the log."""

import asyncio
import json

import pytest

from tiffin.config.settings import Settings
from tiffin.errors import quoted
from tiffin.front.access import without_inputs
from tiffin.front.app import build_app
from tiffin.front.model_paths import ModelPaths
from tiffin.hub import outline
from tiffin.hub.manifest import Manifest
from tiffin.runner.survey import expected_tasks


@pytest.mark.parametrize(
    ("path", "split"),
    [
        ("/models/org/a", ("org/a", "")),
        ("/models/org/a/v1/embeddings", ("org/a", "/v1/embeddings")),
        ("/models/org/embed", ("org/embed", "")),
        ("/models/org/embed/embed", ("org/embed", "/embed")),
        ("/models/org/v1/embeddings", ("org", "/v1/embeddings")),
        ("/models/srv/m/info", ("/srv/m", "/info")),
        ("/models//srv/m/", ("/srv/m", "/")),
        ("/models/org/ab", None),
    ],
)
def test_the_longest_name_that_leaves_a_route_is_the_model(path, split):
    found = ModelPaths(None, build_app(Settings()))._routed(path, ["org", "org/a", "org/embed", "org/v1", "/srv/m"])
    assert next(iter(found), None) == split


def test_the_operators_own_route_may_start_as_a_models_path_does():
    async def inner(scope, *_):
        reached.append(scope)

    reached, scope = [], {"type": "http", "method": "POST", "path": "/models/m:predict"}
    asyncio.run(ModelPaths(inner, build_app(Settings(tiffin_predict_route=scope["path"])))(scope, None, None))
    assert reached == [scope]


@pytest.mark.parametrize(
    ("reason", "logged"),
    [
        ("the field 'inputs' is required", "the field 'inputs' is required"),
        ("ValueError: cannot read my text", "ValueError"),
        ("instances[2]: bad field 'n': my text", "instances[2]: bad field 'n'"),
        (f"the model's labels lack {quoted('my: text')}", "the model's labels lack '...'"),
        ("no label " + quoted("it's mine") + ' in "labels"', "no label '...' in \"labels\""),
        ("no label " + quoted('it\'s "mine"\\'), "no label '...'"),
        ("unknown parameter 'my own text'", "unknown parameter '...'"),
        ("no label " + quoted("mine " * 100, 500), "no label '...'"),
    ],
)
def test_a_logged_reason_leaves_out_the_callers_text(reason, logged):
    assert without_inputs(reason) == logged


def config(architecture, **more):
    return {"config.json": {"architectures": [architecture], **more}}


LLAMA, EMBEDS = config("LlamaForCausalLM"), {"sentence-embeddings", "sentence-similarity"}


@pytest.mark.parametrize(
    ("files", "tasks"),
    [
        (config("BertModel") | {"modules.json": []}, EMBEDS),
        (config("CLIPModel", model_type="clip"), {"zero-shot-image-classification", *EMBEDS}),
        (config("HF_ColBERT"), {"multi-vector-embeddings", "sentence-ranking"}),
        (LLAMA, {"text-generation"}),
        (LLAMA | {"tokenizer_config.json": {"chat_template": "x"}}, {"text-generation", "chat"}),
        ({"model_index.json": {}}, {"text-to-image"}),
        (LLAMA | {"handler.py": ""}, set()),
    ],
)
def test_a_hub_models_tasks_are_told_without_its_weights(monkeypatch, files, tasks):
    def one_file(_settings, _model, _commit, folder, name):
        with open(f"{folder}/{name}", "w") as file:
            json.dump(files[name], file)

    listed = dict.fromkeys([*files, "model.safetensors", "tokenizer.json"], 1)
    monkeypatch.setattr(outline, "ask_hub", lambda _, name: Manifest(name, "main", "abc", listed))
    monkeypatch.setattr(outline, "one_file", one_file)
    assert expected_tasks(Settings(hf_model_id="nobody/not-cached")) == tasks


def test_a_stated_task_is_known_though_the_files_are_not(tmp_path):
    assert expected_tasks(Settings(hf_model_dir=tmp_path / "none", hf_task="text-ranking")) == {"sentence-ranking"}
