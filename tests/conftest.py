import functools
import os
import shutil
import subprocess

import pytest
from hypothesis import settings

from benchmarks.servers import BENTOML, ROOT
from tests import tiny_media_models, tiny_models
from tests.containers import only_bento
from tests.language import Reference
from tests.support import KEY, MINILM, RESNET, SMOL, SST2, WHISPER, Exports, Loaded, serving
from tiffin.config.settings import Settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")

# A developer's own settings must not reach the servers under test.
KEPT = {"hf_home", "xdg_cache_home", "hf_token", "hf_hub_token", "tiffin_cache_dir"}
for name in Settings.model_fields.keys() - KEPT:
    os.environ.pop(name.upper(), None)
os.environ["HF_DEVICE"] = "cpu"
os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported


def pytest_configure(config):
    Exports.every = config.option.markexpr != "not slow"


@pytest.fixture(scope="session")
def classifier():
    with serving(SST2) as server:
        yield server


@pytest.fixture(scope="session")
def embedder():
    with serving(MINILM) as server:
        yield server


@pytest.fixture(scope="session")
def image_classifier():
    with serving(RESNET) as server:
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
    """An embedder, a reranker and a chat model, behind a key."""
    with serving("", TIFFIN_MODELS="examples/retrieval/models.yaml", TIFFIN_API_KEY=KEY) as server:
        server.headers = {"X-API-Key": KEY}
        yield server


@pytest.fixture(scope="session")
def smol_reference():
    return Reference(SMOL)


@pytest.fixture(scope="session")
def loaded():
    return functools.cache(Loaded)


@pytest.fixture(scope="session")
def tiny_classifier(tmp_path_factory):
    return tiny_models.save(tmp_path_factory.mktemp("tiny-classifier"), "BertForSequenceClassification")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a model of tiny_media_models, by its name."""
    return functools.cache(lambda name: tiny_media_models.build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def bento(tmp_path_factory):
    """Built from a checkout that holds a secret, and is then deleted."""
    folder = tmp_path_factory.mktemp("bento")
    checkout = shutil.copytree(ROOT, folder / "checkout", ignore=shutil.ignore_patterns(".*"))
    (checkout / ".env").write_text("HF_TOKEN=secret")
    env = {**os.environ, "BENTOML_HOME": str(folder), "BENTOML_DO_NOT_TRACK": "true", "WORKERS": "bad"}
    subprocess.run([*BENTOML, "build"], cwd=checkout, env=env, check=True)
    shutil.rmtree(checkout)
    return only_bento(folder, "tiffin-server")
