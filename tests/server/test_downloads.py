"""Models are downloaded from a fake Hub that breaks, changes and asks for a token."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from huggingface_hub import constants

from benchmarks.servers import ROOT, free_port
from deploy.build import bake
from tests.helpers.fake_hub import FakeHub
from tiffin.config.settings import read_settings
from tiffin.errors import StartupError
from tiffin.hub.fetch import model_folder
from tiffin.runner.load import load_handler

NEEDED = {"config.json": b"{}", "model.safetensors": b"weights", "1_Pooling/config.json": b"{ }"}
REPO = {**NEEDED, "pytorch_model.bin": b"old", "tf_model.h5": b"tf", "onnx/model.onnx": b"x", "onnx/config.json": b"y"}
# This runs in a process of its own, because huggingface_hub reads its variables once.
FETCH = """
from tiffin.errors import StartupError
from tiffin.hub.fetch import model_folder
from tiffin.config.settings import read_settings
try:
    print(model_folder(read_settings()))
except StartupError as error:
    print("error:", error)
"""


@pytest.fixture
def hub():
    with FakeHub() as server:
        server.publish("acme/first", REPO)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(hub, tmp_path):
    def run(**env):
        others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_MODEL_ID": "acme/first"}
        env = {**others, **own, **{name: str(value) for name, value in env.items()}}
        output = subprocess.check_output([sys.executable, "-c", FETCH], env=env, cwd=ROOT, text=True).strip()
        if output.startswith("error:"):
            raise StartupError(output)
        return Path(output)

    return run


def contents(folder):
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if not name.startswith(".")}


def test_only_the_needed_files_are_downloaded_once_and_then_serve_offline(hub, fetch):
    folder = fetch()
    assert contents(folder) == NEEDED
    assert fetch() == fetch(HF_HUB_OFFLINE=1) == fetch(HF_ENDPOINT=f"http://127.0.0.1:{free_port()}") == folder
    assert sorted(hub.downloads) == sorted(NEEDED)


@pytest.mark.parametrize("lost", ["model.safetensors", "1_Pooling/config.json"])
def test_an_interrupted_download_to_the_cache_is_no_model(hub, fetch, lost):
    hub.refused = {lost}
    with pytest.raises(StartupError, match="acme/first"):
        fetch()
    with pytest.raises(StartupError, match="no whole copy"):
        fetch(HF_HUB_OFFLINE=1)
    hub.refused = set()
    assert contents(fetch()) == NEEDED


def test_an_interrupted_update_leaves_the_old_copy_in_service(hub, fetch):
    old = fetch()
    hub.publish("acme/first", {**REPO, "model.safetensors": b"newer"})
    hub.refused = {"model.safetensors"}
    assert fetch() == fetch(HF_HUB_OFFLINE=1) == old


def test_a_copy_that_another_tool_cached_without_its_modules_is_no_sentence_model(fetch, tmp_path):
    snapshot = fetch()
    next((tmp_path / "home").rglob(".tiffin-*.json")).unlink()
    assert fetch(HF_HUB_OFFLINE=1, HF_TASK="feature-extraction") == snapshot
    with pytest.raises(StartupError, match="no whole copy"):
        fetch(HF_HUB_OFFLINE=1, HF_TASK="sentence-embeddings")


def test_an_interrupted_download_to_a_folder_is_no_model(hub, fetch, tmp_path):
    folder = tmp_path / "model"
    hub.refused = {"1_Pooling/config.json"}
    with pytest.raises(StartupError):
        fetch(HF_MODEL_DIR=folder)
    with pytest.raises(StartupError, match="unfinished download; set HF_MODEL_ID=acme/first"):
        fetch(HF_MODEL_DIR=folder, HF_MODEL_ID="")
    hub.refused = set()
    assert contents(fetch(HF_MODEL_DIR=folder)) == NEEDED
    assert fetch(HF_MODEL_DIR=folder, HF_HUB_OFFLINE=1) == fetch(HF_MODEL_DIR=folder, HF_MODEL_ID="") == folder


def test_a_folder_filled_for_one_model_is_not_taken_for_another(fetch, tmp_path):
    fetch(HF_MODEL_DIR=tmp_path / "model")
    for change in ({"HF_MODEL_ID": "acme/second"}, {"HF_REVISION": "v2"}):
        with pytest.raises(StartupError, match="holds acme/first at main"):
            fetch(HF_MODEL_DIR=tmp_path / "model", **change)


def test_a_users_own_folder_wins_over_the_id(hub, fetch, tiny_classifier):
    assert fetch(HF_MODEL_DIR=tiny_classifier) == tiny_classifier
    assert not hub.downloads


def test_revision_and_framework_choose_the_weights(hub, fetch):
    hub.publish("acme/first", {**REPO, "model.safetensors": b"second"}, revision="v2")
    assert contents(fetch(HF_REVISION="v2"))["model.safetensors"] == b"second"
    assert contents(fetch(HF_FRAMEWORK="pt")).keys() == NEEDED.keys() ^ {"model.safetensors", "pytorch_model.bin"}


@pytest.mark.parametrize("variable", ["HF_TOKEN", "HF_HUB_TOKEN"])
def test_a_private_model_needs_its_token(hub, fetch, variable):
    hub.token = "letmein"
    with pytest.raises(StartupError, match="set HF_TOKEN"):
        fetch()
    assert contents(fetch(**{variable: "letmein"})) == NEEDED


def test_an_unwritable_cache_names_the_variable_to_change(fetch, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="set HF_HOME"):
        fetch(HF_HOME=tmp_path / "file")


def test_a_repository_with_custom_code_is_downloaded_whole(hub, fetch):
    hub.publish("acme/own", {**REPO, "handler.py": b"pass"})
    assert "onnx/model.onnx" not in contents(fetch(HF_MODEL_ID="acme/own", IGNORE_CUSTOM_HANDLER=1))
    assert contents(fetch(HF_MODEL_ID="acme/own", HF_TRUST_REMOTE_CODE=1)) == {**REPO, "handler.py": b"pass"}


def test_a_diffusers_repository_gives_one_set_of_weights_for_each_part(hub, fetch):
    needed = {"model_index.json": b"{}", "unet/config.json": b"{ }", "unet/diffusion_pytorch_model.safetensors": b"a"}
    others = ("unet/diffusion_pytorch_model.bin", "unet/diffusion_pytorch_model.fp16.safetensors", "all.safetensors")
    hub.publish("acme/draws", {**needed, **dict.fromkeys(others, b"b")})
    assert contents(fetch(HF_MODEL_ID="acme/draws")) == needed


BOTH_SETTINGS = r"HF_TRUST_REMOTE_CODE=1.*IGNORE_CUSTOM_HANDLER=1"
RUNS = b"model_fn = PreTrainedPipeline = print\nraise RuntimeError('it ran')"


@pytest.fixture
def here(hub, tmp_path, monkeypatch):
    """Points this process at the fake Hub, and loads a model."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    return lambda **settings: load_handler(read_settings(tiffin_cache_dir=tmp_path / "cache", **settings))


