"""Starting, failing to start, and stopping."""

import os
import shlex
import shutil
import sys

import psutil
import pytest

from benchmarks.servers import BENTOML, TIFFIN, Server
from tests.support import SST2, call, eventually, frozen, get, in_progress, metric, processes, receive, send, serving

FINE = {"inputs": "fine"}


def running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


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
    wanted = {"model_id": SST2, "task": "text-classification", "engine": "onnx", "max_input_length": 512}
    assert info.items() >= wanted.items()
    curl = shlex.split(next(line for line in classifier.log.splitlines() if line.startswith("  curl")))
    assert curl[1] == classifier.url
    assert call(classifier, curl[-1].encode()).json[0]["label"] == "POSITIVE"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_the_runner_holds_model_libraries(classifier):
    def libraries(role):
        paths = " ".join(each.path for each in processes(classifier, role)[0].memory_maps())
        return [name for name in ("onnxruntime", "libtorch", "tokenizers") if name in paths]

    assert [libraries(role) for role in ("front", "model", "runner")] == [[], [], ["onnxruntime", "tokenizers"]]


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"WORKERS": "many"}, "WORKERS='many' is not valid"),
        ({"HF_MODEL_DIR": "/no/such/folder"}, "set HF_MODEL_ID"),
        ({"HF_MODEL_ID": "not an id"}, "not a Hub id"),
        ({"HF_MODEL_ID": SST2, "HF_TASK": "classify", "WORKERS": "2"}, "set HF_TASK to one of"),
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


def test_a_dead_runner_fails_its_requests_clearly_and_is_replaced(tiny_classifier):
    with serving(tiny_classifier, LOG_LEVEL="error") as server:
        wanted = call(server, FINE).json
        [runner] = processes(server, "runner")
        runner.suspend()
        connection = send(server, FINE)
        eventually(lambda: metric(server, "bentoml_service_adaptive_batch_size_count") == 2)
        runner.kill()
        lost = receive(connection)
        assert (lost.status, lost.headers["Retry-After"]) == (503, "1")
        assert call(server, FINE).json == wanted
        assert "status=200" not in server.log

        [runner] = processes(server, "runner")
        processes(server, "model")[0].kill()
        eventually(lambda: not running(runner))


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
