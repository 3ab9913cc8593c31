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
from tiffin.runner.wire import Cancel, Loaded, Progress

DESCRIPTION = {"model_dir": "model", "custom_code": False, "batch_sharing": "any", "streams": False}


class SharedSteps:
    """Acts as a runner whose requests are (steps, is_poison). It dies in the last step of a poisoned one."""

    fate, was_terminated, lost_replies = "crashed", False, False

    def __init__(self):
        self.heartbeat = SimpleNamespace(turn=0, numbers=())
        self._running, self._loaded = {}, False
        self.submitted, self.is_dead = [], False

    def kill(self):
        self.is_dead = True

    def send(self, message):
        if isinstance(message, Cancel):
            self._running = {key: each for key, each in self._running.items() if key not in message.request_ids}
            return
        self.submitted += message.requests
        assert not message.requests.keys() & self._running.keys()
        self._running |= {number: unpack(payload) for number, payload in message.requests.items()}

    async def receive(self):
        if not self._loaded:
            self._loaded = True
            return Loaded(DESCRIPTION, 0)
        await asyncio.sleep(0)
        self.heartbeat.numbers = tuple(self._running)
        if self.is_dead or [1, True] in self._running.values():
            return None
        done = [number for number, (steps, _) in self._running.items() if steps == 1]
        self._running = {number: [steps - 1, bad] for number, (steps, bad) in self._running.items() if steps > 1}
        return Progress([(number, pack(Reply("done")), False) for number in done])

    async def watch(self, *_):
        pass


@pytest.fixture
def runners(monkeypatch):
    @asynccontextmanager
    async def started(*_):
        made.append(SharedSteps())
        yield made[-1]

    made = []
    monkeypatch.setattr(host, "started", started)
    monkeypatch.setattr("tiffin.host.backoff._MAX_PAUSE_SECONDS", 0)
    return made


async def three_suspects(runners):
    """Returns a pool and its call, once a second runner has been given the first suspect."""
    pool = Pool(Settings(hf_model_id="model"), 0, lambda *_: None, pytest.fail)
    call = asyncio.create_task(pool.predict([(number, 1, pack([20, False])) for number in range(3)]))
    while not (runners and runners[0].heartbeat.numbers):
        await asyncio.sleep(0)
    runners[0].kill()
    while not (runners[1:] and runners[1].submitted):
        await asyncio.sleep(0)
    return pool, call


def test_suspects_whose_caller_has_left_are_not_retried(runners):
    async def run():
        pool, call = await three_suspects(runners)
        await pool.withdraw([0, 1])
        await call
        await pool.close()

    asyncio.run(asyncio.wait_for(run(), 60))
    assert runners[1].submitted == [0, 2]


def test_a_model_answers_all_its_suspects_before_it_is_unloaded(runners):
    async def run():
        pool, call = await three_suspects(runners)
        await pool._main.unload()
        assert [unpack(reply).result for reply in await call] == ["done"] * 3
        await pool.close()

    asyncio.run(asyncio.wait_for(run(), 60))
    assert [runner.submitted for runner in runners] == [[0, 1, 2]] * 2


@pytest.mark.parametrize("seed", range(20))
def test_only_the_requests_that_crash_the_runner_fail(seed, runners):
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
