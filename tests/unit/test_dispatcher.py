"""The dispatcher and the coalescer merge calls without delaying any."""

import asyncio
from itertools import pairwise

import pytest
from bentoml._internal.marshal.dispatcher import CorkDispatcher

from tiffin.config.settings import Settings
from tiffin.front.client.coalescing import Coalescer
from tiffin.serving.dispatcher import EagerDispatcher


def test_a_lone_call_is_released_at_once_whatever_was_learned():
    async def ticks_until_answered():
        stock = CorkDispatcher(60_000, 8, fallback=None, get_batch_size=len)
        dispatcher = EagerDispatcher(stock, Settings())
        dispatcher.optimizer.wait = 30  # A slow burst leaves such a wait.

        async def echo(calls):
            return calls

        answer = asyncio.create_task(dispatcher(echo)([(0, 1, b"")]))
        for _ in range(10):
            await asyncio.sleep(0)
        return answer.result()

    assert asyncio.run(ticks_until_answered()) == [(0, 1, b"")]


def test_the_dispatcher_outlives_a_fault_in_its_loop(caplog):
    async def run():
        dispatcher = EagerDispatcher(CorkDispatcher(1000, 8, fallback=None), Settings())

        @dispatcher
        async def call(batches):
            return batches

        dispatcher._get_inputs = lambda: 1 / 0
        with pytest.raises(ZeroDivisionError):
            await call([1])
        del dispatcher._get_inputs
        return await call([2])

    assert asyncio.run(asyncio.wait_for(run(), 20)) == [2] and "The dispatcher failed" in caplog.text


def test_a_merged_calls_replies_leave_room_for_other_work():
    class Echo:
        async def call(self, api, requests=(), numbers=()):
            await asyncio.sleep(0)
            return [body for _, _, body in requests]

    async def run():
        calls = Coalescer(Echo(), "predict", {}, lambda: 1, 256)
        sent = [asyncio.create_task(calls.send((number, 1, b"%d" % number))) for number in range(200)]
        answered = [0]
        while answered[-1] < len(sent):
            await asyncio.sleep(0)
            answered.append(sum(each.done() for each in sent))
            if answered[-1] > 50:
                sent[150].cancel()  # It leaves while its reply waits for a turn.
        assert max(after - before for before, after in pairwise(answered)) <= 4
        assert sent.pop(150).cancelled()
        assert [each.result() for each in sent] == [b"%d" % number for number in range(200) if number != 150]

    asyncio.run(asyncio.wait_for(run(), 60))
