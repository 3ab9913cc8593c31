"""The latency guard follows the toolkit's rules, and the queue keeps its limits."""

import asyncio
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiffin.config.settings import Settings
from tiffin.errors import TooLarge, Unavailable
from tiffin.front.admission import Admission
from tiffin.front.guard import LatencyGuard
from tiffin.front.responses.events import EventStream
from tiffin.messages import ForwardPass, Reply


class Guarded:
    def __init__(self, enabled=True):
        self.now = 0
        self.guard = LatencyGuard(Settings(latency_guard_enabled=enabled), lambda: self.now)

    def after(self, *samples, rows=1, tokens=10, size=300):
        for seconds in samples:
            reply = Reply()
            reply.count(ForwardPass(rows, rows, rows * tokens, 0, seconds))
            self.guard.observe(reply, size)
        return self.guard.accepting, self.guard.frozen


def test_it_freezes_probes_and_recovers():
    model = Guarded()
    assert model.after(*[1] * 10) == (True, False)
    assert model.after(14) == (True, False)  # The fast average is 4.9, and the slow one 1.65.
    assert model.after(14) == (False, True)  # They are 7.63 and 2.2675.
    model.now = 9
    with pytest.raises(Unavailable) as refused:
        model.guard.check()
    assert refused.value.retry_after == 1
    model.now = 10
    assert model.after() == (True, True)
    assert model.after(14) == (False, True)  # The fast one is 9.541, and the slow one has paused.
    model.now = 20
    assert model.after(0) == (True, True)  # 6.679 is between the two factors.
    assert model.after(1, 1) == (True, True)  # The fast one is 3.783.
    assert model.after(1) == (True, False)  # The fast one is 2.948.


def test_it_is_off_by_default_and_while_it_warms_up():
    assert Guarded(enabled=False).after(*[1] * 10, 100) == Guarded().after(*[1] * 9, 100) == (True, False)


@pytest.mark.parametrize(
    "cost",
    [lambda rows, length: 1, lambda rows, length: rows * length, lambda rows, length: 500 + rows * length**2],
    ids=["a GPU", "a CPU", "attention"],
)
@pytest.mark.parametrize("custom", [False, True])
def test_a_bigger_batch_or_a_longer_text_is_not_overload_but_a_slower_model_is(cost, custom):
    model, rng = Guarded(), random.Random(0)

    def run(rows, length, slowness=1):
        seconds = cost(rows, length if not custom else 64 + length // 8) * slowness * rng.uniform(0.8, 1.2)
        return model.after(seconds, rows=rows, tokens=1 if custom else length, size=300 + 4 * length)

    for rows, length in [(1, 5)] * 20 + [(64, 500)] * 20:
        assert run(rows, length) == (True, False)
    for _ in range(1000):
        assert run(2 ** rng.randint(0, 6), 5 * 2 ** rng.randint(0, 6)) == (True, False)
    assert (False, True) in [run(1, 5, slowness=500) for _ in range(3)]


@given(st.lists(st.tuples(st.sampled_from(["enter", "queue", "hold", "close"]), st.integers(0, 400_000))))
def test_the_queue_keeps_its_bounds_and_gives_all_back(steps):
    admission, tickets, queued = Admission(Settings(tiffin_max_queue=3, tiffin_max_queue_mb=1)), [], set()
    for step, number in steps:
        ticket = tickets[number % len(tickets)] if tickets else None
        try:
            if step == "enter" or not ticket:
                tickets.append(admission.enter())
            elif step == "queue":
                ticket.queue()
                queued.add(ticket)
            elif step == "hold":
                ticket.hold(number)
            else:
                tickets.remove(ticket)
                queued.discard(ticket)
                ticket.close()
        except (Unavailable, TooLarge):
            assert len(queued) == 3 or step == "hold"
        assert admission.queued == len(queued) <= 3 and sum(each.bytes for each in tickets) <= 2**20
    for ticket in tickets:
        ticket.close()
    admission.enter().hold(900_000)


def test_huge_requests_leave_room_for_small_ones():
    admission = Admission(Settings(tiffin_max_queue_mb=1))
    admission.enter().hold(900_000)
    with pytest.raises(Unavailable):
        admission.enter().hold(1, expected=100_000)
    with pytest.raises(TooLarge, match="TIFFIN_MAX_QUEUE_MB"):
        admission.enter().hold(1, expected=2**20)
    admission.enter().hold(60_000)


def test_a_stream_that_nobody_reads_ends_at_its_deadline():
    closed = []

    async def pieces():
        try:
            yield b"data: 1"
        finally:
            closed.append(True)

    async def stalled(message):
        if message.get("more_body"):
            await asyncio.Event().wait()

    async def run():
        ticket = Admission(Settings(tiffin_request_timeout=0.01)).enter()
        await asyncio.wait_for(EventStream(pieces(), {}, ticket)({}, None, stalled), 60)

    asyncio.run(run())
    assert closed == [True]
