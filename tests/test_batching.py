"""Batching as a user sees and steers it, and the BentoML internals that tiffin/serving/ leans on."""

import asyncio
import re
from itertools import islice, pairwise

import pytest
from bentoml._internal.marshal.dispatcher import CorkDispatcher

from tests.support import MINILM, call, call_all, close_to, eventually, get, metric, processes, receive, send, serving
from tiffin.config.settings import Settings
from tiffin.front.client.coalescing import Coalescer
from tiffin.samples.texts import distinct_texts
from tiffin.serving.glue import EagerDispatcher

DISPATCHED = "bentoml_service_adaptive_batch_size"


def bodies(count):
    return [{"inputs": text} for text in islice(distinct_texts(0), count)]


def assert_merges_64_clients(server):
    requests = bodies(640)
    calls, batches = metric(server, DISPATCHED + "_sum"), metric(server, DISPATCHED + "_count")
    answers = call_all(server, requests, clients=64)
    assert (metric(server, DISPATCHED + "_sum") - calls) / (metric(server, DISPATCHED + "_count") - batches) > 2
    assert {answer.status for answer in answers} == {200}
    assert [answer.json for answer in answers[::20]] == close_to([call(server, body).json for body in requests[::20]])


def test_bentomls_dispatcher_merges_calls(embedder):
    assert_merges_64_clients(embedder)


@pytest.mark.slow
def test_two_workers_merge_calls_and_split_the_threads(embedder):
    with serving(MINILM, WORKERS="2") as server:
        # The worst start: one worker accepts all of the front's connections.
        absent = processes(server, "model")[0]
        absent.suspend()
        try:
            connections = [send(server, body) for body in bodies(64)]
            eventually(lambda: metric(server, "tiffin_batch_items_sum") >= 32)
        finally:
            absent.resume()
        assert {receive(connection).status for connection in connections} == {200}

        def calls_by_worker():
            return [metric(server, DISPATCHED + "_sum", f'worker_index="{number}"') for number in (1, 2)]

        before = calls_by_worker()
        assert_merges_64_clients(server)
        calls = [end - start for start, end in zip(before, calls_by_worker(), strict=True)]
        assert min(calls) > max(calls) / 4
        assert len(processes(server, "runner")) == 2
        assert get(server, "/stats").json["items"] == 64 + 640 + 32
        assert abs(2 * get(server, "/info").json["threads"] - get(embedder, "/info").json["threads"]) <= 1


def test_a_lone_call_is_released_at_once_whatever_was_learned():
    async def ticks_until_answered():
        stock = CorkDispatcher(60_000, 8, fallback=None, get_batch_size=len)
        dispatcher = EagerDispatcher(stock, Settings())
        dispatcher.optimizer.wait = 30  # as after a slow burst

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
                sent[150].cancel()  # it leaves while its reply waits for a turn
        assert max(after - before for before, after in pairwise(answered)) <= 4
        assert sent.pop(150).cancelled()
        assert [each.result() for each in sent] == [b"%d" % number for number in range(200) if number != 150]

    asyncio.run(asyncio.wait_for(run(), 60))


def test_the_cap_and_the_wait_steer_batches_and_the_numbers_show_it():
    with serving(MINILM, TIFFIN_ENGINE="torch", TIFFIN_MAX_BATCH_SIZE="12", TIFFIN_MAX_WAIT_MS="60000") as server:
        assert get(server, "/stats").json["summary"] == "No request has reached the model yet."
        # Each waits for the twelfth, and none for the minute. "ok" has 3 tokens, and "ok ok" has 4.
        answers = call_all(server, [{"inputs": "ok"}, {"inputs": "ok ok"}] * 6)
        assert {answer.headers["X-Batch-Size"] for answer in answers} == {"12"}
        assert call(server, {"inputs": ["ok"] * 36}).headers["X-Batch-Size"] == "12"

        stats = get(server, "/stats").json
        assert (stats["requests"], stats["items"], stats["forward_passes"]) == (13, 48, 4)
        assert (stats["mean_calls_per_dispatch"], stats["padding_percent"]) == (12, round(600 / (48 + 108), 1))
        assert "12.0 items" in stats["summary"]
        names = ("batch_items_sum", "compute_seconds_count", "queue_seconds_count", "padding_tokens_total")
        assert [metric(server, f"tiffin_{name}") for name in names] == [48, 4, 13, 6]


@pytest.mark.slow
def test_a_batch_that_does_not_fill_runs_when_the_wait_is_over(tiny_classifier):
    with serving(tiny_classifier, TIFFIN_MAX_WAIT_MS="300") as server:
        timing = call(server, {"inputs": "ok"}).headers["Server-Timing"]
    assert float(re.match(r"queue;dur=([\d.]+)", timing)[1]) >= 290


@pytest.mark.parametrize(("body", "size"), [({"inputs": ["ok", "no"]}, "2"), ({"inputs": 1}, "0"), ({}, "0")])
def test_every_response_says_how_it_was_served(classifier, body, size):
    headers = call(classifier, body).headers
    assert headers["X-Batch-Size"] == size
    assert re.fullmatch(r"queue;dur=[\d.]+, compute;dur=[\d.]+, total;dur=[\d.]+", headers["Server-Timing"])


@pytest.mark.slow
def test_20000_requests_all_succeed_in_little_memory(embedder):
    assert {answer.status for answer in call_all(embedder, bodies(20_000), clients=64)} == {200}
    for worker in processes(embedder, "front") + processes(embedder, "model"):
        assert worker.memory_info().rss < 150e6
