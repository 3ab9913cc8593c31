"""The engine schedules prefill and decode over a network that only remembers which token is in which slot."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiffin.engines.generation.batcher import Sample, Sequence
from tiffin.engines.generation.blocks import BLOCK_TOKENS, blocks_for
from tiffin.engines.generation.engine import Engine
from tiffin.engines.generation.paged import PagedBatcher
from tiffin.engines.generation.scheduler import StepScheduler
from tiffin.errors import TooLarge
from tiffin.messages import Choice
from tiffin.runner.faults import presentable

POISON = 999


def digest(tokens):
    return hash(tuple(tokens)) % 3


class FakeDevice:
    """Acts as a network and its sampler. A token's one logit is a digest of its cached context, and is its sample."""

    def __init__(self, blocks, most_tokens=float("inf")):
        self.slots = np.full((blocks, BLOCK_TOKENS), -1)
        self.most_tokens, self.steps, self.drawn = most_tokens, [], []

    def forward(self, step):
        ids = [self.drawn[-1 - each] if each < 0 else each for each in step.ids]
        if POISON in ids:
            raise RuntimeError
        if len(ids) > self.most_tokens:
            raise RuntimeError("CUDA out of memory")
        assert len(set(step.slots)) == len(step.slots)
        self.slots.flat[step.slots] = ids
        self.steps.append(step.counts.tolist())
        starts = step.table_starts.repeat(step.counts)
        tables = (step.tables[starts[at] :][: blocks_for(step.positions[at] + 1)] for at in step.wanted)
        seen = (
            self.slots[table].ravel()[: step.positions[at] + 1] for table, at in zip(tables, step.wanted, strict=True)
        )
        return [digest(each.tolist()) for each in seen]

    def sample(self, logits, rows):
        live = [(row, logit) for row, logit in zip(rows, logits, strict=True) if row]
        self.drawn = [logit for row, logit in live if row.draws]
        return lambda: [Sample(*row, logit) for row, logit in live]


class Echo:
    """Acts as a sequence's state, and checks each sample. With `stops`, it ends before its length limit."""

    def __init__(self, prompt, count, scores_prompt=False, stops=False):
        self.sequence = Sequence(list(prompt), len(prompt) + count + stops, scores_prompt=scores_prompt)
        self.count, self.generated, self.positions = count, 0, set()

    def take(self, sample):
        tokens = self.sequence.tokens
        if isinstance(sample.token, Exception):
            raise sample.token
        assert sample.position <= len(tokens) and sample.token == digest(tokens[: sample.position])
        self.positions.add(sample.position - 1)
        if sample.position < len(tokens):
            return None
        tokens.append(sample.token)
        self.generated, self.sequence.scores_prompt = self.generated + 1, False
        return Choice(0, 0, ids=tokens[-1:], finish="length" if self.generated == self.count else None)


def engine_of(blocks=2000, running=64, budget=64, overlaps=False, most_tokens=float("inf"), **options):
    device = FakeDevice(blocks, most_tokens)
    batcher = PagedBatcher(device, device, StepScheduler(blocks, running, budget), overlaps)
    return Engine(batcher, running, **options), device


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
    stops=st.booleans(),
    steps_after=st.integers(0, 6),
    someone_leaves=st.booleans(),
)


