import pytest

from tests.helpers.language import Reference
from tests.helpers.scripted import scripted_model
from tests.support import GPT2, Loaded


@pytest.fixture(scope="session")
def gpt2_reference():
    return Reference(GPT2)


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    return Loaded(scripted_model(tmp_path_factory.mktemp("scripted")), tiffin_engine="torch")
