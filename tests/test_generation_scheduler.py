"""The engine's scheduling, over a network that only remembers which token lies in which slot."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tiffin.choices import Choice
from tiffin.engines.generation.batcher import Sequence
from tiffin.engines.generation.blocks import BLOCK_TOKENS, blocks_for
from tiffin.engines.generation.engine import Engine
from tiffin.engines.generation.paged import PagedBatcher
from tiffin.engines.generation.scheduler import Scheduler

POISON = 999


def digest(tokens):
    return hash(tuple(tokens)) % 3


class Memory:
    """Its one logit is a digest of all that the cache shows a token."""

    def __init__(self, blocks):
        self.slots = np.full((blocks, BLOCK_TOKENS), -1)
        self.steps = []

    def forward(self, packed):
        if POISON in packed.ids:
            raise RuntimeError
        assert len(set(packed.slots)) == len(packed.slots)
        self.slots.flat[packed.slots] = packed.ids
        self.steps.append(packed.counts.tolist())
        tables = packed.tables.repeat(packed.counts, 0)
        seen = [self.slots[tables[at]].ravel()[: packed.positions[at] + 1].tolist() for at in packed.wanted]
        return np.array(list(map(digest, seen)))[:, None]


class Echo:
    """A writer that checks each of its logits, and writes it."""

    def __init__(self, prompt, count, scores_prompt=False):
        self.sequence = Sequence(list(prompt), scores_prompt=scores_prompt)
        self.count, self.written, self.positions = count, 0, set()

    def read(self, start, rows):
        tokens = self.sequence.tokens
        for position, row in enumerate(rows, start):
            assert row[0] == digest(tokens[: position + 1])
            self.positions.add(position)
        if position + 1 < len(tokens):
            return None
        tokens.append(int(row[0]))
        self.written, self.sequence.scores_prompt = self.written + 1, False
        return Choice(0, 0, ids=tokens[-1:], finish="length" if self.written == self.count else None)


def engine_of(blocks=2000, running=64, budget=64, **options):
    memory = Memory(blocks)
    return Engine(PagedBatcher(memory, Scheduler(blocks, running, budget)), running, **options), memory


def step(engine):
    for _, piece in engine.step()[0]:
        if isinstance(piece, Exception):
            raise piece


def finish(engine):
    for _ in range(20_000):
        if engine.delay() is None:
            return
        step(engine)
    raise AssertionError("it never ends")


ARRIVAL = st.builds(
    SimpleNamespace,
    shared=st.integers(0, 50),
    own=st.lists(st.integers(0, 2), min_size=1, max_size=20),
    count=st.integers(1, 40),
    owner=st.integers(0, 3),
    scored=st.booleans(),
    steps_after=st.integers(0, 6),
    someone_leaves=st.booleans(),
)


@given(st.lists(ARRIVAL, min_size=1, max_size=12), st.integers(0, 12), st.integers(1, 6), st.integers(1, 70))
def test_everyone_sees_their_own_context_and_ends(arrivals, spare, running, budget):
    blocks = spare + max(blocks_for(each.shared + len(each.own) + each.count) for each in arrivals)
    engine, memory = engine_of(blocks, running, budget)
    staying = []
    for each in arrivals:
        writer = Echo([7] * each.shared + each.own, each.count, each.scored)
        engine.add(writer, each.owner)
        staying.append((writer, each))
        for _ in range(each.steps_after):
            if engine.delay() is not None:
                step(engine)
        if each.someone_leaves:
            engine.remove(staying.pop(len(staying) // 2)[0])
    finish(engine)

    for writer, each in staying:
        assert writer.written == each.count
        assert not each.scored or writer.positions == set(range(len(writer.sequence.tokens) - 1))
    assert all(len(counts) <= running and sum(n for n in counts if n > 1) <= budget for counts in memory.steps)
    report = engine.report()
    assert (report.running, report.waiting, report.cache_used) == (0, 0, 0)


def test_a_short_request_among_fifteen_long_ones_starts_within_five_steps():
    for prompt_length in (8, 1000):
        engine, _ = engine_of()
        for owner in range(15):
            engine.add(Echo([10 + owner] * prompt_length, 500), owner)
        for _ in range(3):
            step(engine)
        engine.add(short := Echo([1] * 100, 5), "short")
        for _ in range(5):
            step(engine)
        assert short.written


def test_a_long_prompt_is_read_beside_a_running_text_and_is_not_starved():
    engine, _ = engine_of()
    engine.add(running := Echo([1], 500), "running")
    engine.add(long := Echo([2] * 800, 1), "long")
    for steps in range(1, 52):
        engine.add(Echo([10 + steps] * 64, 1), steps)
        step(engine)
        assert running.written == steps
    assert long.written


def test_small_ones_pass_one_that_does_not_fit_but_not_for_ever():
    engine, _ = engine_of(blocks=12)
    engine.add(Echo([1] * 20, 8), "first")
    step(engine)
    engine.add(large := Echo([2] * 170, 1), "large")
    small = [Echo([10 + at] * 20, 8) for at in range(100)]
    for at, writer in enumerate(small):
        engine.add(writer, at)
        step(engine)
    assert small[0].written and large.written


def test_a_list_gives_a_place_to_a_newcomer():
    engine, _ = engine_of(running=4)
    for at in range(5):
        engine.add(Echo([at], 100), "list")
    step(engine)
    engine.add(newcomer := Echo([9], 1), "newcomer")
    step(engine)
    assert newcomer.written


def test_a_shared_prefix_is_computed_once_even_in_a_burst():
    engine, memory = engine_of()
    writers = [Echo([5] * 160 + [at], 1) for at in range(8)]
    for at, writer in enumerate(writers):
        engine.add(writer, at)
    finish(engine)
    assert sum(map(sum, memory.steps)) == 160 + 8
    assert sum(writer.sequence.reused for writer in writers) == 7 * 160


def test_a_failure_harms_only_its_own_sequence():
    engine, _ = engine_of()
    for owner, token in enumerate((1, POISON, 2, 3)):
        engine.add(Echo([token] * 3, 1), owner)
    failed = {owner: isinstance(piece, Exception) for owner, piece in engine.step()[0]}
    assert failed == {0: False, 1: True, 2: False, 3: False}


def test_only_an_idle_engine_waits_for_company():
    clock = SimpleNamespace(now=0.0)
    engine, memory = engine_of(running=2, max_wait=4, clock=lambda: clock.now)
    engine.add(Echo([1], 2), "lone")
    clock.now = 3
    assert engine.delay() == 1
    clock.now = 4
    assert engine.delay() == 0
    step(engine)
    engine.add(Echo([2], 2), "late")
    step(engine)
    assert engine.delay() == 0  # though it is alone again, and young
    step(engine)
    assert (memory.steps, engine.delay()) == ([[1], [1, 1], [1]], None)

    engine.add(Echo([3], 1), "one")
    assert engine.delay() == 4
    engine.add(Echo([4], 1), "two")
    engine.add(Echo([5], 1), "three")
    assert engine.delay() == 0
    step(engine)
    assert (memory.steps[-1], engine.delay()) == ([1, 1], 0)


def test_a_batch_jobs_texts_give_up_places_and_rest_while_a_caller_is_served():
    engine, memory = engine_of(running=16)
    jobs, caller = [Echo([at, 1], 20) for at in range(30)], Echo([1] * 40, 5)
    for at, writer in enumerate(jobs):
        engine.add(writer, at, background=True)
    step(engine)
    engine.add(caller, "caller")
    for _ in range(5):
        step(engine)
    assert caller.written == 5 and [len(counts) for counts in memory.steps] == [16, 4, 4, 4, 4, 4]
    while engine.delay() is not None:
        step(engine)
    assert {writer.written for writer in jobs} == {20}
