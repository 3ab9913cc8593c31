"""The front's own small HTTP client calls aiohttp's server."""

import asyncio
import tempfile

import pytest
from aiohttp import web

from tiffin.front.client.unix_http import UnixHttp


def with_server(check, keep_alive=60):
    connections, events = set(), asyncio.Queue()

    async def answer(request):
        connections.add(request.transport)
        body, api = await request.read(), request.match_info["api"]
        if api == "die":
            request.transport.abort()
        if api == "hang":
            events.put_nowait("arrived")
            try:
                await asyncio.Future()
            finally:
                events.put_nowait("left")
        response = web.Response(status=int(request.headers["X-Status"]), body=body * 100_000)
        if api == "close":
            response.force_close()
        return response

    async def run(path):
        app = web.Application()
        app.router.add_post("/{api}", answer)
        await (runner := web.AppRunner(app, handler_cancellation=True)).setup()
        await web.UnixSite(runner, path).start()
        calls = UnixHttp(path, {"X-Status": "201"}, keep_alive)
        try:
            await check(lambda api, body=b"ab": calls.post(api, body, {"Content-Length": str(len(body))}), events)
        finally:
            calls.close()
            await runner.cleanup()

    with tempfile.TemporaryDirectory() as folder:  # pytest's paths are too long for a socket.
        asyncio.run(asyncio.wait_for(run(f"{folder}/s"), 60))
    return len(connections)


@pytest.mark.parametrize(("api", "keep_alive", "connections"), [("echo", 60, 5), ("echo", 0, 15), ("close", 60, 15)])
def test_each_call_gets_its_own_answer_and_live_connections_are_reused(api, keep_alive, connections):
    async def check(post, _):
        for _ in range(3):
            bodies = [b"%d" % number for number in range(5)]
            assert await asyncio.gather(*(post(api, x) for x in bodies)) == [(201, x * 100_000) for x in bodies]

    assert with_server(check, keep_alive) == connections


def test_a_broken_or_cancelled_call_harms_no_later_one():
    async def check(post, events):
        with pytest.raises(ConnectionError):
            await post("die")
        hanging = asyncio.create_task(post("hang"))
        assert await events.get() == "arrived"
        hanging.cancel()
        assert await events.get() == "left"
        assert await post("echo") == (201, b"ab" * 100_000)

    with_server(check)
