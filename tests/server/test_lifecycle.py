"""A server starts, fails to start and stops cleanly."""

import asyncio
import os
import shlex
import shutil
import sys

import pytest

from benchmarks import trials
from benchmarks.servers import BENTOML, ROOT, TIFFIN, Server
from tests.helpers.openai_client import client_of
from tests.helpers.puppet import calls, puppet
from tests.helpers.servers import call, frozen, get, in_progress, metric, processes, receive, running, send, serving
from tests.support import GPT2, SST2, eventually

FINE = {"inputs": "fine"}


def test_a_cold_server_says_loading_and_keeps_the_requests_that_come_meanwhile(tiny_classifier):
    env = {"HF_MODEL_DIR": str(tiny_classifier), "PORT": "{port}", "TIFFIN_ENGINE": "torch"}
    with Server(env, (*BENTOML, "serve", "--host", "127.0.0.1")) as server:
        eventually(lambda: processes(server, "runner"))
        with frozen(server):
            for path in ("/", "/health"):
                assert get(server, path)[::2] == (503, b"loading")
            assert (get(server, "/readyz").status, get(server, "/livez").status) == (503, 200)
            assert get(server, "/info").json["status"] == "loading"
            connections = [send(server, {"inputs": ["a slow request"] * 10 * size}) for size in range(1, 9)]
            eventually(lambda: in_progress(server) == 8)
        assert [receive(connection).status for connection in connections] == [200] * 8
        server.wait_until_ready()
        assert get(server, "/info").json["engine_reason"] == "TIFFIN_ENGINE=torch"

        started = [process for _, process in server.processes()]
        server.process.terminate()
        assert server.process.wait(60) == 0
        eventually(lambda: not any(map(running, started)))
        assert "Traceback" not in server.log


def test_info_and_the_logged_curl_line(classifier):
    info = get(classifier, "/info").json
    wanted = {"model_id": SST2, "task": "text-classification", "engine": "numba", "max_input_length": 512}
    assert info.items() >= wanted.items()
    curl = shlex.split(next(line for line in classifier.log.splitlines() if line.startswith("  curl")))
    assert curl[1] == classifier.url
    assert call(classifier, curl[-1].encode()).json[0]["label"] == "POSITIVE"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_the_runner_holds_model_libraries(classifier):
    def libraries(role):
        paths = " ".join(each.path for each in processes(classifier, role)[0].memory_maps())
        return [name for name in ("llvmlite", "onnxruntime", "libtorch", "tokenizers") if name in paths]

    assert (call(classifier, FINE).status, get(classifier, "/docs.json").status) == (200, 200)
    assert [libraries(role) for role in ("front", "model", "runner")] == [[], [], ["llvmlite", "tokenizers"]]


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"WORKERS": "many"}, "WORKERS='many' is not valid"),
        ({"HF_MODEL_DIR": "/no/such/folder"}, "set HF_MODEL_ID"),
        ({"HF_MODEL_ID": "not an id"}, "not a Hub id"),
        pytest.param(
            {"HF_MODEL_ID": SST2, "HF_TASK": "classify", "WORKERS": "2"},
            "set HF_TASK to one of",
            marks=pytest.mark.slow,
        ),
        ({"HF_MODEL_ID": "acme/absent", "HF_HUB_OFFLINE": "1", "BENTOML_CONTAINERIZED": "true"}, "no whole copy"),
    ],
)
def test_a_bad_start_ends_with_one_line(env, cause):
    with Server(env) as server:
        assert_ends_with(server, cause)


@pytest.mark.slow
def test_broken_weights_end_the_server_and_are_not_blamed_on_the_export(tiny_classifier, tmp_path):
    folder = shutil.copytree(tiny_classifier, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"half a file")
    with Server({"HF_MODEL_DIR": str(folder), "TIFFIN_CACHE_DIR": str(tmp_path)}) as server:
        assert_ends_with(server, "did not load")
    assert not list(tmp_path.rglob("verdict.json"))


def assert_ends_with(server, cause):
    assert server.process.wait(300) == 1
    last = server.log.splitlines()[-1]
    assert last.startswith("Tiffin cannot start: ")
    assert cause in last
    assert "Traceback" not in server.log


