"""A draft continues the longest earlier match, and is as long as the step can afford."""

import random

from hypothesis import given
from hypothesis import strategies as st

from tiffin.engines.generation.batcher import PlacedImages, PromptImage, Sequence
from tiffin.engines.generation.drafts import MAX_DRAFT, NgramDrafter, StepCosts

FREE = StepCosts(fixed_tokens=1e12, least_probability=0, max_tokens=999)
CPU = StepCosts(fixed_tokens=7, least_probability=0.2, max_tokens=24)
PASSAGE = list(range(100, 200))


def draft(sequence, costs=FREE, tokens=1):
    return NgramDrafter(costs)([sequence], tokens).get(sequence, [])


@given(st.lists(st.sampled_from([0, 1, 0xD800, 200_000]), min_size=1, max_size=30))
def test_a_draft_continues_the_longest_and_latest_match(tokens):
    def matching(end):
        return max(count for count in range(end + 1) if tokens[end - count : end] == tokens[len(tokens) - count :])

    length, end = max(((matching(end), end) for end in range(1, len(tokens))), default=(0, 0))
    wanted = list(tokens)
    for at in range(end, end + MAX_DRAFT * (length >= 2)):
        wanted.append(wanted[at])
    assert draft(Sequence(list(tokens))) == wanted[len(tokens) :]


def test_a_draft_ends_before_the_last_token_and_skips_the_one_in_flight():
    tokens = PASSAGE + PASSAGE[:20]
    assert draft(Sequence(tokens, max_length=124)) == [120, 121, 122]
    assert draft(Sequence(tokens, max_length=124, in_flight=1)) == [121, 122]


def test_an_images_placeholders_are_never_drafted():
    placed = PlacedImages((PromptImage([2, 3], b"", {}),))
    assert draft(Sequence([1, 2, 9, 9, 1, 2], placed=placed)) == []


def test_drafts_shrink_as_the_batch_fills():
    lengths = [len(draft(Sequence(PASSAGE + PASSAGE[:40]), CPU, tokens)) for tokens in (1, 4, 16, 24)]
    assert lengths[0] > lengths[1] > lengths[2] > lengths[3] == 0


def test_a_sequence_backs_off_while_its_guesses_miss_and_comes_back():
    drafter, rng, sequence = NgramDrafter(CPU), random.Random(0), Sequence(list(PASSAGE))

    def drafted(tokens):
        counts = []
        for token in tokens:
            sequence.tokens.append(token)
            counts.append(len(drafter([sequence], 1).get(sequence, [])))
        return counts

    noise = drafted(rng.choices(range(10), k=400))  # Pairs recur all the time here, and predict nothing.
    unlearned = [len(draft(Sequence(sequence.tokens[:end]), CPU)) for end in range(401, 501)]
    assert 4 * sum(noise[300:]) < sum(unlearned)
    assert drafted(PASSAGE[:60])[-1] >= 8
