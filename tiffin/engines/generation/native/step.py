"""A step as a series of phases. Every thread runs all of them, and takes each phase's tasks as it gets to them.

So a thread that the system has put aside for the front holds up nobody, unless it is in the middle of a task.
"""

from functools import partial
from typing import NamedTuple

from tiffin.engines.generation.blocks import BLOCK_TOKENS
from tiffin.engines.generation.native import kernels
from tiffin.engines.generation.native.intrinsics import count_up, give_way, read_count
from tiffin.engines.generation.native.kernels import Array, f32, kernel

_NORM, _QKV, _PLACE, _ATTEND, _OUT, _MLP_NORM, _UP, _ACTIVATE, _DOWN = range(PHASES_PER_LAYER := 9)
FINAL_PHASES = 2  # a norm and the logits, in the places of the first two
COUNTERS_PER_PHASE = 16  # two, each on a cache line of its own
_DONE = 8
_SPINS = 2000

entry = partial(kernel, cache=True)


class Shape(NamedTuple):
    heads: int
    key_heads: int
    head_size: int
    scale: float
    epsilon: float
    like_gpt2: bool  # layer norms and GELU, in place of RMS norms and a gated SiLU
    norms_heads: bool
    # Where the parts of a merged product start.
    keys_at: int
    values_at: int
    up_at: int


class Weights(NamedTuple):
    """The first axis is the layer."""

    norms: Array  # two for each layer, and the last
    norm_biases: Array
    head_norms: Array
    windows: Array
    qkv: Array
    qkv_bias: Array
    out: Array
    out_bias: Array
    up: Array
    up_bias: Array
    down: Array
    down_bias: Array
    head: Array
    head_bias: Array


class Cache(NamedTuple):
    keys: Array  # layer, key head, block, feature, token
    values: Array  # layer, key head, block, token, feature


class Batch(NamedTuple):
    slots: Array
    cosines: Array
    sines: Array
    tables: Array
    spans: Array  # the tasks of attention: a first and last query, and their table
    query_positions: Array
    wanted: Array
    # What the step works in.
    x: Array
    normed: Array
    projected: Array
    queries: Array  # key head, token and then query head, feature
    mixed: Array
    attended: Array
    inner: Array
    scores: Array  # for each thread
    logits: Array


