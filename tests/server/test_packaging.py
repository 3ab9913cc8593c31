"""The bento and the wheel serve with no checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import tiffin
from benchmarks.servers import BENTOML, ROOT, Server
from tests.helpers.containers import container, only_bento
from tests.helpers.servers import call, get, processes
from tests.support import MINILM, SST2, close_to, eventually
from tiffin.serving.launch import presets

LOVE = {"inputs": "I love it"}
PIP = ("-m", "pip", "install", "-q")


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def baked_bento(home, model):
    env = {**os.environ, "BENTOML_HOME": str(home), "BENTOML_DO_NOT_TRACK": "true", "HF_TOKEN": "hf_secret"}
    run(sys.executable, "-m", "deploy.build", "cpu", "--model", model, cwd=ROOT, env=env)
    return only_bento(home, "tiffin-server-cpu")


def test_a_bento_serves_by_tag_with_the_checkout_gone(bento, tmp_path):
    shipped = {"service.py", "tiffin", "handlers", "env", "examples", "LICENSE", "bentofile.yaml"}
    shipped.add("__pycache__")  # Python writes it when another test serves this bento.
    assert {path.name for path in (bento / "src").iterdir()} <= shipped
    env = {"BENTOML_HOME": str(bento.parents[2]), "HF_MODEL_ID": SST2, "WORKERS": "2", "PORT": "{port}"}
    env["NEURON_RT_VISIBLE_CORES"] = "0-3"
    with Server(env, (*BENTOML, "serve", "tiffin-server:latest", "--host", "127.0.0.1"), cwd=tmp_path) as server:
        server.wait_until_ready()
        assert call(server, LOVE).json[0]["label"] == "POSITIVE"
        eventually(lambda: len(processes(server, "runner")) == 2)
        runners = processes(server, "runner")
        assert str(bento) in " ".join(runners[0].cmdline())
        assert {runner.environ()["NEURON_RT_VISIBLE_CORES"] for runner in runners} == {"0-1", "2-3"}


@pytest.mark.slow
def test_a_baked_bento_starts_with_no_network_and_no_export(tiny_classifier, tmp_path):
    folder = shutil.copytree(tiny_classifier, tmp_path / "model")
    (folder / ".env").write_text("HF_TOKEN=hf_secret")
    bento = baked_bento(tmp_path / "home", str(folder))
    shutil.rmtree(folder)
    assert not any(b"hf_secret" in path.read_bytes() for path in bento.rglob("*") if path.is_file())
    dockerfile = (bento / "env/docker/Dockerfile").read_text()
    assert (
        dockerfile.index("ENV UV_TORCH_BACKEND")
        < dockerfile.index("pip install -r")
        < dockerfile.index("\nUSER bentoml")
    )

    env = {"PORT": "{port}", "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty"), "TIFFIN_CACHE_DIR": ""}
    with container(bento, env) as server:
        server.wait_until_ready()
        wanted = transformers.pipeline("text-classification", str(tiny_classifier))(LOVE["inputs"])
        assert call(server, LOVE).json == close_to(wanted)
        assert get(server, "/info").json["engine"] == "onnx"
        assert "export" not in server.log
    with container(bento, {**env, "HF_MODEL_ID": "another/model"}) as server:
        assert server.process.wait(120) == 1 and "keeps another/model from being downloaded" in server.log


def assert_the_command_serves(command, folder, model, **env):
    """Runs it with relative paths, from a folder whose own files would break an import."""
    folder.mkdir()
    (folder / "yaml.py").write_text("raise SystemExit('the wrong yaml')")
    (folder / "my.env").write_text("HF_MODEL_ID=not/this\nTIFFIN_MAX_BATCH_SIZE=7\nTIFFIN_MODELS=more.yaml\nWORKERS=9")
    (folder / "more.yaml").write_text("again: ./model")
    shutil.copytree(model, folder / "model")
    assert run(command, "--version", cwd=folder, env=os.environ | env).strip() == tiffin.__version__
    assert ", ".join(presets()) in run(command, "serve", "--help", env=os.environ | env | {"COLUMNS": "999"})
    arguments = ("serve", "model", "--host", "127.0.0.1", "--port", "{port}", "--env-file", "my.env")
    with Server({"WORKERS": "1", **env}, (str(command), *arguments), cwd=folder) as server:
        server.wait_until_ready()
        wanted = close_to(transformers.pipeline("text-classification", str(model))(LOVE["inputs"]))
        assert call(server, LOVE).json == call(server, LOVE, "/models/again").json == wanted
        info = get(server, "/info").json
        assert (info["model_id"], info["max_batch_size"], info["workers"]) == ("model", 7, 1)


def test_the_installed_command_serves_from_any_folder(tiny_classifier, tmp_path):
    """In CI, it comes from a wheel in a fresh venv."""
    assert_the_command_serves(Path(sys.executable).with_name("tiffin"), tmp_path / "work", tiny_classifier)


@pytest.mark.slow
def test_a_wheel_claims_one_name(tmp_path):
    run(sys.executable, *PIP, "--no-deps", "-t", tmp_path, ROOT)
    assert {path.name.split("-")[0] for path in tmp_path.iterdir()} == {"bin", "tiffin"}
    assert (tmp_path / "tiffin/examples/prompts/prompts.yaml").is_file()
    assert [path.name for path in (tmp_path / "bin").iterdir()] == ["tiffin"]


@pytest.mark.slow
def test_a_clean_venv_runs_the_bento_and_then_the_package_from_git(tiny_classifier, tmp_path):
    """It holds what the bento asks for and no more, so an import that we have not declared fails here."""
    bento, venv = baked_bento(tmp_path / "home", MINILM), tmp_path / "venv"
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin/python", *PIP, "-c", ROOT / "constraints.txt", "-r", bento / "env/python/requirements.txt")
    env = {"PORT": "{port}", "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty"), "TIFFIN_CACHE_DIR": ""}
    with container(bento, env, venv=venv) as server:
        server.wait_until_ready()
        assert len(call(server, LOVE).json["embeddings"]) == 384
        assert get(server, "/info").json["model_id"] == MINILM and "export" not in server.log
    run(venv / "bin/python", *PIP, f"git+{ROOT.as_uri()}")
    assert_the_command_serves(venv / "bin/tiffin", tmp_path / "work", tiny_classifier, PYTHONPATH="")
    shutil.rmtree(venv)  # It takes gigabytes.


@pytest.mark.slow
@pytest.mark.parametrize("system", ["aarch64-apple-darwin", "aarch64-manylinux_2_28", "x86_64-pc-windows-msvc"])
def test_every_dependency_has_a_wheel_for(system):
    """On Windows the install must pass too, so that the command can say where Tiffin runs."""
    options = ("--python-platform", system, "--only-binary", ":all:", "--extra", "google", "--extra", "tracing")
    command = (sys.executable, "-m", "uv", "pip", "compile", "-q", "pyproject.toml", "-c", "constraints.txt", *options)
    assert "\ntorch==" in run(*command, cwd=ROOT, env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"})


@pytest.mark.slow
def test_uvx_serves_from_a_git_url(tiny_classifier, tmp_path):
    uvx = Path(sys.executable).with_name("uvx")
    (command := tmp_path / "tiffin").write_text(f'#!/bin/sh\nexec {uvx} -q --from git+{ROOT.as_uri()} tiffin "$@"')
    command.chmod(0o755)
    assert_the_command_serves(command, tmp_path / "work", tiny_classifier, PYTHONPATH="")
