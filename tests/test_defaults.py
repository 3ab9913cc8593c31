"""What a server does on its defaults: whom it lets in, what it refuses, and how it ends."""

import os
import pickle
import socket
import sys

import numpy as np
import psutil
import pytest
from sentence_transformers import SentenceTransformer, models
from transformers import AutoTokenizer, pipeline

from benchmarks.servers import BENTOML, Server
from tests import tiny_models
from tests.in_process import front
from tests.jobs import echo_model
from tests.support import MINILM, SST2, Loaded, call, close_to, eventually, get, processes, refusal, running
from tests.test_native_encoders import saved
from tiffin.config.settings import Settings
from tiffin.messages import Request

LONG = "good " * 998


@pytest.mark.parametrize(
    ("variables", "host"),
    [
        ({}, "127.0.0.1"),
        ({"sagemaker_region": "a notebook's"}, "127.0.0.1"),
        ({"bentoml_containerized": "true"}, "0.0.0.0"),
        ({"azureml_model_dir": "/model"}, "0.0.0.0"),
        ({"sagemaker_bind_to_port": 8080}, "0.0.0.0"),
        ({"aip_mode": "PREDICTION", "aip_health_route": "/h", "aip_predict_route": "/p"}, "0.0.0.0"),
    ],
)
def test_only_a_container_or_a_cloud_opens_the_port(variables, host):
    assert Settings(**variables).listen_host == host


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


def test_a_long_text_is_cut_for_a_classifier_only_if_someone_asks(loaded):
    model, wanted = loaded(SST2), pipeline("text-classification", SST2, device="cpu")(LONG, truncation=True)
    assert "1000 tokens, which is longer than the model's limit of 512" in refusal(model, LONG)
    assert "at least" in refusal(model, LONG * 100)
    assert model.ask(LONG, truncation=True) == model.ask(LONG, max_length=512) == close_to(wanted)
    assert Loaded(SST2, tiffin_auto_truncate=True).ask(LONG) == close_to(wanted)


@pytest.mark.parametrize(
    ("class_name", "task"), [("BertModel", "feature-extraction"), ("BertForMaskedLM", "fill-mask")]
)
def test_other_encoders_tasks_refuse_a_long_text_as_their_pipelines_do(tmp_path, class_name, task):
    tokenizer = tiny_models.tokenizer()
    tokenizer.add_special_tokens({"mask_token": "[MASK]"})
    model, text = (
        Loaded(tiny_models.save(tmp_path, class_name, tokenizer), task, tiffin_engine="torch"),
        "[MASK]" + " a" * 97,
    )
    assert "100 tokens, which is longer than the model's limit of 96" in refusal(model, text)
    assert model.replies([Request(text, {"truncation": True})])[0].truncated == 1


def test_each_route_for_embeddings_cuts_as_the_server_that_it_replaces(embedder):
    assert call(embedder, {"input": LONG}, "/v1/embeddings").status == 400
    asked = [
        ({"input": LONG, "truncate": True}, "/v1/embeddings"),
        ({"inputs": LONG}, "/embed"),
        ({"inputs": LONG}, "/"),
    ]
    assert [call(embedder, *each).headers["X-Truncated"] for each in asked] == ["1"] * 3


def test_a_cut_reaches_sagemakers_callers(embedder):
    headers = call(embedder, {"inputs": LONG}, "/invocations").headers
    assert headers["X-Amzn-SageMaker-Custom-Attributes"] == "truncated=1"
    as_lines = {"Content-Type": "text/plain", "Accept": "application/jsonlines"}
    lines = call(embedder, f"tea\n{LONG}".encode(), "/invocations", as_lines).body.splitlines()
    assert [b'"truncated":true' in line for line in lines] == [False, True]


def test_a_cut_reaches_vertex_ais_callers():
    with front(Loaded(MINILM, aip_mode="PREDICTION", aip_health_route="/h", aip_predict_route="/p")) as server:
        predictions = call(server, {"instances": ["tea", LONG]}, "/p").json["predictions"]
    assert [each.get("truncated") for each in predictions] == [None, True]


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


def test_a_file_is_not_embedded_as_text(loaded):
    assert "data: URI" in refusal(loaded(MINILM), "data:image/png;base64,iVBORw0KGgo=")
    assert loaded(MINILM).ask("data:image/png;base64, is how such a URI begins.")


def test_openais_vectors_have_unit_length_unless_the_caller_says_otherwise(tmp_path):
    modules = [models.Transformer(saved(tmp_path / "base", "BertModel")), models.Pooling(48)]
    (reference := SentenceTransformer(modules=modules, device="cpu")).save(str(tmp_path / "model"))
    with front(Loaded(tmp_path / "model", tiffin_engine="torch")) as server:
        got = [
            call(server, {"input": "tea", **x}, "/v1/embeddings").json["data"][0] for x in ({}, {"normalize": False})
        ]
    vector = reference.encode("tea")
    assert [each["embedding"] for each in got] == close_to([vector / np.linalg.norm(vector), vector])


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
