"""Under Triton's interpreter, its kernels agree with torch and transformers."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers as t
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from tiffin.engines.generation.batcher import LogitsRow, Sampling, Sequence
from tiffin.errors import BadInput

pytest.importorskip("triton")

from tiffin.engines.cuda.kernels import rows
from tiffin.engines.cuda.kernels.attention import BatchLayout, Heads, Scoring, attend, make_spans
from tiffin.engines.cuda.sampler import DeviceSampler

CPU = torch.device("cpu")


def ints(values):
    return torch.tensor(np.asarray(values), dtype=torch.int32)


def plain_attention(queries, keys, values, scoring):
    """The queries are the last of the sequence."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = (each.double().repeat_interleave(group, 1) for each in (keys, values))
    scores = torch.einsum("qhf,khf->hqk", queries.double(), keys) * scoring.scale
    if scoring.soft_cap:
        scores = scoring.soft_cap * (scores / scoring.soft_cap).tanh()
    ahead = torch.arange(len(keys)) - torch.arange(len(keys) - len(queries), len(keys))[:, None]
    most_ahead, most_back = (10**6 if each is None else each for each in (scoring.ahead, scoring.back))
    scores = scores.masked_fill((ahead > most_ahead) | (ahead < -most_back), -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.double()[:, None, None].expand(-1, len(queries), 1)], -1)
    return torch.einsum("hqk,khf->qhf", scores.softmax(-1)[..., : len(keys)], values).flatten(1)


@settings(max_examples=25)
@given(
    chunks=st.lists(st.tuples(st.integers(0, 140), st.integers(1, 40)), min_size=1, max_size=3),
    heads=st.sampled_from([Heads(2, 2, 16), Heads(6, 2, 24), Heads(5, 1, 8)]),
    kind=st.sampled_from(["decode", "prefill", "encoder"]),
    window=st.sampled_from([None, 0, 7, 70]),
    soft_cap=st.sampled_from([None, 2.0]),
    sinks=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float16]),
)
def test_attention(chunks, heads, kind, window, soft_cap, sinks, dtype):
    torch.manual_seed(0)
    counts = np.array([{"decode": 1, "prefill": new, "encoder": old + 1}[kind] for old, new in chunks])
    lengths = counts + [0 if kind == "encoder" else old for old, _ in chunks]
    scoring = Scoring(
        0.7, window, window if kind == "encoder" else 0, soft_cap, torch.randn(heads.queries) if sinks else None
    )
    queries = [torch.randn(count, heads.queries, heads.size).to(dtype) for count in counts]
    pairs = [torch.randn(2, length, heads.kv, heads.size).to(dtype) for length in lengths]
    if kind == "encoder":
        cache, tables, origins = torch.cat(pairs, 1).flatten(2), None, lengths.cumsum() - lengths
    else:  # The blocks are scattered, and every unused slot holds NaN.
        cache = torch.full((2, 40 * 16, heads.kv * heads.size), torch.nan, dtype=dtype)
        tables, origins = torch.randperm(40).int(), 13 * np.arange(len(chunks))
        for origin, pair in zip(origins, pairs, strict=True):
            at = torch.arange(pair.shape[1])
            cache[:, tables[origin + at // 16] * 16 + at % 16] = pair.flatten(2)
    tile = heads.tile_queries(dtype, kind == "decode")
    spans = ints(make_spans(counts, (origins, 0 * lengths, lengths), heads.group, tile))
    positions = ints(
        [at for length, count in zip(lengths, counts, strict=True) for at in range(length - count, length)]
    )
    got = attend(
        torch.cat(queries).flatten(1), *cache, heads, BatchLayout(spans, positions, tables, kind == "decode"), scoring
    )
    wanted = torch.cat([plain_attention(own, *pair, scoring) for own, pair in zip(queries, pairs, strict=True)])
    torch.testing.assert_close(got.double(), wanted, rtol=0, atol=1e-5 if dtype == torch.float32 else 4e-3)


@pytest.mark.parametrize(("ours", "name"), [("gelu",) * 2, ("tanh_gelu", "gelu_new"), ("relu",) * 2, ("silu",) * 2])
def test_activations(ours, name):
    x = torch.linspace(-9, 9, 5 * 2200).view(2200, 5).T.contiguous()
    function = t.activations.ACT2FN[name]
    torch.testing.assert_close(rows.activate(x, ours, gated=False), function(x))
    torch.testing.assert_close(rows.activate(x, ours, gated=True), function(x[:, :1100]) * x[:, 1100:])


def sampled(logits, sequences, sampler=None):
    sampler = sampler or DeviceSampler(len(logits), len(sequences), CPU)
    given_rows = [LogitsRow(each, len(each.tokens)) for each in sequences]
    return sampler.sample(torch.tensor(logits).repeat(len(sequences), 1), given_rows)()


@settings(max_examples=20)
@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.3, 1.7]),
    top_k=st.sampled_from([1, 40, 10**9]),
    top_p=st.sampled_from([0.0, 0.5, 0.93, 1.0]),
    min_p=st.sampled_from([0.0, 0.05]),
    typical_p=st.sampled_from([0.6, 1.0]),
    penalty=st.sampled_from([0.7, 1.0, 1.5]),
)
def test_a_filtered_draw_is_the_plain_draw_among_the_tokens_that_transformers_keeps(
    seed, temperature, top_k, top_p, min_p, typical_p, penalty
):
    logits, prompt = np.random.default_rng(seed).normal(0, 2, 600).astype(np.float32), list(range(0, 600, 3))
    steps = [t.RepetitionPenaltyLogitsProcessor(penalty), t.TemperatureLogitsWarper(temperature)]
    steps += [t.TopKLogitsWarper(top_k), t.TopPLogitsWarper(top_p), t.MinPLogitsWarper(min_p)]
    steps += [t.TypicalLogitsWarper(typical_p)] if typical_p < 1 else []
    wanted = t.LogitsProcessorList(steps)(torch.tensor([prompt]), torch.tensor(logits[None]))[0].numpy()
    sampling = Sampling(temperature, top_k, top_p, min_p, typical_p, penalty)
    got, plain = (
        [each.token for each in sampled(scores, [Sequence(prompt, sampling=own, seed=(seed, at)) for at in range(3)])]
        for scores, own in ((logits, sampling), (wanted, Sampling(1.0)))
    )
    assert got == plain


