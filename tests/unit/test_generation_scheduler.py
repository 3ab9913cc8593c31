"""The engine schedules prefill and decode over a network that only remembers which token is in which slot."""

import random
from functools import reduce
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiffin.engines.generation.batcher import PlacedImages, PromptImage, Sample, Sequence
from tiffin.engines.generation.blocks import BLOCK_TOKENS
from tiffin.engines.generation.engine import Engine
from tiffin.engines.generation.layout import CacheLayout, LayerGroup, group_layers
from tiffin.engines.generation.paged import PagedBatcher
from tiffin.engines.generation.scheduler import StepScheduler
from tiffin.errors import TooLarge
from tiffin.messages import Choice
from tiffin.runner.faults import presentable

POISON, IMAGE = 999, 998
FULL = (LayerGroup((0,)),)


def chained(previous, token):
    return hash((previous, token))


def digest(tokens):
    return reduce(chained, tokens, 0) % 3


class FakeDevice:
    """Acts as a network, its sampler and its tower.

    A slot holds its group, and the hashes of the text before and with its token. A state holds the second hash.
    So a step that reads what another has overwritten finds a broken chain.
    """

    def __init__(self, layout, most_tokens=float("inf")):
        self.layout, self.slots, self.states = layout, {}, {-1: 0}
        self.most_tokens, self.steps, self.drawn, self.faults, self.encoded = most_tokens, [], [], [], []

    def forward(self, step):
        ids = np.array([self.drawn[-1 - each] if each < 0 else each for each in step.ids])
        if step.images:
            ids[step.images.places] = np.concatenate(step.images.rows)
            self.faults += ["a cut image"] * (step.images.horizons >= step.lengths.repeat(step.counts)).any().item()
        # A step that fails has written something already.
        self.slots |= dict.fromkeys(step.slots.ravel().tolist(), (None, None, None))
        self.states |= dict.fromkeys(step.states[:, 1].tolist() if self.layout.states else ())
        if POISON in ids:
            raise RuntimeError
        if len(ids) > self.most_tokens:
            raise RuntimeError("CUDA out of memory")
        self.faults += ["a shared slot"] * (len(set(step.slots.flat)) < step.slots.size)
        self.steps.append(step.counts.tolist())
        hashes = []
        for chunk, rows in enumerate(np.split(np.arange(len(ids)), step.counts.cumsum()[:-1])):
            found = {self._read(step, chunk, group) for group in range(len(self.layout.groups))}
            found |= {self.states[step.states[chunk, 0]]} if self.layout.states else set()
            self.faults += ["contexts that differ"] * (len(found) > 1)
            last = found.pop()
            for row in rows:
                before, last = last, chained(last, int(ids[row]))
                self.slots |= {slot: (group, before, last) for group, slot in enumerate(step.slots[:, row].tolist())}
                hashes.append(last)
            if self.layout.states:
                self.states[step.states[chunk, 1]] = last
        return np.array([hashes[at] % 3 for at in step.wanted])

    def _read(self, step, chunk, group):
        """Returns the hash of the text before a chunk, from the slots in the group's window."""
        start, back = step.lengths[chunk] - step.counts[chunk], self.layout.groups[group].back
        index, offset = np.divmod(np.arange(0 if back is None else max(0, start - back), start), BLOCK_TOKENS)
        slots = step.tables[group, step.table_starts[chunk] + index] * BLOCK_TOKENS + offset
        last = None
        for own, before, after in map(self.slots.get, slots.tolist()):
            self.faults += ["a broken chain"] * (own != group or last not in (None, before))
            last = after
        return last or 0

    def run(self, awaited, announce):
        for sequence, image in awaited[:1]:
            sequence.encoded[image] = np.full(len(image.places), image.digest[0])
            self.encoded.append(image)
        return []

    def sample(self, logits, rows):
        live = [(row, logit) for row, logit in zip(rows, logits.tolist(), strict=True) if row]
        self.drawn = [logit for row, logit in live if row.draws]
        return lambda: [Sample(*row, logit) for row, logit in live]


class Echo:
    """Acts as a sequence's state, and checks each sample. With `stops`, it ends before its length limit."""

    def __init__(self, prompt, count, scores_prompt=False, stops=False, picture=0, two_way=False, salt=""):
        self.sequence = Sequence(
            list(prompt), len(prompt) + count + stops, scores_prompt=scores_prompt, cache_salt=salt
        )
        if places := [at for at, token in enumerate(prompt) if token == IMAGE]:
            self.sequence.placed = PlacedImages((PromptImage(places, bytes([picture, len(places)]), {}, two_way),))
        self.picture = picture
        self.count, self.generated, self.positions = count, 0, set()

    def take(self, sample):
        tokens = self.sequence.tokens
        if isinstance(sample.token, Exception):
            raise sample.token
        seen = [self.picture if token == IMAGE else token for token in tokens[: sample.position]]
        assert sample.position <= len(tokens) and sample.token == digest(seen)
        self.positions.add(sample.position - 1)
        if sample.position < len(tokens):
            return None
        tokens.append(sample.token)
        self.generated, self.sequence.scores_prompt = self.generated + 1, False
        return Choice(0, 0, ids=tokens[-1:], finish="length" if self.generated == self.count else None)


def engine_of(
    blocks=2000, running=64, budget=64, overlaps=False, most_tokens=float("inf"), groups=FULL, states=0, drafter=None,
    **options,
):  # fmt: skip
    device = FakeDevice(layout := CacheLayout(blocks, groups, max(budget, 20), states), most_tokens)
    device.scheduler = StepScheduler(layout, running, budget, drafter)
    batcher = PagedBatcher(device, device, device.scheduler, overlaps, device)
    return Engine(batcher, running, **options), device


