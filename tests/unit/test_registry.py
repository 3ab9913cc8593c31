"""The registry finds each handler."""

from pathlib import Path

import pytest

from tiffin.runner import registry
from tiffin.runner.registry import find_handler


def test_each_handler_that_takes_parameters_declares_them():
    assert {each.__name__ for each in registry._handlers() if not each.parameters} == {"AnyPipeline", "Upscaling"}


@pytest.mark.parametrize(
    ("alias", "task"), [("sentiment-analysis", "text-classification"), ("text-ranking", "sentence-ranking")]
)
def test_aliases(alias, task):
    assert find_handler(alias, "from HF_TASK", Path())[0] == task
