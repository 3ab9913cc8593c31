"""These servers and this bento are made once, and shared by the whole run."""

import os
import shutil
import subprocess

import pytest

from benchmarks.servers import BENTOML, ROOT
from tests.helpers.containers import only_bento
from tests.helpers.servers import KEY, serving
from tests.support import MINILM, SMOL, SST2, WHISPER


@pytest.fixture(scope="session")
def classifier():
    with serving(SST2) as server:
        yield server


@pytest.fixture(scope="session")
def embedder():
    with serving(MINILM) as server:
        yield server


@pytest.fixture(scope="session")
def image_classifier(tiny):
    with serving(tiny("resnet")) as server:
        yield server


@pytest.fixture(scope="session")
def transcriber():
    with serving(WHISPER) as server:
        yield server


@pytest.fixture(scope="session")
def chat_server():
    with serving(SMOL, TIFFIN_PROMPTS="examples/prompts/prompts.yaml") as server:
        yield server


@pytest.fixture(scope="session")
def several():
    """Serves two embedders, a reranker and a chat model behind a key."""
    with serving("", TIFFIN_MODELS="examples/retrieval/models.yaml", TIFFIN_API_KEY=KEY) as server:
        server.headers = {"X-API-Key": KEY}
        yield server


@pytest.fixture(scope="session")
def bento(tmp_path_factory):
    """Builds a bento from a checkout that holds a secret, and then deletes the checkout."""
    folder = tmp_path_factory.mktemp("bento")
    checkout = shutil.copytree(ROOT, folder / "checkout", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    (checkout / ".env").write_text("HF_TOKEN=secret")
    env = {**os.environ, "BENTOML_HOME": str(folder), "BENTOML_DO_NOT_TRACK": "true", "WORKERS": "bad"}
    subprocess.run([*BENTOML, "build"], cwd=checkout, env=env, check=True)
    shutil.rmtree(checkout)
    return only_bento(folder, "tiffin-server")
