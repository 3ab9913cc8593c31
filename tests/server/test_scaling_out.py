"""The two services run apart, as they do on BentoCloud."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
import transformers

from benchmarks.servers import LOOPBACK, ROOT, Server, free_port
from tests.helpers.servers import call, get, metric
from tests.support import close_to, eventually

NGINX = shutil.which("nginx", path=os.environ["PATH"] + ":/usr/sbin")


def service(bento, folder, name, env, *more):
    """Starts a service with a copy of the bento, a home and a temporary folder of its own."""
    own = shutil.copytree(bento, folder / "bento")
    start = (sys.executable, "-m", "bentoml_cli._internal.start", "start-http-server", str(own))
    disk = dict.fromkeys(("HOME", "HF_HOME", "TMPDIR", "TIFFIN_CACHE_DIR"), str(folder))
    return Server({**disk, **env}, (*start, "--service-name", name, *LOOPBACK, *more), cwd=own)


def balancer(folder, replicas):
    port, text = free_port(), (ROOT / "deploy/nginx.conf").read_text()
    for stated, own in {3001: urlsplit(replicas[0].url).port, 3002: urlsplit(replicas[1].url).port, 3010: port}.items():
        text = text.replace(f":{stated};", f":{own};")
    paths = "".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ access_log off; {paths}\n{text} }}"
    (folder / "nginx.conf").write_text(main)
    server = Server({}, (NGINX, "-e", "stderr", "-c", str(folder / "nginx.conf")))
    server.url = f"http://127.0.0.1:{port}"
    return server


@pytest.mark.slow
@pytest.mark.skipif(not NGINX, reason="needs nginx")
def test_two_model_replicas_share_the_work_and_one_may_leave(bento, tiny_classifier, tmp_path):
    texts = [f"text {number}" for number in range(600)]
    wanted = close_to([[each] for each in transformers.pipeline("text-classification", str(tiny_classifier))(texts)])
    env = {"HF_MODEL_ID": str(tiny_classifier), "TIFFIN_ENGINE": "torch", "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack, ThreadPoolExecutor(32) as pool:
        replicas = [stack.enter_context(service(bento, tmp_path / name, "Model", env)) for name in "ab"]
        nginx = stack.enter_context(balancer(tmp_path, replicas))
        for each in (*replicas, nginx):
            each.wait_until_ready("/readyz")
        depends = ("--depends", f"Model={nginx.url}")
        front = stack.enter_context(service(bento, tmp_path / "f", "Front", {}, *depends))
        front.wait_until_ready()

        def answers():
            return pool.map(lambda text: call(front, {"inputs": text}).json, texts)

        assert list(answers()) == wanted
        shares = [metric(each, "tiffin_batch_items_sum") for each in replicas]
        assert sum(shares) == len(texts) and min(shares) > 30
        calls = sum(metric(each, "bentoml_service_request_total", 'endpoint="/predict"') for each in replicas)
        assert calls == len(texts)

        running = answers()
        first = next(running)
        replicas[0].process.terminate()
        assert [first, *running] == wanted
        assert replicas[0].process.wait(60) == 0
        assert len(call(front, {"inputs": texts}).json) == len(texts)

        replicas[1].process.terminate()
        assert replicas[1].process.wait(60) == 0
        assert call(front, {"inputs": "a"}).status == 503
        eventually(lambda: get(front, "/health")[::2] == (503, b"unavailable"))
