"""A user can see and steer batching."""

import re
from itertools import islice

import pytest

from tests.helpers.servers import call, call_all, get, metric, processes, receive, send, serving
from tests.support import MINILM, close_to, eventually
from tiffin.samples.texts import distinct_texts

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
        # In the worst start, one worker accepts all of the front's connections.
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
    for role in ("front", "model"):
        assert max(worker.memory_info().rss for worker in processes(embedder, role)) < 150e6
