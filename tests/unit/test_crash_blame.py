"""When a runner dies in a step that many requests share, only the request that caused it gets the 500."""

import asyncio
import random
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from tiffin.config.settings import Settings
from tiffin.errors import InternalError
from tiffin.formats.packing import pack, unpack
from tiffin.host import host
from tiffin.host.pool import Pool
from tiffin.messages import Reply
from tiffin.runner.wire import Loaded, Progress, Submit

DESCRIPTION = {"model_dir": "model", "custom_code": False, "batch_sharing": "any", "streams": False}


class SharedSteps:
    """Acts as a runner whose requests are (steps, is_poison). It dies in the last step of a poisoned one."""

    fate, was_terminated, lost_replies = "crashed", False, False

    def __init__(self):
        self.heartbeat = SimpleNamespace(turn=0, numbers=())
        self._running, self._loaded = {}, False

    def send(self, message):
        assert isinstance(message, Submit) and not message.requests.keys() & self._running.keys()
        self._running |= {number: unpack(payload) for number, payload in message.requests.items()}

    async def receive(self):
        if not self._loaded:
            self._loaded = True
            return Loaded(DESCRIPTION, 0)
        await asyncio.sleep(0)
        self.heartbeat.numbers = tuple(self._running)
        if [1, True] in self._running.values():
            return None
        done = [number for number, (steps, _) in self._running.items() if steps == 1]
        self._running = {number: [steps - 1, bad] for number, (steps, bad) in self._running.items() if steps > 1}
        return Progress([(number, pack(Reply("done")), False) for number in done])

    async def watch(self, *_):
        pass


@pytest.mark.parametrize("seed", range(20))
def test_only_the_requests_that_crash_the_runner_fail(seed, monkeypatch):
    @asynccontextmanager
    async def started(*_):
        yield SharedSteps()

    monkeypatch.setattr(host, "started", started)
    monkeypatch.setattr("tiffin.host.backoff._MAX_PAUSE_SECONDS", 0)
    rng = random.Random(seed)
    requests = [[rng.randint(1, 30), rng.random() < 0.2] for _ in range(40)]

    async def run():
        pool, asked = Pool(Settings(hf_model_id="model"), 0, lambda *_: None, pytest.fail), []
        for number, request in enumerate(requests):
            asked.append(asyncio.create_task(pool.predict([(number, 1, pack(request))])))
            for _ in range(rng.randint(0, 8)):
                await asyncio.sleep(0)
        replies = await asyncio.wait_for(asyncio.gather(*asked), 60)
        await pool.close()
        return [unpack(reply) for (reply,) in replies]

    outcomes = [reply.result or type(reply.error) for reply in asyncio.run(run())]
    assert outcomes == [InternalError if is_poison else "done" for _, is_poison in requests]
