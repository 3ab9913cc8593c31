"""Each example runs as its docstring says."""

import os
import re
import shlex
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from benchmarks.servers import ROOT, Server
from tests.helpers.servers import KEY, call
from tests.support import close_to


def example_server(name):
    """Returns the server and the request that the example's own docstring gives."""
    (file,) = (ROOT / "examples" / name).rglob("*.py")
    start, curl = (shlex.split(line) for line in re.findall(r"^(?:HF_|curl).*", file.read_text(), re.MULTILINE))
    headers = dict(curl[at + 1].split(": ") for at, word in enumerate(curl) if word == "-H")
    request = (curl[-1].encode(), urlsplit("//" + curl[1]).path or "/", headers)
    return Server(dict(word.split("=") for word in start[:-2])), request


@pytest.mark.slow
def test_pinned_requirements_are_installed_once_and_for_the_runner_alone():
    for again in (False, True):
        server, request = example_server("endpoint_handler")
        with server:
            server.wait_until_ready()
            assert call(server, *request).json["answer"] == "nectar"
            assert not (again and "Installing" in server.log)
            mapped = {role: str(process.memory_maps()) for role, process in server.processes()}
            assert [role for role, maps in mapped.items() if "/requirements/" in maps] == ["runner"]


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("batched_handler", b'{"label":"POSITIVE"}'),
        ("legacy_pipeline", b'{"happy":true}'),
        ("sagemaker_hooks", b"POSITIVE"),
    ],
)
@pytest.mark.slow
def test_an_example_runs_as_it_says(name, wanted):
    server, request = example_server(name)
    with server:
        server.wait_until_ready()
        assert call(server, *request).body == wanted


@pytest.mark.slow
def test_the_array_hooks_example_embeds_as_the_library_does():
    from sentence_transformers import SentenceTransformer

    wanted = SentenceTransformer("intfloat/e5-small-v2", device="cpu").encode(["query: What do pandas eat?"])
    server, request = example_server("array_hooks")
    with server:
        server.wait_until_ready()
        assert call(server, *request).json == close_to({"embeddings": wanted})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("question", "source"),
    [("Where can I leave my bike?", "Bicycles can be left"), ("What is Harbour?", "The guest network")],
)
def test_the_retrieval_example_finds_a_note_by_its_meaning_and_by_a_name(several, question, source):
    command = [sys.executable, ROOT / "examples/retrieval/ask.py", question, "--url", several.url]
    printed = subprocess.check_output(command, env=os.environ | {"TIFFIN_API_KEY": KEY}, text=True)
    assert printed.splitlines()[-1].startswith(f"Source: {source}")
