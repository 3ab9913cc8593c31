import os
import shutil
import subprocess
import sys
import tomllib

import pytest
import yaml

from benchmarks.servers import BENTOML, LOOPBACK, ROOT, Server
from tests.support import SST2, call, eventually, get, processes

LOVE = {"inputs": "I love it"}


@pytest.fixture
def checkout(tmp_path):
    copy = shutil.copytree(ROOT, tmp_path / "checkout", ignore=shutil.ignore_patterns(".*"))
    (copy / ".env").write_text("HF_TOKEN=secret")
    return copy


def test_the_bento_and_the_wheel_have_the_same_dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert yaml.safe_load((ROOT / "bentofile.yaml").read_text())["python"]["packages"] == project["dependencies"]


def test_a_bento_serves_by_tag_with_the_checkout_gone(checkout, tmp_path):
    home = {"BENTOML_HOME": str(tmp_path / "home"), "BENTOML_DO_NOT_TRACK": "true"}
    subprocess.run([*BENTOML, "build"], cwd=checkout, env={**os.environ, **home, "WORKERS": "bad"}, check=True)
    shutil.rmtree(checkout)
    [source] = (tmp_path / "home").glob("bentos/tiffin-server/*/src")
    assert {path.name for path in source.iterdir()} <= {
        "service.py",
        "tiffin",
        "handlers",
        "env",
        "examples",
        "LICENSE",
        "bentofile.yaml",
    }

    env = {**home, "HF_MODEL_ID": SST2, "WORKERS": "2", "PORT": "{port}"}
    with Server(env, (*BENTOML, "serve", "tiffin-server:latest", "--host", "127.0.0.1"), cwd=tmp_path) as server:
        server.wait_until_ready()
        assert call(server, LOVE).json[0]["label"] == "POSITIVE"
        eventually(lambda: len(processes(server, "runner")) == 2)
        assert str(source) in " ".join(processes(server, "runner")[0].cmdline())


def test_a_wheel_claims_one_name_and_serves(checkout, tmp_path):
    target, empty = tmp_path / "site", tmp_path / "empty"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", target, checkout], check=True)
    assert {path.name.split("-")[0] for path in target.iterdir()} == {"bin", "tiffin"}
    assert [path.name for path in (target / "bin").iterdir()] == ["tiffin"]
    empty.mkdir()
    command = (*BENTOML, "serve", "tiffin.service:Front", *LOOPBACK)
    with Server({"HF_MODEL_ID": SST2, "PYTHONPATH": str(target)}, command, cwd=empty) as server:
        server.wait_until_ready()
        assert call(server, LOVE).json[0]["label"] == "POSITIVE"


def start_service(name, *more):
    start = (sys.executable, "-m", "bentoml_cli._internal.start", "start-http-server")
    return (*start, ".", "--service-name", name, *LOOPBACK, *more)


@pytest.mark.slow
def test_the_services_run_as_separate_servers():
    with (
        Server({"HF_MODEL_ID": SST2}, start_service("Model")) as model,
        Server({}, start_service("Front", "--depends", f"Model={model.url}")) as front,
    ):
        front.wait_until_ready()
        assert get(model, "/readyz").status == 200
        assert call(front, LOVE).json[0]["label"] == "POSITIVE"
        assert len(call(front, {"inputs": ["good"] * 100}).json) == 100
        assert get(front, "/info").json["model_id"] == SST2
        stats = get(front, "/stats").json
        assert (stats["requests"], stats["items"]) == (2, 101)

        model.process.terminate()
        assert model.process.wait(60) == 0
        assert call(front, LOVE).status == 503
        eventually(lambda: get(front, "/health")[::2] == (503, b"unavailable"))
