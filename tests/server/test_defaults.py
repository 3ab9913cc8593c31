"""These test whom a server lets in by default, what it refuses, and how it ends."""

import os
import pickle
import socket
import sys

import psutil
import pytest
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer

from benchmarks.servers import BENTOML, Server
from tests.helpers.jobs import echo_model
from tests.helpers.platforms import invoke_endpoint
from tests.helpers.servers import call, get, processes, running
from tests.support import MINILM, SST2, close_to, eventually

LONG = "good " * 998


def test_a_server_keeps_to_loopback_has_its_port_alone_and_dies_with_its_supervisor():
    env, command = {"HF_MODEL_ID": SST2, "PORT": "{port}"}, (*BENTOML, "serve")
    with Server(env, command) as server:
        server.wait_until_ready()
        (worker,) = processes(server, "front")
        assert [x.laddr.ip for x in worker.net_connections("tcp") if x.status == "LISTEN"] == ["127.0.0.1"]
        ports = {x.laddr.port for _, each in server.processes() for x in each.net_connections("tcp") if not x.raddr}
        assert ports == {int(server.url.rpartition(":")[2])}
        eventually(lambda: "It listens on 127.0.0.1, for this machine only" in server.log)

        with Server({**env, "PORT": server.url.rpartition(":")[2]}, command) as second:
            assert second.process.wait(60) == 1
            assert len(second.log.splitlines()) == 1 and "Address already in use" in second.log

        children = psutil.Process(server.process.pid).children(recursive=True)
        server.process.kill()
        try:
            eventually(lambda: not any(map(running, children)), timeout=30)
        finally:
            for child in filter(running, children):
                child.kill()


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_the_model_service_loads_no_pickle(classifier, tmp_path):
    (model,) = processes(classifier, "model")
    path = next(x.laddr for x in model.net_connections("unix") if x.laddr.endswith(".sock"))
    body = pickle.dumps(Planted(str(tmp_path / "ran")))
    for api in ("predict", "status", "stream"):
        for kind, status in (("application/vnd.bentoml+pickle", b"415"), ("application/vnd.tiffin+msgpack", b"400")):
            with socket.socket(socket.AF_UNIX) as caller:
                caller.connect(path)
                head = f"POST /{api} HTTP/1.1\r\nHost: a\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n"
                caller.sendall(head.encode() + body)
                assert caller.recv(100).split()[1] == status
    assert not (tmp_path / "ran").exists()


def test_a_huge_header_is_refused(classifier):
    assert call(classifier, {"inputs": "a"}, headers={"X-Filler": "x" * (130 << 10)}).status == 431


def test_each_route_for_embeddings_cuts_as_the_server_that_it_replaces(embedder):
    assert call(embedder, {"input": LONG}, "/v1/embeddings").status == 400
    asked = [
        ({"input": LONG, "truncate": True}, "/v1/embeddings"),
        ({"inputs": LONG}, "/embed"),
        ({"inputs": LONG}, "/"),
    ]
    assert [call(embedder, *each).headers["X-Truncated"] for each in asked] == ["1"] * 3


def test_a_cut_reaches_sagemakers_callers(embedder):
    _, attributes = invoke_endpoint(embedder, LONG.encode(), "text/plain")
    assert attributes.pop("request_id") and attributes == {"batch_size": "1", "truncated": "1"}
    as_lines = {"Content-Type": "text/plain", "Accept": "application/jsonlines"}
    lines = call(embedder, f"tea\n{LONG}".encode(), "/invocations", as_lines).body.splitlines()
    assert [b'"truncated":true' in line for line in lines] == [False, True]


def test_a_sagemaker_call_whose_records_all_fail_fails(classifier):
    as_lines = {"Content-Type": "application/jsonlines", "Accept": "application/jsonlines"}
    assert [call(classifier, x, "/invocations", as_lines).status for x in (b'{\n"fine"', b"{\n[")] == [200, 400]


def test_token_ids_are_embedded_only_if_the_caller_says_whose_they_are(embedder):
    ids = AutoTokenizer.from_pretrained(MINILM)("Green tea")["input_ids"]
    assert (
        "check_embedding_ctx_length=False"
        in call(embedder, {"input": [ids]}, "/v1/embeddings").json["error"]["message"]
    )
    (got,) = call(embedder, {"input": [ids], "model_token_ids": True}, "/v1/embeddings").json["data"]
    assert got["embedding"] == close_to(SentenceTransformer(MINILM, device="cpu").encode("Green tea"))


def test_tokens_are_listed_without_torch(embedder):
    (tokens,) = call(embedder, {"inputs": "Green [SEP] tea"}, "/tokenize").json
    assert [each["id"] for each in tokens] == AutoTokenizer.from_pretrained(MINILM)("Green [SEP] tea")["input_ids"]
    assert get(embedder, "/info").json["engine"] == "numba"
    if sys.platform == "linux":
        assert not any("libtorch" in each.path for each in processes(embedder, "runner")[0].memory_maps())


@pytest.mark.slow
def test_a_server_starts_with_a_home_that_cannot_be_written(tmp_path):
    command = ("env", "-u", "BENTOML_HOME", sys.executable, "-c", "from tiffin.cli import main; main()", "serve")
    env = {
        "HOME": str(tmp_path / "file" / "home"),
        "HF_MODEL_DIR": str(echo_model(tmp_path / "model")),
        "PORT": "{port}",
    }
    (tmp_path / "file").touch()
    with Server(env, command) as server:
        server.wait_until_ready()
        assert call(server, {"inputs": 1}).status == 200 and "Traceback" not in server.log