@pytest.mark.parametrize("name", ["handler.py", "pipeline.py", "inference.py", "code/inference.py"])
def test_untrusted_code_stops_the_start_before_the_weights_are_downloaded(hub, here, name):
    hub.publish("acme/own", {**REPO, name: RUNS})
    with pytest.raises(StartupError, match=f"{name}.*{BOTH_SETTINGS}"):
        here(hf_model_id="acme/own")
    assert set(hub.downloads) <= {name}
    with pytest.raises(StartupError, match="it ran"):
        here(hf_model_id="acme/own", hf_trust_remote_code=True)


def test_code_that_is_on_the_disk_already_still_needs_trust(hub, here, tmp_path):
    hub.publish("acme/own", {**REPO, "handler.py": RUNS})
    folder = tmp_path / "model"
    for place in ({}, {"hf_model_dir": folder}):
        with pytest.raises(StartupError, match="it ran"):
            here(hf_model_id="acme/own", hf_trust_remote_code=True, **place)
    hub.revisions.clear()
    (snapshot,) = (tmp_path / "hub").glob("*/snapshots/*")
    for model_id, place in (("acme/own", None), ("acme/own", folder), (None, folder), (str(snapshot), None)):
        with pytest.raises(StartupError, match=BOTH_SETTINGS):
            here(hf_model_id=model_id, hf_model_dir=place)
    next((tmp_path / "hub").glob("*/.tiffin-*.json")).unlink()  # Another tool's cache has no manifest.
    with pytest.raises(StartupError, match=BOTH_SETTINGS):
        here(hf_model_id="acme/own")


def test_the_operators_handler_runs_in_a_downloaded_folder_but_its_requirements_need_trust(hub, here, tmp_path):
    hub.publish("acme/own", {**REPO, "requirements.txt": b"./absent.whl"})
    folder = model_folder(read_settings(hf_model_id="acme/own", hf_model_dir=tmp_path / "model"))
    with pytest.raises(StartupError, match=f"requirements.txt.*{BOTH_SETTINGS}"):
        here(hf_model_dir=folder)
    (folder / "code").mkdir()
    (folder / "code/inference.py").write_bytes(RUNS)
    with pytest.raises(StartupError, match=f"requirements.txt.*{BOTH_SETTINGS}"):
        here(hf_model_dir=folder)

    folder = model_folder(read_settings(hf_model_id="acme/first", hf_model_dir=tmp_path / "plain"))
    (folder / "handler.py").write_bytes(RUNS)
    with pytest.raises(StartupError, match="it ran"):
        here(hf_model_dir=folder)


