import pytest

from tests.helpers.language import Reference
from tests.support import GPT2


@pytest.fixture(scope="session")
def gpt2_reference():
    return Reference(GPT2)
