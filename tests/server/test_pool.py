"""Real runners crash, hang, idle and compete for memory, without HTTP."""

import asyncio
import functools
import itertools
import random
import resource
import socket
from contextlib import ExitStack, asynccontextmanager

import psutil
import pytest

from tests.helpers.puppet import calls, puppet
from tests.helpers.servers import running
from tests.support import as_json
from tiffin.config.settings import Settings
from tiffin.errors import InternalError, Unavailable
from tiffin.formats.packing import pack, unpack
from tiffin.host.pool import Pool
from tiffin.messages import Request

NUMBERS = itertools.count()


def asynchronous(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(asyncio.wait_for(test(**fixtures), 120)))


@asynccontextmanager
async def pool_of(**settings):
    given_up = []
    pool = Pool(Settings(**settings), 0, lambda *_: None, given_up.append)
    try:
        yield pool
    finally:
        await pool.close()
    assert not given_up


def ask(pool, inputs, model="", **more):
    async def asked():
        parcel = next(NUMBERS), 1, pack(Request({"inputs": inputs, **more}))
        return as_json(unpack((await pool.predict([parcel], str(model)))[0]))

    return asyncio.create_task(asked())


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def state_becomes(pool, state):
    while (await pool.status())["state"] != state:
        await asyncio.sleep(0.01)


@asynchronous
async def test_a_request_that_crashes_the_runner_is_tried_twice_and_harms_no_other(tmp_path):
    model = puppet(tmp_path / "model", batched=True)
    async with pool_of(hf_model_dir=model) as pool:
        asked = [ask(pool, str(at), crash=at == 3) for at in range(8)]
        answers = await asyncio.gather(*asked, return_exceptions=True)
    guilty = answers.pop(3)
    assert isinstance(guilty, InternalError) and "ended with code 3" in str(guilty)
    assert [answer["echo"] for answer in answers] == list("0124567")
    assert [calls(model).count(each) for each in ("load", "0", "3", "7")] == [3, 2, 2, 1]


@asynchronous
async def test_unbatched_custom_code_is_not_called_again_after_a_crash(tmp_path):
    model = puppet(tmp_path / "model")
    async with pool_of(hf_model_dir=model) as pool:
        asked = [ask(pool, name, crash=name == "b") for name in "abc"]
        before, guilty, after = await asyncio.gather(*asked, return_exceptions=True)
    assert isinstance(guilty, InternalError) and "ended with code 3" in str(guilty)
    assert (before["echo"], after["echo"]) == ("a", "c")
    assert calls(model) == ["load", "a", "b", "load", "c"]


@asynchronous
async def test_unbatched_custom_code_is_not_called_again_when_its_answer_is_lost(tmp_path):
    model = puppet(tmp_path / "model")
    async with pool_of(hf_model_dir=model) as pool:
        with pytest.raises(InternalError, match="not called twice"):
            await ask(pool, "a", crash_on_reply=True)
    assert calls(model).count("a") == 1


@asynchronous
async def test_a_killed_runner_takes_its_children_along_and_its_batched_work_is_done_again(tmp_path):
    model = puppet(tmp_path / "model", batched=True)
    async with pool_of(hf_model_dir=model) as pool:
        runner, child = [psutil.Process((await ask(pool, "a", child=has))["pid"]) for has in (False, True)]
        busy = ask(pool, "busy", until="go")
        await until(lambda: "busy" in calls(model))
        waiting = ask(pool, "waiting")
        assert (await pool.status())["computing"] == 1
        runner.kill()
        await state_becomes(pool, "loading")
        (model / "go").touch()
        assert [(await each)["echo"] for each in (busy, waiting)] == ["busy", "waiting"]
        assert (await pool.status())["state"] == "ready"
        await until(lambda: not running(child))


@asynchronous
async def test_a_model_that_will_not_load_again_is_tried_ever_more_slowly(tmp_path):
    model = puppet(tmp_path / "model")
    async with pool_of(hf_model_dir=model) as pool:
        runner = psutil.Process((await ask(pool, "a"))["pid"])
        (model / "broken").touch()
        runner.kill()
        await state_becomes(pool, "unavailable")
        with pytest.raises(Unavailable, match="the weights are broken") as refused:
            await ask(pool, "b")
        assert 0 < refused.value.retry_after <= 2
        (model / "broken").unlink()
        await state_becomes(pool, "ready")
        assert (await ask(pool, "c"))["echo"] == "c"
        assert [pool._main._backoff.begin_pause(least=0) for _ in range(9)] == [0, 0.5, 1, 2, 4, 8, 16, 30, 30]


@asynchronous
async def test_the_watchdog_ends_a_hang_and_spares_a_slow_request(tmp_path):
    model = puppet(tmp_path / "model")
    async with pool_of(hf_model_dir=model, timeout=1) as pool:
        first = (await ask(pool, "slow", sleep=2.5))["pid"]
        assert calls(model) == ["load", "slow"]

        psutil.Process(first).suspend()
        second = (await ask(pool, "after a stop"))["pid"]

        stuck = ask(pool, "stuck", until="never")
        await until(lambda: "stuck" in calls(model))
        stuck.cancel()
        assert len({first, second, (await ask(pool, "after it"))["pid"]}) == 3

        with pytest.raises(InternalError, match="no sign of life"):
            await ask(pool, "frozen", freeze=True)


