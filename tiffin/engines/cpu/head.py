"""Runs an encoder's head: its steps for each token, the pooling, and the steps after that."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from tiffin.engines.architectures.spec import Dense, Head, HeadFunction, HeadStep, Norm
from tiffin.engines.cpu.matrices import Array, floats, pack
from tiffin.engines.cpu.ops import ACTIVATIONS
from tiffin.engines.cpu.program import Linear
from tiffin.engines.encoder import sigmoid, unit_length
from tiffin.engines.tensors import dense_tensors

_Step = Callable[[Array], Array]

_ROWS_AT_ONCE = 256  # A step may score the whole vocabulary for each token.
_FUNCTIONS: dict[HeadFunction, _Step] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
    "log1p": np.log1p,
    "normalize": unit_length,
    "difference": lambda x: x[:, :1] - x[:, 1:],
}


class CpuHead:
    def __init__(self, head: Head, tensors: Mapping[str, Any], threads: int) -> None:
        """A head decides labels, so it is never quantized."""
        self._head = head
        self._token_steps, self._steps = (_built(each, tensors, threads) for each in (head.token_steps, head.steps))

    def run(self, x: Array, ranges: Array) -> Array:
        """`ranges` has the first row and the end of each sequence, for a pooling that reads every token."""
        head = self._head
        x = _applied(self._token_steps, x) if head.reads_one_token or head.pooling == "none" else self._pool(x, ranges)
        x = _applied(self._steps, x)
        return np.stack([_FUNCTIONS[head.scores](x), x], axis=1) if head.scores else x

    def _pool(self, x: Array, ranges: Array) -> Array:
        join = np.maximum if self._head.pooling == "max" else np.add
        # Without steps, each sequence is summed in one go, and so in the same order in any batch.
        size = _ROWS_AT_ONCE if self._token_steps else len(x)
        pooled: list[Array] = [None] * len(ranges)
        for first in range(0, len(x), size):
            rows = _applied(self._token_steps, x[first : first + size])
            for at, (start, stop) in enumerate(np.clip(ranges - first, 0, size).tolist()):
                if start < stop:
                    part = join.reduce(rows[start:stop])
                    pooled[at] = part if pooled[at] is None else join(pooled[at], part)
        return np.array(pooled) / (np.diff(ranges).astype(np.float32) if self._head.pooling == "mean" else 1)


def _built(steps: Sequence[HeadStep], tensors: Mapping[str, Any], threads: int) -> list[_Step]:
    built: list[_Step] = []
    for step, following in zip(steps, (*steps[1:], None), strict=False):
        if isinstance(step, Dense):
            fused = ACTIVATIONS[following] if following in ("gelu", "silu") else None
            built.append(Linear(pack([dense_tensors(step, tensors)]), threads, fused))
        elif isinstance(step, Norm):
            weight, bias = (
                np.array(floats(tensors[step.weight_name])),
                np.array(floats(tensors.get(f"{step.name}.bias", 0))),
            )
            built.append(partial(_layer_norm, step.epsilon, weight, bias))
        elif step not in ("gelu", "silu"):  # The linear layer before has applied these.
            built.append(_FUNCTIONS[step])
    return built


def _applied(steps: list[_Step], x: Array) -> Array:
    return reduce(lambda rows, step: step(rows), steps, x)


def _layer_norm(epsilon: float, weight: Array, bias: Array, x: Array) -> Array:
    centred = x - x.mean(axis=1, keepdims=True)
    return centred / np.sqrt(np.square(centred).mean(axis=1, keepdims=True) + np.float32(epsilon)) * weight + bias
