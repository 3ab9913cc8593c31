"""Media is fetched by URL from a file server that the test starts."""

import base64
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from tests.helpers.files import MEDIA
from tests.helpers.in_process import front
from tests.helpers.servers import call
from tests.support import Loaded, close_to
from tiffin.front import media_urls

IMAGE = (MEDIA / "text-total.jpg").read_bytes()
BASE64 = base64.b64encode(IMAGE).decode()


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        kind, _, rest = self.path[1:].partition("/")
        self.send_response({"to": 302, "missing": 404}.get(kind, 200))
        if kind == "to":
            self.send_header("Location", rest if rest.startswith(("http", "file")) else f"/{rest}")
        self.end_headers()
        time.sleep(kind == "slow")
        self.wfile.write(IMAGE * (kind == "image" or 3 * (kind == "large")))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hosts():
    """Starts one host that is listed, and one that is not."""
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Files) for _ in range(2)]
    for each in servers:
        each.asked, each.host = [], f"127.0.0.1:{each.server_port}"
        threading.Thread(target=each.serve_forever, daemon=True).start()
    yield SimpleNamespace(url=f"http://{servers[0].host}", listed=servers[0], other=servers[1])
    for each in servers:
        each.shutdown()
        each.server_close()


@pytest.fixture(scope="module")
def server(hosts, tiny):
    with front(Loaded(tiny("resnet"), tiffin_media_hosts=hosts.listed.host)) as started:
        yield started


def test_a_url_gives_what_its_file_would(server, hosts):
    wanted = call(server, {"inputs": BASE64}).json
    assert call(server, {"inputs": f"{hosts.url}/image/a%2Fb?sig=x%3D"}).json == close_to(wanted)
    assert hosts.listed.asked[-1] == "/image/a%2Fb?sig=x%3D"
    assert call(server, {"inputs": [BASE64, f"{hosts.url}/to/to/to/image"]}).json == close_to([wanted] * 2)


def test_limits_and_other_hosts(server, hosts, monkeypatch):
    monkeypatch.setattr(media_urls, "MAX_BYTES", 2 * len(IMAGE))
    for given, status, cause in [
        (f"http://{hosts.other.host}/image", 400, "TIFFIN_MEDIA_HOSTS"),
        (f"http://{hosts.listed.host}@{hosts.other.host}/image", 400, "TIFFIN_MEDIA_HOSTS"),
        (f"{hosts.url}/to/http://{hosts.other.host}/image", 400, "does not list"),
        (f"{hosts.url}/to/to/to/to/image", 400, "redirects more than 3 times"),
        (f"{hosts.url}/missing/secret", 400, "answered 404"),
        (f"{hosts.url}/large", 413, "larger than"),
        ([f"{hosts.url}/image"] * 3, 413, "larger than"),
        ([f"{hosts.url}/image"] * 65, 413, "64 URLs"),
    ]:
        answer = call(server, {"inputs": given})
        assert (answer.status, cause in answer.json["error"], "secret" in answer.json["error"]) == (status, True, False)
    monkeypatch.setattr(media_urls, "MAX_SECONDS", 0.1)
    assert "not fetched within" in call(server, {"inputs": f"{hosts.url}/slow"}).json["error"]
    assert hosts.other.asked == []


def test_a_chats_image_is_fetched_and_its_text_is_not(hosts, tiny):
    def said(image):
        parts = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": f"{hosts.url}/text"}]
        body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 4, "temperature": 0}
        return call(server, body, "/v1/chat/completions").json["choices"]

    with front(Loaded(tiny("llava"), tiffin_media_hosts=hosts.listed.host)) as server:
        assert said(f"{hosts.url}/image") == said(f"data:image/jpeg;base64,{BASE64}")
    assert "/text" not in hosts.listed.asked
