"""Draws a token from each row of logits. One program has a whole row, so no row depends on another.

Nothing is sorted. A filter keeps the weights above a cut, and the cut is found two bits at a time, because floats
that are not negative have the same order as their bits.
"""

import numpy as np
import torch
import triton
import triton.language as tl

RULED_OUT, NOT_FINITE = -1, -2  # A draw that fails gives one of these in place of a token.

# Each draw has this record of 32-bit words. An offset counts words from the first record, and 0 means none.
DRAW = np.dtype(
    [
        ("seed", np.uint64),
        *((name, np.int32) for name in ("row", "history", "mask_offset", "bias_offset", "bias_count", "top_k")),
        *((name, np.float32) for name in ("temperature", "top_p", "min_p", "typical_p")),
        *((name, np.float32) for name in ("repetition_penalty", "presence_penalty", "frequency_penalty", "unused")),
    ]
)

_COUNT, _MASS, _TYPICAL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_ONE_BITS = tl.constexpr(0x3F800000)
_LEAST_BITS = tl.constexpr(0x00800000)  # These are the bits of the smallest normal float.


def draw(
    tokens: torch.Tensor, scores: torch.Tensor, records: torch.Tensor, histories: torch.Tensor, count: int
) -> None:
    """Draws, overwriting the scores. A history is twice each token's count in the answer, plus 1 if in the prompt."""
    vocabulary = scores.shape[1]
    block = min(4096, triton.next_power_of_2(vocabulary))
    _draw[(count,)](
        tokens, scores, records, histories,
        VOCABULARY=vocabulary, BLOCK=block, RECORD_WORDS=DRAW.itemsize // 4, num_warps=max(1, block // 256),
    )  # fmt: skip


@triton.jit
def _draw(
    tokens: tl.tensor, scores: tl.tensor, records: tl.tensor, histories: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, RECORD_WORDS: tl.constexpr,
) -> None:  # fmt: skip
    record = records + tl.program_id(0) * RECORD_WORDS
    row, history = scores + tl.load(record + 2).to(tl.int64) * VOCABULARY, tl.load(record + 3).to(tl.int64)
    counts = histories + history * VOCABULARY
    _add_bias(row, records + tl.load(record + 5), tl.load(record + 6), BLOCK)
    top, token = _constrain(row, record, records, counts, history >= 0, VOCABULARY, BLOCK)
    if (token >= 0) & (_float(record + 8) > 0):
        token = _draw_by_weight(row, record, top, VOCABULARY, BLOCK)
    tl.store(tokens + tl.program_id(0), token)
    counted = (token >= 0) & (history >= 0)
    tl.atomic_add(counts + token, 2, counted)


@triton.jit
def _float(place: tl.tensor) -> tl.tensor:
    return tl.load(place).to(tl.float32, bitcast=True)


@triton.jit
def _add_bias(row: tl.tensor, bias: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Adds the logit bias, which is stored as its tokens and then their values."""
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        places = row + tl.load(bias + at, at < count, 0)
        values = tl.load(bias + count + at, at < count, 0).to(tl.float32, bitcast=True)
        tl.store(places, tl.load(places, at < count, 0.0) + values, at < count)
    tl.debug_barrier()


@triton.jit
def _constrain(
    row: tl.tensor, record: tl.tensor, records: tl.tensor, counts: tl.tensor, penalized: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Applies the penalties and the mask, and returns the highest score and its token."""
    mask = tl.load(record + 4)
    repetition, presence, frequency = _float(record + 12), _float(record + 13), _float(record + 14)
    tops = tl.full([BLOCK], -float("inf"), tl.float32)
    leaders, spoilt = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, VOCABULARY, BLOCK):
        at = first + tl.arange(0, BLOCK)
        inside = at < VOCABULARY
        score = tl.load(row + at, inside, -float("inf"))
        spoilt |= ((score != score) | (score == float("inf"))).to(tl.int32)
        seen = tl.load(counts + at, inside & penalized, 0)
        score = tl.where(seen > 0, tl.where(score < 0, score * repetition, score / repetition), score)
        score -= tl.where(seen > 1, presence + frequency * (seen >> 1), 0.0)
        words = tl.load(records + mask + (at >> 5), inside & (mask > 0), -1)
        score = tl.where((words >> (at & 31)) & 1 == 1, score, -float("inf"))
        tl.store(row + at, score, inside & (penalized | (mask > 0)))
        leaders = tl.where(score > tops, at, leaders)
        tops = tl.where(score > tops, score, tops)
    tl.debug_barrier()
    top = tl.max(tops)
    token = tl.where(tl.abs(top) < float("inf"), tl.min(tl.where(tops == top, leaders, VOCABULARY)), -1)
    return top, tl.where(tl.max(spoilt) > 0, -2, token)