def guessing(rng):
    """Makes a drafter whose tokens are mostly right. Some are wrong, and a few would make the pass fail."""

    def draft(sequence):
        picture = sequence.placed.images[0].digest[0] if sequence.placed.images else 0
        tokens = [picture if token == IMAGE else token for token in sequence.tokens]
        for _ in range(min(rng.randrange(22), sequence.max_length - len(tokens) - 1)):
            tokens.append(rng.choices([digest(tokens), 1, POISON], [200, 20, 1])[0])
        return tokens[sequence.length :]

    return lambda decoding, _: {sequence: draft(sequence) for sequence in decoding}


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
    shared=st.just(20) | st.integers(0, 50),
    own=st.lists(st.integers(0, 2), min_size=1, max_size=20),
    image=st.sampled_from([0, 0, 1, 20]),
    picture=st.integers(3, 4),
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
    st.sampled_from([(None,), (None, 3, 3), (17,), (33, None)]),
    st.sampled_from([0, 0, 3, 7, 30]),
    st.booleans(),
    st.none() | st.integers(0, 99).map(lambda seed: guessing(random.Random(seed))),
)
def test_everyone_sees_their_own_context_and_ends(
    overlaps, arrivals, spare, running, budget, most_tokens, backs, states, two_way, drafter
):
    groups = tuple(LayerGroup((layer,), back) for layer, back in enumerate(backs))
    longest = max(each.shared + each.image + len(each.own) + each.count + each.stops for each in arrivals)
    blocks = spare + CacheLayout(0, groups, max(budget, 20)).blocks_needed(longest)
    engine, device = engine_of(blocks, running, budget, overlaps, most_tokens, groups, states, drafter)
    staying = []
    for each in arrivals:
        image = [IMAGE] * (min(each.image, most_tokens) if two_way else each.image)
        prompt = [7] * each.shared + image + each.own[bool(image) :]
        state = Echo(prompt, each.count, each.scored, each.stops, each.picture, two_way)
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
    most = budget + 20 * two_way + 20 * running * bool(drafter)
    assert all(len(counts) <= running and sum(n for n in counts if n > 1) <= most for counts in device.steps)
    assert device.faults == [] and device.scheduler._cache.states.available == states
    report = engine.report()
    assert (report.running, report.waiting, report.cache_used) == (0, 0, 0)


def answered(engine, prompt, count=1, **options):
    engine.add(state := Echo(prompt, count, **options), "caller")
    finish(engine)
    return state.sequence


@pytest.mark.parametrize("overlaps", [False, True])
def test_right_drafts_save_passes_and_their_tokens_become_a_prefix(overlaps):
    def foresee(decoding, _):
        (sequence,) = decoding or [None]
        tokens = list(sequence.tokens) if sequence else []
        while sequence and len(tokens) < min(sequence.length + 9, sequence.max_length - 1):
            tokens.append(digest(tokens))
        return {each: tokens[each.length :] for each in decoding}

    engine, device = engine_of(overlaps=overlaps, drafter=foresee)
    first = answered(engine, [5] * 8, 41)
    report = engine.report()
    assert device.steps == [[8], [10], [10], [10], [10]] and (report.drafted_tokens, report.accepted_tokens) == (36, 36)
    assert answered(engine, [*first.tokens, 5]).reused == 48 and device.faults == []


def test_windowed_layers_let_a_cache_hold_a_longer_sequence():
    groups = group_layers({layer: 31 if (layer + 1) % 6 else None for layer in range(18)})
    assert [group.back for group in groups] == [31] * 5 + [None] and {len(group.layers) for group in groups} == {3}
    engine, device = engine_of(blocks=100, groups=groups)
    # Each window holds 7 blocks at most. Without freeing, the six groups would have 16 blocks each.
    assert device.layout.longest(10_000) == 65 * BLOCK_TOKENS
    assert len(answered(engine, [5] * 1000, 40).tokens) == 65 * BLOCK_TOKENS
    assert device.faults == [] and not engine.report().preemptions


@pytest.mark.parametrize(("back", "states"), [(None, 12), (20, 0)])
def test_the_next_turn_of_a_chat_reuses_its_prefix(back, states):
    engine, device = engine_of(groups=(*FULL, LayerGroup((1,), back)), states=states)
    history, thinking = list(range(10, 108)), [4] * 4
    first = answered(engine, history + thinking, 300)
    assert answered(engine, first.tokens + [5] * 9).reused == 400
    assert answered(engine, history + [6] * 30).reused >= 80  # This template drops the reasoning.
    assert answered(engine, history + [6] * 30, salt="other").reused == 0
    answered(engine, history[:40] + [1] * 50)  # The first prompt to branch here leaves a snapshot for the next.
    assert answered(engine, history[:40] + [2] * 50).reused == 32
    assert device.faults == []


def test_a_prefix_is_reused_only_for_the_same_image():
    engine, device = engine_of()
    prompt = [5] * 20 + [IMAGE] * 20 + [6] * 20
    assert [answered(engine, prompt, picture=each).reused for each in (1, 2, 1)] == [0, 16, 48]
    assert [image.digest[0] for image in device.encoded] == [1, 2]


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


# With state, the snapshot that is kept lies a few tokens before the end of the prompt.
@pytest.mark.parametrize(("slots", "shared"), [(0, 160), (24, 144)])
def test_a_shared_prefix_is_computed_once_even_in_a_burst(slots, shared):
    engine, device = engine_of(states=slots)
    states = [Echo([5] * 160 + [at], 1) for at in range(8)]
    for at, state in enumerate(states):
        engine.add(state, at)
    finish(engine)
    assert sum(map(sum, device.steps)) == shared + 8 * (161 - shared)
    assert sum(state.sequence.reused for state in states) == 7 * shared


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
