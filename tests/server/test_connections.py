"""Callers who send too much, stop sending or stop reading are dropped. The protocol's clock is sped up."""

import asyncio
import socket
import threading
import time
from contextlib import suppress
from http.client import HTTPResponse

import pytest
import uvicorn

from tests.support import eventually
from tiffin.serving import connections
from tiffin.serving.connections import GuardedProtocol

LARGE = 30 << 20


async def app(scope, receive, send):
    size, more = 0, True
    while more:
        message = await receive()
        size, more = size + len(message.get("body", b"")), message.get("more_body")
    await asyncio.sleep(0.6 * (scope["path"] == "/slow"))
    body = b"x" * LARGE if scope["path"] == "/large" else b"%d" % size
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]})
    await send({"type": "http.response.body", "body": body})


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(connections, "_TICK_SECONDS", 0.02)
    server = uvicorn.Server(uvicorn.Config(app, http=GuardedProtocol, lifespan="off", log_config=None, loop="asyncio"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server.connect = lambda: socket.create_connection(listener.getsockname(), timeout=20)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield server
        server.should_exit = server.force_exit = True
        thread.join()


def status(server, *pieces, pause=0.0):
    with server.connect() as caller:
        with suppress(ConnectionError):
            for piece in pieces:
                caller.sendall(piece)
                time.sleep(pause)
        return int(caller.recv(100).split()[1])


def head(path="/", length=0, filler=0):
    return f"POST {path} HTTP/1.1\r\nHost: a\r\nX-Filler: {'x' * filler}\r\nContent-Length: {length}\r\n\r\n".encode()


@pytest.mark.parametrize("sent", [b"", b"POST / HT", head(length=9000) + b"x" * 8999])
def test_a_silent_sender_is_dropped(server, sent):
    assert status(server, sent) == 408


def test_a_byte_now_and_then_is_as_good_as_silence(server):
    assert status(server, head(length=100), *[b"x"] * 100, pause=0.02) == 408


def test_a_large_upload_cannot_keep_its_room_with_a_trickle(server):
    assert status(server, head(length=8_100_000) + b"x" * 8_000_000, *[b"x" * 1000] * 100, pause=0.02) == 408


@pytest.mark.parametrize("cut", [0, 30, -7, -5, -2])
def test_an_offer_of_http_2_is_declined_and_the_body_is_read(server, cut):
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\nHost"
    request = head(length=5).replace(b"Host", offer) + b"hello"
    with server.connect() as caller:
        for _ in range(2):
            caller.sendall(request[:cut])
            time.sleep(0.01)
            caller.sendall(request[cut:])
            (answer := HTTPResponse(caller)).begin()
            assert (answer.status, answer.read()) == (200, b"5")


@pytest.mark.parametrize(("version", "wish"), [(b"1.0", b"Upgrade"), (b"1.1", b"Upgrade, close")])
def test_an_offer_on_a_connection_that_will_close_is_declined_too(server, version, wish):
    request = head(length=5).replace(b"1.1", version).replace(b"Host", b"Connection: %s\r\nUpgrade: h2c\r\nHost" % wish)
    assert status(server, request + b"hello") == 200


def test_a_slow_reader_keeps_its_connection(server):
    with server.connect() as caller:
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
        caller.sendall(head("/large"))
        (answer := HTTPResponse(caller)).begin()
        for _ in range(80):
            answer.read(16 << 10)
            time.sleep(0.015)
        assert len(answer.read()) == LARGE - 80 * (16 << 10)


def test_a_slow_upload_and_a_slow_answer_are_waited_for(server):
    assert status(server, head(length=40_000), *[b"x" * 2000] * 20, pause=0.03) == 200
    assert status(server, head("/slow")) == 200


def test_the_head_has_a_limit_and_the_body_does_not_count(server):
    assert status(server, head(length=1 << 20, filler=127 << 10) + b"x" * (1 << 20)) == 200
    assert status(server, head(filler=129 << 10)) == 431
    assert status(server, head(filler=80 << 20)) == 431


@pytest.mark.parametrize(("ticks", "most_bytes"), [(30, float("inf")), (10**9, LARGE / 2)])
def test_a_caller_who_does_not_read_is_dropped_late_or_if_memory_is_short_at_once(
    server, monkeypatch, ticks, most_bytes
):
    monkeypatch.setattr(connections, "_UNREAD_TICKS", ticks)
    monkeypatch.setattr(GuardedProtocol, "max_unread_bytes", most_bytes)
    with server.connect() as caller:
        caller.sendall(head("/large"))
        assert caller.recv(12) == b"HTTP/1.1 200"
        eventually(lambda: not server.server_state.connections, timeout=4.5)  # uvicorn's own timer takes five.
    assert GuardedProtocol._unread_bytes == 0
