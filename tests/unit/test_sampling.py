"""The sampler draws by probability and applies its penalties."""

from collections import Counter

import numpy as np
from scipy.stats import chisquare

from tiffin.engines.generation.batcher import Sampling
from tiffin.engines.generation.sampling import SequenceSampler


def test_tokens_are_drawn_by_their_probabilities():
    probabilities = {0: 0.4, 255: 0.1, 256: 0.25, 300: 0.05, 699: 0.2}
    logits = np.full(700, -np.inf, np.float32)
    logits[list(probabilities)] = np.log(list(probabilities.values()))
    sampler = SequenceSampler(Sampling(temperature=1), [], [0])
    drawn = Counter(sampler.pick(logits, None) for _ in range(4000))
    assert (
        chisquare([drawn[token] for token in probabilities], [4000 * each for each in probabilities.values()]).pvalue
        > 0.01
    )


def test_presence_and_frequency_count_only_generated_tokens():
    sampler = SequenceSampler(Sampling(presence_penalty=0.5, frequency_penalty=0.25, logit_bias={2: -1}), [1], [0])
    logits = np.array([9, 1, 1], np.float32)
    assert [sampler.pick(logits, None) for _ in range(3)] == [0, 0, 0]
    assert sampler.scores(logits, None).tolist() == [9 - 0.5 - 3 * 0.25, 1, 0]
