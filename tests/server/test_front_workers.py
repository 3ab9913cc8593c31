"""Two front workers on one port behave as one server."""

from contextlib import contextmanager

import pytest

from tests.helpers.batches import EMBEDDINGS, create, ended, results
from tests.helpers.jobs import request_line
from tests.helpers.openai_client import client_of
from tests.helpers.servers import call, frozen, get, metric, processes, receive, send, serving
from tests.support import MINILM, eventually


@pytest.fixture(scope="module")
def server():
    with serving(MINILM, TIFFIN_FRONT_WORKERS="2", TIFFIN_MAX_QUEUE="4") as server:
        for number in (0, 1):
            with only(server, number):
                eventually(lambda: get(server, "/health").status == 200)
        yield server


@contextmanager
def only(server, number):
    """The other worker is stopped, so this one accepts every connection."""
    other = sorted(processes(server, "front"), key=lambda each: each.pid)[1 - number]
    other.suspend()
    try:
        yield
    finally:
        other.resume()


def test_the_queue_the_gauges_and_the_stats_are_of_both_together(server):
    before, waiting = get(server, "/stats").json["requests"], []
    with frozen(server):
        for number in (0, 1):
            with only(server, number):
                waiting += [send(server, {"inputs": "tea"}) for _ in range(2)]
                eventually(lambda count=2 + 2 * number: metric(server, "inf_queue_size") == count)
        for number in (0, 1):
            with only(server, number):
                assert (call(server, {"inputs": "tea"}).status, metric(server, "inf_accepting")) == (503, 0)
    assert [receive(each).status for each in waiting] == [200] * 4
    for number in (0, 1):
        with only(server, number):
            assert (get(server, "/stats").json["requests"], metric(server, "inf_queue_size")) == (before + 4, 0)
    assert server.log.count("Ready:") == 1


@pytest.mark.parametrize("number", [0, 1])
def test_a_batch_that_either_accepts_is_answered_once(server, number):
    before = get(server, "/stats").json["items"]
    with only(server, number):
        made = create(client_of(server), [request_line(str(at), EMBEDDINGS, input="tea") for at in range(9)])
    client = client_of(server)
    assert [line["custom_id"] for line in results(client, ended(client, made).output_file_id)] == list("012345678")
    assert get(server, "/stats").json["items"] == before + 9
