"""The front's own small HTTP client calls aiohttp's server."""

import asyncio
import ssl
import subprocess
import tempfile
from contextlib import aclosing

import pytest
from aiohttp import web

from tiffin.front.client.http_client import HttpClient, StatusError


def with_server(check, keep_alive=60, scheme="file", tls=None):
    """Returns the number of connections that the check opened."""
    connections, events = set(), asyncio.Queue()

    async def answer(request):
        connections.add(request.transport)
        body, api = await request.read(), request.match_info["api"]
        if api == "die":
            request.transport.abort()
        if api == "stream":
            await (response := web.StreamResponse()).prepare(request)
            await response.write(b"first")
            try:
                await asyncio.Future()
            finally:
                events.put_nowait("left")
        response = web.Response(status=503 if api == "busy" else 200, body=request.headers["X-Key"].encode() + body * 3)
        if api == "close":
            response.force_close()
        return response

    async def run(path):
        app = web.Application(client_max_size=1 << 24)
        app.router.add_post("/{api}" if scheme == "file" else "/root/{api}", answer)
        await (runner := web.AppRunner(app, handler_cancellation=True)).setup()
        site = web.UnixSite(runner, path) if scheme == "file" else web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls)
        await site.start()
        url = f"file://{path}" if scheme == "file" else f"{scheme}://127.0.0.1:{runner.addresses[0][1]}/root/"
        client = HttpClient(url, {"X-Key": "k"}, keep_alive)
        try:
            await check(client, events)
        finally:
            client.close()
            await runner.cleanup()

    with tempfile.TemporaryDirectory() as folder:  # pytest's paths are too long for a socket.
        asyncio.run(asyncio.wait_for(run(f"{folder}/s"), 60))
    return len(connections)


async def post(client, api, *body):
    return await client.post(api, list(body or [b"ab"]), {})


@pytest.mark.parametrize("scheme", ["file", "tcp"])
@pytest.mark.parametrize(("api", "keep_alive", "connections"), [("echo", 60, 5), ("echo", 0, 15), ("close", 60, 15)])
def test_each_call_gets_its_own_answer_and_live_connections_are_reused(scheme, api, keep_alive, connections):
    async def check(client, _):
        bodies = [b"%d" % number * 400_000 * number for number in range(5)]
        for _ in range(3):
            answers = await asyncio.gather(*(post(client, api, b"<", each, b">") for each in bodies))
            assert answers == [b"k" + b"<%b>" % each * 3 for each in bodies]

    assert with_server(check, keep_alive, scheme) == connections


def test_a_broken_refused_or_abandoned_call_harms_no_later_one():
    async def check(client, events):
        with pytest.raises(ConnectionError):
            await post(client, "die")
        with pytest.raises(StatusError, match="503"):
            await post(client, "busy")
        async with aclosing(client.stream("stream", [b"ab"], {})) as pieces:
            assert await anext(pieces) == b"first"
        assert await events.get() == "left"
        assert await post(client, "echo") == b"kababab"

    with_server(check)


def test_https_needs_a_trusted_certificate(tmp_path, monkeypatch):
    options = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *options.split(), "-keyout", "key", "-out", "cert"], cwd=tmp_path, check=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")

    async def check(client, _):
        assert await post(client, "echo") == b"kababab"

    with pytest.raises(ssl.SSLCertVerificationError):
        with_server(check, scheme="https", tls=tls)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    with_server(check, scheme="https", tls=tls)