@entry
def run_step(
    shape: Shape, weights: Weights, cache: Cache, batch: Batch, counters: Array, pieces: int, thread: int
) -> None:
    for phase in range(len(counters)):
        layer, stage = divmod(phase, PHASES_PER_LAYER)
        final = layer == len(weights.qkv)
        rows = len(batch.wanted) if final else len(batch.x)
        if stage == _ATTEND:
            tasks = len(batch.spans) * shape.key_heads
        else:
            tasks = pieces if stage in (_QKV, _OUT, _UP, _DOWN) else min(pieces, (rows + 3) // 4)
        task = count_up(counters[phase])
        while task < tasks:
            start, end = kernels.share(rows, task, tasks)
            if stage in (_NORM, _MLP_NORM):
                for row in range(start, end):
                    source = batch.x[batch.wanted[row] if final else row]
                    _norm(shape, weights, 2 * layer + (stage == _MLP_NORM), batch.normed[row], source)
            elif stage == _PLACE:
                for row in range(start, end):
                    _place(shape, weights, cache, batch, layer, row)
            elif stage == _ATTEND:
                _attend(shape, weights, cache, batch, layer, task, thread)
            elif stage == _ACTIVATE:
                for row in range(start, end):
                    _activate(shape, batch.inner[row])
            else:
                out, x, panels, bias = _product(weights, batch, layer, stage)
                kernels.linear(out, x, panels, bias, stage in (_OUT, _DOWN), task, tasks)
            count_up(counters[phase, _DONE:])
            task = count_up(counters[phase])
        _wait(counters[phase, _DONE:], tasks)


@entry
def run_linear(out: Array, x: Array, panels: Array, bias: Array, counters: Array, pieces: int, thread: int) -> None:
    task = count_up(counters[0])
    while task < pieces:
        kernels.linear(out, x, panels, bias, False, task, pieces)
        count_up(counters[0, _DONE:])
        task = count_up(counters[0])
    _wait(counters[0, _DONE:], pieces)


@kernel
def _wait(done: Array, tasks: int) -> None:
    spins = 0
    while read_count(done) < tasks:
        spins += 1
        if spins > _SPINS:
            give_way()


@kernel
def _product(weights: Weights, batch: Batch, layer: int, stage: int) -> tuple[Array, Array, Array, Array]:
    if layer == len(weights.qkv):
        return batch.logits, batch.normed, weights.head[0], weights.head_bias[0]
    if stage == _QKV:
        return batch.projected, batch.normed, weights.qkv[layer], weights.qkv_bias[layer]
    if stage == _OUT:
        return batch.x, batch.attended, weights.out[layer], weights.out_bias[layer]
    if stage == _UP:
        return batch.inner, batch.normed, weights.up[layer], weights.up_bias[layer]
    return batch.x, batch.inner, weights.down[layer], weights.down_bias[layer]


@kernel
def _norm(shape: Shape, weights: Weights, index: int, out: Array, x: Array) -> None:
    kernels.normalize(out, x, weights.norms[index], shape.epsilon, shape.like_gpt2)
    if shape.like_gpt2:
        for at in range(len(out)):
            out[at] += weights.norm_biases[index, at]


@kernel
def _place(shape: Shape, weights: Weights, cache: Cache, batch: Batch, layer: int, row: int) -> None:
    """Gives a token's queries and keys their position, and writes its keys and values to the cache."""
    size, group, projected = shape.head_size, shape.heads // shape.key_heads, batch.projected[row]
    block, offset = divmod(batch.slots[row], BLOCK_TOKENS)
    for head in range(shape.heads + shape.key_heads):
        key_head = head - shape.heads
        features = projected[head * size if key_head < 0 else shape.keys_at + key_head * size :]
        if shape.norms_heads:
            scale = weights.head_norms[layer, int(key_head >= 0)]
            kernels.normalize(features, features, scale, shape.epsilon, shape.like_gpt2)
        kernels.rotate(features, batch.cosines[row], batch.sines[row])
        if key_head < 0:
            query = batch.queries[head // group, row * group + head % group]
            for at in range(size):
                query[at] = features[at] * f32(shape.scale)
        else:
            keys, values = cache.keys[layer, key_head, block], cache.values[layer, key_head, block, offset]
            own = projected[shape.values_at + key_head * size :]
            for at in range(size):
                keys[at, offset], values[at] = features[at], own[at]


@kernel
def _attend(shape: Shape, weights: Weights, cache: Cache, batch: Batch, layer: int, task: int, thread: int) -> None:
    key_head, span = divmod(task, len(batch.spans))
    start, end, table = batch.spans[span, 0], batch.spans[span, 1], batch.tables[batch.spans[span, 2]]
    size, group, mixed = shape.head_size, shape.heads // shape.key_heads, batch.mixed[key_head]
    kernels.attend(
        mixed[start:end],
        batch.queries[key_head][start:end],
        cache.keys[layer, key_head],
        cache.values[layer, key_head],
        table,
        batch.query_positions[start:end],
        weights.windows[layer],
        batch.scores[thread],
    )
    for query in range(start, end):
        target = batch.attended[query // group][(key_head * group + query % group) * size :]
        for at in range(size):
            target[at] = mixed[query, at]


@kernel
def _activate(shape: Shape, inner: Array) -> None:
    if shape.like_gpt2:
        kernels.tanh_gelu(inner)
    else:
        kernels.gated_silu(inner[: shape.up_at], inner[shape.up_at :])