def test_sigterm_refuses_new_work_and_finishes_all_that_was_accepted(tmp_path):
    model = puppet(tmp_path / "model")
    with serving(model, LOG_LEVEL="error") as server:
        started = [process for _, process in server.processes()]
        accepted = [send(server, {"inputs": str(at), "until": "go"}) for at in range(20)]
        accepted.append(unfinished := send(server, b'{"inputs"', headers={"Content-Length": "16"}))
        eventually(lambda: in_progress(server) == 21)
        server.process.terminate()
        eventually(lambda: get(server, "/health")[::2] == (503, b"stopping"))
        refused = call(server, FINE)
        assert (refused.status, refused.headers["Retry-After"], refused.headers["Connection"]) == (503, "1", "close")
        assert (get(server, "/readyz").status, metric(server, "inf_accepting")) == (503, 0)
        (running_one,) = eventually(lambda: calls(model)[1:])
        processes(server, "runner")[0].kill()
        unfinished.send(b': "20"}')
        (model / "go").touch()
        # Custom code is not called twice, so the one that the kill interrupted fails.
        answers = [each.json.get("echo", each.status) for each in map(receive, accepted)]
        assert answers == [500 if each == running_one else each for each in map(str, range(21))]
        assert server.process.wait(60) == 0
        assert not any(map(running, started))
        assert "status=200" not in server.log


@pytest.mark.slow
def test_sigterm_waits_no_longer_than_it_is_told(tmp_path):
    model = puppet(tmp_path / "model")
    with serving(model, GRACEFUL_TIMEOUT="1") as server:
        started = [process for _, process in server.processes()]
        endless = send(server, {"inputs": "endless", "until": "never"})
        eventually(lambda: "endless" in calls(model))
        server.process.terminate()
        answer = receive(endless)
        assert (answer.status, "GRACEFUL_TIMEOUT" in answer.json["error"]) == (503, True)
        assert server.process.wait(60) == 0
        eventually(lambda: not any(map(running, started)))


@pytest.mark.slow
def test_sigterm_lets_a_stream_end():
    with serving(GPT2) as server:
        options = {"model": "any", "prompt": "Once", "max_tokens": 200, "temperature": 0}
        wanted = client_of(server).completions.create(**options).choices[0].text
        pieces = client_of(server).completions.create(**options, stream=True)
        first = next(pieces)
        server.process.terminate()
        assert "".join(piece.choices[0].text for piece in (first, *pieces)) == wanted
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_a_worker_that_stops_responding_is_replaced(tmp_path):
    with serving(model := puppet(tmp_path / "model"), TIMEOUT="2") as server:
        [worker], [runner] = processes(server, "model"), processes(server, "runner")
        held = send(server, {"inputs": "held", "until": "never"})
        eventually(lambda: "held" in calls(model))
        worker.suspend()
        assert receive(held).status == 503
        eventually(lambda: not running(worker) and not running(runner))
        assert call(server, FINE).json["echo"] == "fine"


@pytest.mark.slow
def test_a_short_soak_then_kills_then_sigterm_under_load(tmp_path):
    subject = trials.Workload(list(map(str, range(100))), lambda text, answer: answer["echo"] == text)
    with serving(puppet(tmp_path / "model", batched=True), DISCARD_LEFT="1") as server:
        assert {*asyncio.run(trials.soak(server, subject, 64, 5)).outcomes} - {"abandoned"} == {"right", "bad: 400"}
        assert {*asyncio.run(trials.kill_runners(server, subject, 64, 3))} == {"right"}
        ended = asyncio.run(trials.terminate(server, subject, 64, 0.2))
        assert {*ended} - {"refused", "unaccepted"} == {"right", "exit code 0"}


@pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")
@pytest.mark.slow
def test_threads_follow_the_cpus_that_the_server_may_use(tiny_classifier):
    one_cpu = ("taskset", "-c", str(min(os.sched_getaffinity(0))))
    with Server({"HF_MODEL_DIR": str(tiny_classifier)}, (*one_cpu, *TIFFIN)) as server:
        server.wait_until_ready()
        assert get(server, "/info").json["threads"] == 1


@pytest.mark.slow
def test_development_mode_serves_too(tiny_classifier):
    with Server({"HF_MODEL_DIR": str(tiny_classifier)}, (*TIFFIN, "--development")) as server:
        server.wait_until_ready()
        assert call(server, FINE).json[0].keys() == {"label", "score"}


@pytest.mark.slow
def test_a_server_ends_with_one_line_if_a_private_name_is_gone(tiny_classifier, tmp_path):
    rename = "from bentoml._internal.marshal.dispatcher import CorkDispatcher\ndel CorkDispatcher._get_inputs\n"
    (tmp_path / "sitecustomize.py").write_text(rename)
    with Server({"HF_MODEL_DIR": str(tiny_classifier), "PYTHONPATH": f"{tmp_path}:{ROOT}"}) as server:
        assert server.process.wait(300) == 1
        assert "Tiffin cannot start: CorkDispatcher._get_inputs is missing" in server.log.splitlines()[-1]


def test_a_missing_file_ends_the_server_with_one_line():
    with Server({"HF_MODEL_ID": "a/b", "TIFFIN_PROMPTS": "nowhere.yaml"}) as server:
        assert server.process.wait(60) == 1
        assert "Tiffin cannot start: TIFFIN_PROMPTS" in server.log and "Traceback" not in server.log
