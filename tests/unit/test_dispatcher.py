"""The dispatcher merges calls without delaying any."""

import asyncio

import pytest
from bentoml._internal.marshal.dispatcher import CorkDispatcher

from tiffin.config.settings import Settings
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
