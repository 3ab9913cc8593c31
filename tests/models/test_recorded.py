"""Our answers over HTTP equal the toolkit's recorded ones."""

import base64
import json

import pytest

from tests.helpers.files import MEDIA
from tests.helpers.in_process import front
from tests.helpers.servers import call
from tests.support import Loaded, close_to

LARGE = (
    "e5", "bart-large", "trocr", "flan", "summarization", "wav2vec2", "squad", "fill-mask", "SmolLM2",
)  # fmt: skip


def recordings():
    for file in sorted(MEDIA.parent.glob("*.jsonl")):
        yield pytest.param(file, id=file.stem, marks=[pytest.mark.slow] * any(name in file.stem for name in LARGE))


def with_files(value):
    if isinstance(value, list):
        return list(map(with_files, value))
    if isinstance(value, str) and value.startswith("base64:"):
        return base64.b64encode((MEDIA.parent / value.removeprefix("base64:")).read_bytes()).decode()
    return value


@pytest.mark.parametrize("file", list(recordings()))
def test_the_toolkits_recorded_answers(file):
    head, *cases = map(json.loads, file.read_text(encoding="utf-8").splitlines())
    assert cases
    with front(Loaded(head["env"]["HF_MODEL_ID"], head["env"]["HF_TASK"])) as server:
        for case in cases:
            if "file" in case:
                body = (MEDIA.parent / case["file"]).read_bytes()
            else:
                body = json.dumps({**case["json"], "inputs": with_files(case["json"]["inputs"])}).encode()
            answer = call(server, body, case["path"], {"Content-Type": "application/json", **(case["headers"] or {})})
            assert answer.json == close_to(case["response"], case.get("tolerance", 1e-3)), case["name"]
