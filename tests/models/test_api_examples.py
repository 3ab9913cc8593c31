"""The examples in /docs.json work for the tasks that have no server of their own in the tests."""

import pytest

from tests.helpers.api_document import tried_examples
from tests.helpers.in_process import front
from tests.support import GPT2, MINILM, NER, SQUAD, T5

TINY = ["tapas", "vits", "clip", "segformer", "vilt", "blip_captions", "sound_classifier", "swin2sr", "llava"]
REAL = [(NER,), (SQUAD,), (GPT2,), (T5, "summarization"), (T5, "translation"), (MINILM, "sentence-similarity")]


@pytest.mark.slow
@pytest.mark.parametrize("model", [*TINY, *REAL, ("cross-encoder/ms-marco-MiniLM-L6-v2",)], ids=str)
def test_other_tasks_examples_work(loaded, tiny, model):
    with front(loaded(tiny(model)) if isinstance(model, str) else loaded(*model)) as server:
        assert "/" in tried_examples(server)