@pytest.mark.parametrize("overlaps", [False, True])
@given(
    st.lists(ARRIVAL, min_size=1, max_size=12),
    st.integers(0, 12),
    st.integers(1, 6),
    st.integers(1, 70),
    st.sampled_from([2, 9, 1000]),
)
def test_everyone_sees_their_own_context_and_ends(overlaps, arrivals, spare, running, budget, most_tokens):
    blocks = spare + max(blocks_for(each.shared + len(each.own) + each.count + each.stops) for each in arrivals)
    engine, device = engine_of(blocks, running, budget, overlaps, most_tokens)
    staying = []
    for each in arrivals:
        state = Echo([7] * each.shared + each.own, each.count, each.scored, each.stops)
        engine.add(state, each.owner)
        staying.append((state, each))
        for _ in range(each.steps_after):
            if engine.delay() is not None:
                step(engine)
        if each.someone_leaves:
            engine.remove(staying.pop(len(staying) // 2)[0])
    finish(engine)

    for state, each in staying:
        assert state.generated == each.count
        assert not each.scored or state.positions == set(range(len(state.sequence.tokens) - 1))
    assert all(len(counts) <= running and sum(n for n in counts if n > 1) <= budget for counts in device.steps)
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
        assert short.generated


def test_a_long_prefill_runs_beside_a_decode_and_is_not_starved():
    engine, _ = engine_of()
    engine.add(running := Echo([1], 500), "running")
    engine.add(long := Echo([2] * 800, 1), "long")
    for steps in range(1, 52):
        engine.add(Echo([10 + steps] * 64, 1), steps)
        step(engine)
        assert running.generated == steps
    assert long.generated


def test_small_ones_pass_one_that_does_not_fit_but_not_for_ever():
    engine, _ = engine_of(blocks=12)
    engine.add(Echo([1] * 20, 8), "first")
    step(engine)
    engine.add(large := Echo([2] * 170, 1), "large")
    small = [Echo([10 + at] * 20, 8) for at in range(100)]
    for at, state in enumerate(small):
        engine.add(state, at)
        step(engine)
    assert small[0].generated and large.generated


def test_a_list_is_preempted_for_a_newcomer():
    engine, _ = engine_of(running=4)
    for at in range(5):
        engine.add(Echo([at], 100), "list")
    step(engine)
    engine.add(newcomer := Echo([9], 1), "newcomer")
    step(engine)
    assert newcomer.generated


def test_a_shared_prefix_is_computed_once_even_in_a_burst():
    engine, device = engine_of()
    states = [Echo([5] * 160 + [at], 1) for at in range(8)]
    for at, state in enumerate(states):
        engine.add(state, at)
    finish(engine)
    assert sum(map(sum, device.steps)) == 160 + 8
    assert sum(state.sequence.reused for state in states) == 7 * 160


def test_a_failure_harms_only_its_own_sequence():
    engine, _ = engine_of()
    for owner, token in enumerate((1, POISON, 2, 3)):
        engine.add(Echo([token] * 3, 1), owner)
    failed = {owner: isinstance(piece, Exception) for owner, piece in engine.step()[0]}
    assert failed == {0: False, 1: True, 2: False, 3: False}


def test_the_next_step_starts_before_this_ones_tokens_are_taken_and_none_follows_a_known_end():
    engine, device = engine_of(overlaps=True)
    engine.add(state := Echo([1, 2, 3], 3), "caller")
    step(engine)
    assert (state.generated, device.steps) == (1, [[3], [1]])
    finish(engine)
    assert (state.generated, device.steps) == (3, [[3], [1], [1]])


def test_a_failure_with_a_step_in_flight_harms_only_its_own_sequence():
    engine, _ = engine_of(overlaps=True)
    engine.add(running := Echo([1] * 3, 9), "running")
    step(engine)
    engine.add(Echo([POISON] * 3, 1), "poisoned")
    outputs = [each for _ in range(8) for each in engine.step()[0]]
    assert [owner for owner, piece in outputs if isinstance(piece, Exception)] == ["poisoned"]
    assert running.generated == 9


def test_a_sequence_that_can_never_fit_the_memory_is_told_so():
    engine, _ = engine_of(overlaps=True, most_tokens=0)
    engine.add(Echo([1] * 40, 1), "caller")
    ((_, error),) = engine.step().outputs
    assert isinstance(presentable(error), TooLarge)


def test_only_an_idle_engine_waits_to_fill_a_batch():
    clock = SimpleNamespace(now=0.0)
    engine, device = engine_of(running=2, max_wait=4, clock=lambda: clock.now)
    engine.add(Echo([1], 2), "lone")
    clock.now = 3
    assert engine.delay() == 1
    clock.now = 4
    assert engine.delay() == 0
    step(engine)
    engine.add(Echo([2], 2), "late")
    step(engine)
    assert engine.delay() == 0  # It does not wait, though it is alone again and new.
    step(engine)
    assert (device.steps, engine.delay()) == ([[1], [1, 1], [1]], None)

    engine.add(Echo([3], 1), "one")
    assert engine.delay() == 4
    engine.add(Echo([4], 1), "two")
    engine.add(Echo([5], 1), "three")
    assert engine.delay() == 0
    step(engine)
    assert (device.steps[-1], engine.delay()) == ([1, 1], 0)


def test_a_batch_jobs_sequences_are_preempted_or_paused_while_a_caller_is_served():
    engine, device = engine_of(running=16)
    jobs, caller = [Echo([at, 1], 20) for at in range(30)], Echo([1] * 40, 5)
    for at, state in enumerate(jobs):
        engine.add(state, at, background=True)
    step(engine)
    engine.add(caller, "caller")
    for _ in range(5):
        step(engine)
    assert caller.generated == 5 and [len(counts) for counts in device.steps] == [16, 4, 4, 4, 4, 4]
    while engine.delay() is not None:
        step(engine)
    assert {state.generated for state in jobs} == {20}
