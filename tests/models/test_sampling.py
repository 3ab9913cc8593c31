"""The sampler's probabilities are held against transformers' logits processors."""

import numpy as np
import torch
import transformers as t
from hypothesis import given
from hypothesis import strategies as st

from tiffin.engines.generation.batcher import Sampling
from tiffin.engines.generation.sampling import SequenceSampler


@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.3, 1.0, 1.7]),
    top_k=st.sampled_from([1, 5, 1000]),
    top_p=st.sampled_from([0.0, 0.5, 0.93, 1.0]),
    min_p=st.sampled_from([0.0, 0.05]),
    typical_p=st.sampled_from([0.6, 1.0]),
    penalty=st.sampled_from([0.7, 1.0, 1.5]),
)
def test_the_probabilities_are_transformers(seed, temperature, top_k, top_p, min_p, typical_p, penalty):
    logits, prompt = np.random.default_rng(seed).normal(0, 2, 600).astype(np.float32), list(range(0, 600, 3))
    steps = [t.RepetitionPenaltyLogitsProcessor(penalty), t.TemperatureLogitsWarper(temperature)]
    steps += [t.TopKLogitsWarper(top_k), t.TopPLogitsWarper(top_p), t.MinPLogitsWarper(min_p)]
    steps += [t.TypicalLogitsWarper(typical_p)] if typical_p < 1 else []
    wanted = t.LogitsProcessorList(steps)(torch.tensor([prompt]), torch.tensor(logits[None])).softmax(-1)[0]
    sampler = SequenceSampler(Sampling(temperature, top_k, top_p, min_p, typical_p, penalty), prompt, [0])
    scores = sampler.scores(logits, None)
    weights = sampler.weights(scores - scores.max())
    assert np.allclose(weights / weights.sum(), wanted, atol=1e-5)
