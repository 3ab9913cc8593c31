"""Whatever is sent, no route answers 500 or hangs, and a refusal names the part of the request that is wrong."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import tiny_models
from tests.helpers.servers import call, serving
from tests.support import MARCO, MINILM, RESNET

FORM = b'--x\r\nContent-Disposition: form-data; name="inputs"; filename="a.csv"\r\n\r\ninputs\r\nhi\r\n--x--\r\n'
SEEDS = [
    ("application/json", b'{"inputs": ["a", "\\ud83d\\ude00"], "parameters": {"top_k": 1, "truncation": true}}'),
    ("application/jsonl", b'{"inputs": "a"}\n"b"\n'),
    ("text/csv; charset=utf-8", b'id;inputs\r\n1;"a ""b"""\r\n'),
    ("text/plain", "a\nb".encode("utf-16")),
    ("multipart/form-data; boundary=x", FORM),
]
HEADER = st.text(st.characters(min_codepoint=33, max_codepoint=255, exclude_characters="\x7f"), max_size=12)
# A refusal of each status must use one of these words.
CAUSES = {
    400: re.compile(r"\b(body|JSON|CSV|line|form|field|file|inputs|parameters?|charset|boundary|Content-Type)\b"),
    406: re.compile(r"\bAccept\b"),
    415: re.compile(r"\b(Content-Type|charset)\b"),
}
# These words of Python's mean that an exception was passed off as the caller's mistake.
OUR_FAULT = re.compile(r"\b[A-Z]\w+(Error|Exception)\b|NoneType|object (has no|is not)|unexpected keyword|operand")


@st.composite
def mutated(draw, original, pieces):
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(original)))
        original = original[:start] + draw(pieces) + original[start + draw(st.integers(0, 4)) :]
    return original


@settings(max_examples=300)
@given(st.data(), st.sampled_from(SEEDS))
def test_damaged_bodies_and_headers(classifier, data, seed):
    headers = {"Content-Type": seed[0], "Accept": "application/json;q=0.5, */*"}
    name = data.draw(st.sampled_from(list(headers)))
    whole = dict(headers), seed[1]
    headers[name] = data.draw(mutated(headers[name], HEADER))
    body = data.draw(mutated(seed[1], st.binary(max_size=4)))
    answer = call(classifier, body, headers=headers)
    if answer.status != 200:
        assert (headers, body) != whole and answer.status in CAUSES, answer.body
        assert CAUSES[answer.status].search(answer.json["error"]) and not OUR_FAULT.search(answer.json["error"])


@settings(max_examples=50)
@given(st.lists(st.text(min_size=1, max_size=20).filter(str.strip), min_size=1, max_size=3), st.booleans())
def test_any_short_texts_are_answered(classifier, texts, escaped):
    body = json.dumps({"inputs": texts}, ensure_ascii=escaped).encode()
    answer = call(classifier, body, headers={"Content-Type": "application/json"})
    assert answer.status == 200 and len(answer.json) == len(texts), answer.body


@pytest.mark.slow
@pytest.mark.parametrize("model", [MINILM, MARCO, "a language model", RESNET])
def test_schemathesis_finds_no_server_error(model, tmp_path):
    if model == "a language model":  # A real one would spend a quarter of an hour on filling its context.
        model = str(tiny_models.save(tmp_path / "model", "GPT2LMHeadModel", hidden_size=64))
    with serving(model, TIFFIN_PROMPTS="examples/prompts/prompts.yaml", ENABLE_TASK_ROUTE="1") as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/docs.json", "--seed", "0"]
        options = ["--checks", "not_a_server_error", "--max-examples", "25", "--request-timeout", "120"]
        # These read their bodies as POST / does, and each new task name would start a process.
        options += ["--phases", "coverage,fuzzing", "--exclude-path-regex", "pipeline|^/predict$|^/score$"]
        options += ["--report", "har", "--report-har-path", "calls.har"]
        done = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout[-6000:]
        assert "status=500" not in server.log and "status=200" in server.log
    responses = [each["response"] for each in json.loads((tmp_path / "calls.har").read_text())["log"]["entries"]]
    refusals = {each["content"]["text"] for each in responses if each["status"] == 400}
    assert refusals and not list(filter(OUR_FAULT.search, refusals))