@triton.jit
def _draw_by_weight(
    row: tl.tensor, record: tl.tensor, top: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Filters the row in transformers' order, and draws a token from what is left."""
    top_k, temperature = tl.load(record + 7), _float(record + 8)
    top_p, typical_p = _float(record + 9), _float(record + 11)
    for first in range(0, VOCABULARY, BLOCK):
        at = first + tl.arange(0, BLOCK)
        score = tl.load(row + at, at < VOCABULARY, -float("inf"))
        tl.store(row + at, tl.minimum(tl.exp((score - top) / temperature), 1.0), at < VOCABULARY)
    tl.debug_barrier()

    cut, typical_cut, centre = tl.full([], _LEAST_BITS, tl.int32), tl.full([], 0, tl.int32), tl.full([], 0, tl.float32)
    if (top_k > 0) & (top_k < VOCABULARY):
        cut = tl.maximum(cut, _find_cut(row, cut, top_k.to(tl.float32), centre, _COUNT, VOCABULARY, BLOCK))
    if top_p < 1:
        total, _ = _moments(row, cut, VOCABULARY, BLOCK)
        cut = tl.maximum(cut, _find_cut(row, cut, top_p * total, centre, _MASS, VOCABULARY, BLOCK))
    cut = tl.minimum(tl.maximum(cut, tl.load(record + 10)), _ONE_BITS)  # The bits of min-p are a cut as they stand.
    if typical_p < 1:
        total, centre = _moments(row, cut, VOCABULARY, BLOCK)
        typical_cut = _find_cut(row, cut, tl.maximum(typical_p * total, 1e-37), centre, _TYPICAL, VOCABULARY, BLOCK)

    # Each token runs a race with a time that only the seed and its id decide. This is the Gumbel-max trick.
    seed = (tl.load(record + 1).to(tl.int64) << 32) | (tl.load(record).to(tl.int64) & 0xFFFFFFFF)
    tops, leaders = tl.full([BLOCK], -1, tl.float32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, VOCABULARY, BLOCK):
        at = first + tl.arange(0, BLOCK)
        weight = _kept(row, at, cut, VOCABULARY)
        uniform = tl.minimum((tl.randint(seed, at).to(tl.uint32).to(tl.float32) + 0.5) / 4294967296.0, 0.9999999)
        # Rare tokens win by the shortest times, which 1 - uniform would round away.
        time = tl.where(uniform < 1e-3, uniform + uniform * uniform / 2, -tl.log(1 - uniform))
        speed = tl.where((weight > 0) & (_typicality(weight, centre) >= typical_cut), weight / time, -1.0)
        leaders = tl.where(speed > tops, at, leaders)
        tops = tl.maximum(speed, tops)
    return tl.min(tl.where(tops == tl.max(tops), leaders, VOCABULARY))


@triton.jit
def _kept(row: tl.tensor, at: tl.tensor, cut: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    weight = tl.load(row + at, at < VOCABULARY, 0.0)
    return tl.where(weight.to(tl.int32, bitcast=True) >= cut, weight, 0.0)


@triton.jit
def _typicality(weight: tl.tensor, centre: tl.tensor) -> tl.tensor:
    """Returns a key that is highest where a token's surprise equals the entropy. Log weights differ by under 128."""
    distance = tl.abs(tl.log(tl.maximum(weight, 1e-37)) - centre) / 128
    return _ONE_BITS - distance.to(tl.int32, bitcast=True)


@triton.jit
def _moments(row: tl.tensor, cut: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Returns the total of the kept weights, and the weighted mean of their logarithms."""
    totals, logarithms = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        weight = _kept(row, first + tl.arange(0, BLOCK), cut, VOCABULARY)
        totals += weight
        logarithms += weight * tl.log(tl.maximum(weight, 1e-37))
    return tl.sum(totals), tl.sum(logarithms) / tl.sum(totals)


@triton.jit
def _find_cut(
    row: tl.tensor, cut: tl.tensor, target: tl.tensor, centre: tl.tensor,
    BY: tl.constexpr, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Finds the highest key at or above which the kept tokens' count, or their weight, reaches the target."""
    found = tl.full([], 0, tl.int32)
    for digit in range(15):
        step = tl.full([], 1 << 28, tl.int32) >> (2 * digit)
        ones, twos, threes = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        for first in range(0, VOCABULARY, BLOCK):
            weight = _kept(row, first + tl.arange(0, BLOCK), cut, VOCABULARY)
            key = _typicality(weight, centre) if BY == _TYPICAL else weight.to(tl.int32, bitcast=True)
            amount = tl.where(weight > 0, 1.0, 0.0) if BY == _COUNT else weight
            ones += tl.where(key >= found + step, amount, 0.0)
            twos += tl.where(key >= found + 2 * step, amount, 0.0)
            threes += tl.where(key >= found + 3 * step, amount, 0.0)
        reached = (tl.sum(ones) >= target).to(tl.int32) + (tl.sum(twos) >= target).to(tl.int32)
        found += step * (reached + (tl.sum(threes) >= target).to(tl.int32))
    return found
