"""Every tier uses these fixtures. Each imports torch only when it runs, so that the unit tier starts quickly."""

import functools
import os

import pytest
from hypothesis import settings

from tests.helpers.jobs import echo_model
from tests.support import SMOL, Loaded
from tiffin import cli
from tiffin.config.settings import Settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")

# A developer's own settings must not reach the servers under test.
KEPT = {"hf_home", "xdg_cache_home", "hf_token", "hf_hub_token", "tiffin_cache_dir"}
for name in Settings.model_fields.keys() - KEPT:
    os.environ.pop(name.upper(), None)
os.environ["HF_DEVICE"] = "cpu"
os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported


@pytest.fixture(scope="session")
def smol_reference():
    from tests.helpers.language import Reference

    return Reference(SMOL)


@pytest.fixture(scope="session")
def loaded():
    return functools.cache(Loaded)


@pytest.fixture(scope="session")
def tiny_classifier(tmp_path_factory):
    from tests.helpers import tiny_models

    return tiny_models.save(tmp_path_factory.mktemp("tiny-classifier"), "BertForSequenceClassification")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Returns the folder of a model of tiny_media_models, given its name."""
    from tests.helpers import tiny_media_models

    return functools.cache(lambda name: tiny_media_models.build(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def batch(tmp_path, capsys):
    """Runs the command in this process, and returns its exit code and what it said."""

    def run(source, output, *options, model=None):
        files = ["-i", tmp_path / source, "-o", tmp_path / output]
        code = cli.main(["batch", *map(str, ["--model", model or tmp_path / "model", *files, *options])])
        return code, capsys.readouterr().err

    echo_model(tmp_path / "model")
    return run
