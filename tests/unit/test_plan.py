"""The plan cuts items into the cheapest batches that keep the limits."""

from itertools import combinations, pairwise

from hypothesis import given
from hypothesis import strategies as st

from tiffin.runner.plan import Costs, plan_batches

costs = st.builds(Costs, st.integers(1, 400), st.integers(0, 60))


@given(st.lists(st.tuples(st.integers(0, 200), st.sampled_from("ab")), max_size=60), costs, st.integers(1, 12))
def test_every_item_is_in_one_batch_within_the_limits(items, costs, max_items):
    sizes, keys = [size for size, _ in items], [key for _, key in items]
    batches = plan_batches(sizes, keys, costs, max_items)
    assert sorted(index for batch in batches for index in batch) == list(range(len(items)))
    for batch in batches:
        assert len({keys[index] for index in batch}) == 1
        assert len(batch) <= max_items
        assert len(batch) == 1 or len(batch) * max(sizes[index] for index in batch) <= costs.token_budget


@given(st.lists(st.integers(1, 100), min_size=1, max_size=8).map(sorted), costs, st.integers(1, 8))
def test_no_other_cut_is_cheaper(sizes, costs, max_items):
    def cost(batches):
        if any(len(b) > max_items or (len(b) > 1 and len(b) * max(b) > costs.token_budget) for b in batches):
            return float("inf")
        return sum(len(batch) * max(batch) + costs.pass_overhead for batch in batches)

    cuts = (cut for count in range(len(sizes)) for cut in combinations(range(1, len(sizes)), count))
    cheapest = min(cost([sizes[a:b] for a, b in pairwise([0, *cut, len(sizes)])]) for cut in cuts)
    planned = plan_batches(sizes, [None] * len(sizes), costs, max_items)
    assert cost([[sizes[index] for index in batch] for batch in planned]) == cheapest


@given(st.lists(st.integers(0, 200), max_size=60), st.integers(1, 400), st.integers(1, 12))
def test_without_padding_each_pass_is_as_full_as_it_may_be(sizes, budget, max_items):
    batches = plan_batches(sizes, [None] * len(sizes), Costs(budget, 0, pads=False), max_items)
    assert sorted(index for batch in batches for index in batch) == list(range(len(sizes)))
    tokens = [sum(sizes[index] for index in batch) for batch in batches]
    assert all(
        len(batch) <= max_items and (len(batch) == 1 or own <= budget)
        for batch, own in zip(batches, tokens, strict=True)
    )
    for batch, own, following in zip(batches, tokens, batches[1:], strict=False):
        assert len(batch) == max_items or own + sizes[following[0]] > budget


def test_short_texts_are_not_padded_to_a_long_one():
    assert plan_batches([200, 9, 10, 210, 8], [None] * 5, Costs(1024, 24), 64) == [[4, 1, 2], [0, 3]]
