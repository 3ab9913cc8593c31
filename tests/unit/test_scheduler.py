"""The runner's scheduler batches requests fairly, and keeps each failure to its own request."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tiffin.errors import BadInput, InternalError, TooLarge
from tiffin.messages import Request
from tiffin.runner import scheduler as scheduling
from tiffin.runner.handler import Handler, Item
from tiffin.runner.plan import Costs

UNREADABLE, POISON = -1, 13


class Doubler(Handler):
    """An input is a number, which is also its size."""

    costs = Costs(token_budget=100, pass_overhead=10)

    def __init__(self):
        self.prepared = 0

    def describe(self):
        return {}

    def prepare(self, request):
        return map(self._item, request.inputs), None

    def _item(self, number):
        if number == UNREADABLE:
            raise BadInput("unreadable")
        self.prepared += 1
        return Item(number, number)

    def compute(self, items):
        if any(item.data == POISON for item in items):
            raise RuntimeError("poison")
        return [np.int64(item.data * 2) for item in items]

    def finish(self, state, outputs):
        return outputs


class Bench:
    def __init__(self, max_items=8, launches=False):
        self.handler, self.replies, self.passes = Doubler(), {}, []
        self.launched, launch = [], self._launch if launches else None
        self.scheduler = scheduling.Scheduler(
            self.handler, max_items, self._on_reply, self.passes.append, launch=launch
        )

    def _launch(self, items):
        self.launched.append([item.data for item in items])
        return lambda: self.handler.compute(items)

    def _on_reply(self, request_id, reply):
        self.replies.setdefault(request_id, []).append(reply)

    def submit(self, request_id, inputs):
        self.scheduler.submit(request_id, Request(inputs, heavy=len(inputs) > 8))

    def step(self, count=10_000):
        for _ in range(count):
            if self.scheduler.busy:
                self.scheduler.step()


arrivals = st.lists(st.tuples(st.lists(st.integers(-1, 120), max_size=20), st.integers(0, 3), st.booleans()))


@given(arrivals, st.integers(1, 8), st.booleans())
def test_each_request_gets_its_own_answer_once(arrivals, max_items, launches):
    bench, cancelled = Bench(max_items, launches), set()
    for number, (inputs, steps, leaves) in enumerate(arrivals):
        bench.submit(number, inputs)
        bench.step(steps)
        if leaves and number // 2 not in bench.replies:
            bench.scheduler.cancel(number // 2)
            cancelled.add(number // 2)
    bench.step(1000)

    assert not bench.scheduler.busy
    assert bench.replies.keys() == set(range(len(arrivals))) - cancelled
    for number, [reply] in bench.replies.items():
        inputs = arrivals[number][0]
        kinds = tuple(kind for bad, kind in ((UNREADABLE, BadInput), (POISON, InternalError)) if bad in inputs)
        if kinds:
            assert isinstance(reply.error, kinds)
        else:
            assert (reply.result, reply.tokens) == ([each * 2 for each in inputs], sum(inputs))
    assert all(forward.items <= max_items for forward in bench.passes)


def test_the_next_pass_is_launched_before_the_last_one_is_finished():
    bench = Bench(launches=True)
    for number in range(2):
        bench.submit(number, [number + 1])
        bench.step(1)
    assert (bench.launched, list(bench.replies)) == ([[1], [2]], [0])
    bench.step(1)
    assert list(bench.replies) == [0, 1] and not bench.scheduler.busy


def test_waiting_requests_are_batched():
    bench = Bench()
    for number, size in enumerate([9, 10, 8]):
        bench.submit(number, [size])
    bench.step()
    [forward] = bench.passes
    assert (forward.items, forward.requests, forward.tokens, forward.padding) == (3, 3, 27, 3)


def test_small_and_middling_requests_overtake_a_huge_one():
    bench = Bench()
    bench.submit("huge", [10] * 10_000)
    bench.step(2)
    bench.submit("small", [10])
    bench.step(1)
    assert list(bench.replies) == ["small"]
    bench.submit("middling", [10] * 20)
    bench.step(15)
    assert list(bench.replies) == ["small", "middling"]
    assert bench.handler.prepared < 200


def test_a_light_request_never_waits_for_the_heavy_backlog_however_many_tokens_it_has():
    bench = Bench()
    for number in range(24):
        bench.submit(number, [10] * 10)
    bench.submit("light", [100])
    bench.step(2)
    assert "light" in bench.replies


def test_heavy_requests_that_come_one_after_another_do_not_starve_light_ones():
    bench = Bench()
    for number in range(5):
        bench.submit(f"light {number}", [90])
    for number in range(10):
        bench.scheduler.submit(number, Request([90], heavy=True))
        while number not in bench.replies:
            bench.step(1)
    assert "light 4" in bench.replies


def test_a_stream_of_small_requests_does_not_starve_a_large_one():
    bench = Bench()
    bench.submit("large", [10] * 100)
    for number in range(150):
        bench.submit(number, [10])
        bench.step(1)
    assert "large" in bench.replies


def test_a_cancelled_request_costs_no_more_passes():
    bench = Bench()
    bench.submit(0, [90] * 25)
    bench.step(2)
    bench.scheduler.cancel(0)
    bench.step()
    assert len(bench.passes) == 2


def test_a_result_past_the_limit_is_refused_before_it_is_whole(monkeypatch):
    monkeypatch.setattr(scheduling, "MAX_RESULT_BYTES", 800)
    bench = Bench()
    bench.submit(0, [10] * 1000)
    bench.step()
    assert isinstance(bench.replies[0][0].error, TooLarge)
    assert bench.handler.prepared < 200


def test_a_batch_job_gives_way_in_small_passes_and_is_never_starved():
    bench = Bench()
    for number in range(200):
        bench.scheduler.submit(-number - 1, Request([6], background=True))
    bench.step(1)
    bench.submit(0, [50])
    bench.step(1)
    assert 0 in bench.replies and bench.passes[0].tokens <= 25
    for number in range(1, 41):
        bench.submit(number, [50])
        bench.step(1)
    assert 4 < sum(number < 0 for number in bench.replies) < 30
    bench.step()
    assert len(bench.replies) == 241


def test_a_pass_that_runs_out_of_memory_is_split_even_within_one_request():
    bench, whole = Bench(), Doubler().compute

    def compute(items):
        if sum(item.size for item in items) > 25:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return whole(items)

    bench.handler.compute = compute
    bench.submit("list", [10, 11, 10, 11, 10, 11])
    bench.submit("too long", [26])
    bench.step()
    assert bench.replies["list"][0].result == [20, 22] * 3
    assert isinstance(bench.replies["too long"][0].error, TooLarge)


def test_a_request_that_a_runner_died_over_is_computed_an_item_at_a_time():
    bench = Bench()
    bench.scheduler.submit("suspect", Request([5, 5], suspect=True))
    bench.submit("other", [5, 5])
    bench.step()
    assert sorted(forward.items for forward in bench.passes) == [1, 1, 2]