@asynchronous
async def test_an_idle_model_is_unloaded_and_no_request_that_races_with_it_is_lost(tmp_path):
    model, rng = puppet(tmp_path / "model"), random.Random(0)
    async with pool_of(hf_model_dir=model, unload_idle=True, idle_timeout=0.05) as pool:
        await asyncio.sleep(0.3)
        assert ((await pool.status())["state"], calls(model)) == ("ready", [])
        runner = psutil.Process((await ask(pool, "long", sleep=0.5))["pid"])
        await until(lambda: not running(runner))
        for at in range(8):
            assert (await ask(pool, str(at)))["echo"] == str(at)
            await asyncio.sleep(rng.uniform(0.04, 0.11))
            assert (await pool.status())["state"] == "ready"
    assert [each for each in calls(model) if each != "load"] == ["long", *"01234567"]


@asynchronous
async def test_the_least_recently_used_model_makes_room(tmp_path):
    a, b, c = models = [str(puppet(tmp_path / name, megabytes=200)) for name in "abc"]
    async with pool_of(tiffin_models=",".join(models), tiffin_memory_mb=640) as pool:
        for model in (a, b, a, c):
            assert (await ask(pool, "x", model))["model"] == model[-1]
        assert (await pool.status())["listed"] == {a: "loaded", b: "unloaded", c: "loaded"}


@asynchronous
async def test_a_busy_model_goes_on_when_the_caller_of_its_rival_hangs_up(tmp_path):
    a, b = models = [puppet(tmp_path / name) for name in "ab"]
    async with pool_of(tiffin_models=",".join(map(str, models)), tiffin_memory_mb=1) as pool:
        long = ask(pool, "long", a, until="go")
        await until(lambda: "long" in calls(a))
        rival = ask(pool, "rival", b)
        await until(lambda: pool._host(str(a), "")._leaving)
        held = ask(pool, "held", a)
        rival.cancel()
        await until(lambda: pool._host(str(b), "").asleep)
        later = ask(pool, "later", a)
        (a / "go").touch()
        await asyncio.gather(long, held, later)
        assert (calls(a), calls(b)) == (["load", "long", "held", "later"], [])
        assert (await ask(pool, "again", b))["model"] == "b"


@asynchronous
async def test_busy_models_take_turns_in_too_little_memory(tmp_path):
    models, rng = [str(puppet(tmp_path / name)) for name in "abc"], random.Random(1)
    async with pool_of(tiffin_models=",".join(models), tiffin_memory_mb=1) as pool:
        others_done = False

        async def keep_busy():
            while not others_done:
                await ask(pool, "busy", models[0], sleep=0.02)

        busy, asked = [asyncio.create_task(keep_busy()) for _ in range(3)], {}
        for at in range(30):
            model = rng.choice(models)
            asked[str(at), model[-1]] = ask(pool, str(at), model)
            await asyncio.sleep(rng.random() / 10)
            assert list((await pool.status())["listed"].values()).count("loaded") <= 1
        answers = await asyncio.gather(*asked.values())
        others_done = True
        await asyncio.gather(*busy)
    assert [(answer["echo"], answer["model"]) for answer in answers] == list(asked)
    assert sorted(int(each) for model in models for each in calls(model) if each.isdigit()) == list(range(30))


@asynchronous
async def test_the_watchdog_ends_a_load_that_hangs_and_spares_a_slow_one(tmp_path):
    slow, frozen = (puppet(tmp_path / name) for name in ("slow", "frozen"))
    for model in (slow, frozen):
        (model / model.name).touch()
    async with pool_of(tiffin_models=f"{slow},{frozen}", timeout=1) as pool:
        patient = ask(pool, "a", slow)
        with pytest.raises(Unavailable, match=r"while it was loading.*no sign of life"):
            await ask(pool, "b", frozen)
        (slow / "slow").unlink()
        assert ((await patient)["echo"], calls(slow)) == ("a", ["load", "a"])


@asynchronous
async def test_a_runner_starts_while_a_thousand_connections_are_open(tmp_path):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))
    with ExitStack() as held:
        for _ in range(1100):
            held.enter_context(socket.socket())
        async with pool_of(hf_model_dir=puppet(tmp_path / "model")) as pool:
            assert (await ask(pool, "a"))["echo"] == "a"


@asynchronous
async def test_a_runner_whose_worker_has_gone_takes_its_children_along(tmp_path):
    async with pool_of(hf_model_dir=puppet(tmp_path / "model")) as pool:
        child = psutil.Process((await ask(pool, "a", child=True))["pid"])
        runner = pool._main._runner
        runner.kill = lambda: None  # A worker that has been killed cannot kill its runner.
        runner._process.stdin.close()
        await until(lambda: not running(child))