@pytest.mark.parametrize(("sampling", "kept"), [(Sampling(1, top_k=3), 3), (Sampling(1, top_p=0.6), 4)])
def test_a_cut_falls_between_the_closest_of_scores_in_a_wide_vocabulary(sampling, kept):
    logits, best = np.full(5000, -30, np.float32), [4999, 7, 4096, 300, 12, 4095]
    logits[best] = -1e-5 * np.arange(6)
    assert {
        each.token for each in sampled(logits, [Sequence([0], sampling=sampling, seed=(0, at)) for at in range(14)])
    } == {*best[:kept]}


def test_tokens_are_drawn_by_their_probabilities():
    probabilities = {0: 0.5, 31: 0.1, 32: 0.25, 69: 0.15}
    logits = np.full(70, -np.inf, np.float32)
    logits[list(probabilities)] = np.log(list(probabilities.values()))
    sequences = [Sequence([0] * (1 + at % 20), sampling=Sampling(1), seed=(at // 20, 0)) for at in range(200)]
    drawn = Counter(each.token for each in sampled(logits, sequences))
    assert chisquare([drawn[token] for token in probabilities], [200 * x for x in probabilities.values()]).pvalue > 0.01


def test_penalties_follow_a_sequence_that_loses_its_slot_to_others():
    logits, sampler = np.array([4, 3.1, 2.9, 0.3], np.float32), DeviceSampler(4, 2, CPU)
    sampling = Sampling(presence_penalty=0.5, frequency_penalty=0.25, logit_bias={3: 2})
    sequences = [Sequence([1, 4], sampling=sampling) for _ in range(3)]  # An image's token may have no logit.
    for batch in [(0, 1), (1, 0), (2, 1), (0,), (2, 1), (0, 2)] * 2:
        for sequence, _, token, _ in sampled(logits, [sequences[at] for at in batch], sampler):
            counts = np.bincount(np.array(sequence.tokens[2:], int), minlength=4)
            assert token == (logits + np.array([0, 0, 0, 2]) - 0.5 * (counts > 0) - 0.25 * counts).argmax()
            sequence.tokens.append(token)


def test_masks_bans_and_logprobs():
    logits = np.random.default_rng(0).normal(0, 2, 70).astype(np.float32)
    order, logprobs = np.argsort(-logits).tolist(), torch.tensor(logits).log_softmax(0).tolist()
    allowed = np.packbits(np.isin(np.arange(70), order[4:]), bitorder="little")
    cases = [{}, {"banned": tuple(order[:2]), "logprobs": 0}, {"allowed": allowed, "logprobs": 2}]
    cases += [{"allowed": 0 * allowed}]
    plain, banned, masked, impossible = sampled(logits, [Sequence([0], **each) for each in cases])
    assert (plain.token, plain.logprobs) == (order[0], None)
    assert (banned.token, banned.logprobs) == (order[2], (pytest.approx(logprobs[order[2]]), 3, []))
    assert (masked.token, masked.logprobs.rank) == (order[4], 5)
    assert masked.logprobs.top == [(token, pytest.approx(logprobs[token])) for token in order[:2]]
    assert isinstance(impossible.token, BadInput)
    logits[69] = np.nan
    assert type(sampled(logits, [Sequence([0], sampling=Sampling(1))])[0].token) is ArithmeticError