@pytest.mark.parametrize("lists_the_rest", [True, False])
def test_a_folder_that_was_filled_without_its_handler_is_completed_for_it(hub, here, tmp_path, lists_the_rest):
    whole = {**REPO, "handler.py": RUNS, "head.pt": b"for the handler"}
    hub.publish("acme/own", whole)
    folder = tmp_path / "model"

    def fetched(**settings):
        return contents(model_folder(read_settings(**{"hf_model_id": "acme/own", "hf_model_dir": folder, **settings})))

    assert "head.pt" not in fetched(ignore_custom_handler=True)
    hub.publish("acme/own", {**whole, "head.pt": b"of a later commit"})
    if lists_the_rest:
        with pytest.raises(StartupError, match="unfinished download; set HF_MODEL_ID=acme/own"):
            fetched(hf_model_id=None, hf_trust_remote_code=True)
    else:  # The last release did not write this file.
        (folder / ".tiffin-download.left-out.json").unlink()
    with pytest.raises(StartupError, match=BOTH_SETTINGS):
        here(hf_model_id="acme/own", hf_model_dir=folder)
    assert "head.pt" not in contents(folder)
    assert fetched(hf_trust_remote_code=True) == whole
    assert json.loads((folder / ".tiffin-download.json").read_text()).keys() == {
        "version",
        "model_id",
        "revision",
        "commit",
        "files",
    }


def test_a_cached_copy_that_lacks_its_handlers_files_is_not_whole(hub, here):
    hub.publish("acme/own", {**REPO, "handler.py": RUNS})
    snapshot = model_folder(read_settings(hf_model_id="acme/own", ignore_custom_handler=True))
    hub.revisions.clear()
    assert model_folder(read_settings(hf_model_id="acme/own", ignore_custom_handler=True)) == snapshot
    with pytest.raises(StartupError, match="no whole copy"):
        here(hf_model_id="acme/own", hf_trust_remote_code=True)


def test_baking_does_not_turn_downloaded_code_into_the_operators(hub, here, tmp_path, monkeypatch):
    hub.publish("acme/own", {**REPO, "handler.py": RUNS})
    baked = tmp_path / "baked"
    with pytest.raises(StartupError, match=BOTH_SETTINGS):
        bake("acme/own", None, baked, exports=False)
    with monkeypatch.context() as builder:
        builder.setenv("IGNORE_CUSTOM_HANDLER", "1")
        bake("acme/own", None, baked, exports=False)
    with pytest.raises(StartupError, match=BOTH_SETTINGS):
        here(hf_model_dir=baked)
    monkeypatch.setattr("tiffin.config.settings.BAKED_MODEL_DIR", baked)
    assert read_settings().ignore_custom_handler


def test_only_the_named_gguf_file_is_fetched(hub, here):
    files = {f"tea-{kind}.gguf": kind.encode() for kind in ("Q4_K_M", "Q8_0", "Q2_K")}
    hub.publish("acme/small", {"README.md": b"", "config.json": b"{}", **files})
    for ending, kind in ((":q8_0", "Q8_0"), ("", "Q4_K_M"), (":Q8_0", "Q8_0")):
        assert model_folder(read_settings(hf_model_id=f"acme/small{ending}")).read_text() == kind
    assert hub.downloads == ["tea-Q8_0.gguf", "tea-Q4_K_M.gguf"]
    with pytest.raises(StartupError, match="no GGUF file for Q6_K"):
        here(hf_model_id="acme/small:Q6_K")


def test_the_shards_that_an_index_names_are_downloaded_and_baked(hub, here, tmp_path):
    shards = ["model.safetensors-00001-of-00002.safetensors", "rest.safetensors"]
    index = json.dumps({"weight_map": dict(zip("ab", shards, strict=True))}).encode()
    needed = {"config.json": b"{}", "model.safetensors.index.json": index, **dict.fromkeys(shards, b"weights")}
    hub.publish("acme/shards", {**needed, "consolidated.safetensors": b"again"})
    assert contents(model_folder(read_settings(hf_model_id="acme/shards"))) == needed
    bake("acme/shards", None, tmp_path / "baked", exports=False)
    assert contents(tmp_path / "baked") == needed
