"""A real server runs the Triton engine under its interpreter."""

import os
import sys

import pytest
from sentence_transformers import SentenceTransformer

from benchmarks.servers import LOOPBACK, Server
from tests.helpers.completions import user
from tests.helpers.language import Reference, tiny_language_model
from tests.helpers.openai_client import client_of
from tests.helpers.servers import call, call_all, frozen, get, metric, receive, send, serving
from tests.support import MINILM, SMOL, TEXTS, close_to, eventually

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

CRASH = """
import os, sys
sys.addaudithook(lambda event, given: event == "import" and given[0].endswith("cuda.kernels.attention") and os.abort())
"""
FAULTY_ACCESS = """
import sys

def plant(event, given):
    if event == "import" and given[0].endswith("cuda.decoder"):
        from tiffin.engines.generation import paged
        pack = paged.pack_step

        def faulty(chunks):
            if any(chunk.sequence.tokens[:3] == [7, 7, 7] for chunk in chunks):
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            return pack(chunks)

        paged.pack_step = faulty

sys.addaudithook(plant)
"""


def test_a_real_embedder():
    command = (os.path.join(os.path.dirname(sys.executable), "tiffin"), "serve", MINILM, *LOOPBACK)
    with Server({"TIFFIN_ENGINE": "triton"}, command) as server:
        server.wait_until_ready()
        assert get(server, "/info").json["engine"] == "triton"
        got = [answer.json["embeddings"] for answer in call_all(server, [{"inputs": text} for text in TEXTS])]
    assert got == close_to(SentenceTransformer(MINILM, device="cpu").encode(TEXTS), 1e-4)


def test_a_real_chat_model(smol_reference):
    with serving(SMOL, TIFFIN_ENGINE="triton", TIFFIN_MAX_BATCH_SIZE="2") as server:
        info, messages = get(server, "/info").json, user("Name a spice.")
        assert (info["engine"], info["generation_path"]) == ("triton", "native")
        chunks = client_of(server).chat.completions.create(
            model=SMOL, messages=messages, max_tokens=6, temperature=0, stream=True
        )
        assert "".join(each.choices[0].delta.content or "" for each in chunks) == smol_reference.text(messages, 6)


def test_a_kernel_that_kills_the_runner_leaves_torch_serving(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(CRASH)
    folder = tiny_language_model(tmp_path / "model", "LlamaForCausalLM")
    with serving(folder, TIFFIN_ENGINE="triton", PYTHONPATH=str(tmp_path)) as server:
        info = get(server, "/info").json
        assert info["engine"] == "torch" and "while it tried the Triton engine" in info["engine_reason"]
        assert server.log.count(info["engine_reason"]) == 1
        answer = call(server, {"inputs": "fox", "parameters": {"max_new_tokens": 4, "return_full_text": False}})
    assert answer.json == [{"generated_text": Reference(folder).text("fox", 4)}]


def test_a_request_that_breaks_the_device_fails_alone(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTY_ACCESS)
    folder = tiny_language_model(tmp_path / "model", "LlamaForCausalLM", num_hidden_layers=1)
    with serving(folder, TIFFIN_ENGINE="triton", PYTHONPATH=str(tmp_path)) as server:
        with frozen(server):
            bodies = [{"prompt": ids, "max_tokens": 3, "temperature": 0} for ids in ([30, 31], [7, 7, 7], [40])]
            waiting = [send(server, body, "/v1/completions") for body in bodies]
            eventually(lambda: metric(server, "inf_queue_size") == 3)
        assert [receive(each).status for each in waiting] == [200, 500, 200]
        assert get(server, "/info").json["engine"] == "triton"
