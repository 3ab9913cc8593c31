"""Runs a described model's layers as one program. The tokens of all sequences lie end to end, with no padding."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tiffin.engines.architectures.forward import forward
from tiffin.engines.architectures.positions import angles
from tiffin.engines.architectures.spec import Spec
from tiffin.engines.cpu.kernels import codes
from tiffin.engines.cpu.kernels.features import LANES
from tiffin.engines.cpu.matrices import Array, aligned, padded
from tiffin.engines.cpu.ops import CpuOps
from tiffin.engines.cpu.support import require_supported


class Stack:
    """A model's layers, recorded as a program. A run is given these arrays:

    - `x`, the embedded tokens, and for each of them `positions` and `slots` in the `cache`;
    - `spans` and `tables`, which say who attends to which blocks. With several groups of layers, `slots` and `tables`
      have a row for each group;
    - if some tokens look ahead from another position than their own, `horizons` for all of them;
    - with `wanted_only`, the `wanted` tokens and their `wanted_spans`;
    - for cross-attention, `cross_cache`, `cross_spans` and `cross_tables`.
    """

    def __init__(
        self,
        spec: Spec,
        tensors: Mapping[str, Any],
        threads: int,
        bits: int,
        wanted_only: bool,
        kv_groups: Sequence[Sequence[int]] = (),
    ) -> None:
        """A decoder lists its layers in `kv_groups`. Each block of the cache then holds the layers of one group."""
        require_supported(spec)
        ops = CpuOps(spec, tensors, threads, bits, kv_groups)
        self._cached_layers = max(map(len, kv_groups), default=1)
        self._result = forward(spec, ops, wanted_only)
        self.spec, self.wanted_only, self.width = spec, wanted_only, self._result.width
        self.matrices = ops.matrices
        self.attention = spec.layers[0].mixer  # Every layer has the same heads.
        self.program, self._rotaries = ops.program, ops.rotaries
        self._threads, self._scores = threads, aligned((threads, 0))

    def new_cache(self, blocks: int, zeros: Callable[[tuple[int, int]], Array] = aligned) -> Array:
        rows = 2 * self.attention.kv_heads * self._cached_layers
        return zeros((rows, (blocks * self.attention.head_size | 1) * LANES))

    def rows(self, count: int) -> Array:
        """Makes an `x` of zeros."""
        return aligned((count, padded(self.spec.hidden)))

    def spans(self, sequences: Iterable[tuple[int, int, int, int, int]]) -> Array:
        """Cuts sequences into attention's tasks. Each gives its first token, count, table start and range of keys."""
        (heads, kv_heads), most = (self.attention.heads, self.attention.kv_heads), codes.SPAN_QUERIES
        group, sequences = heads // kv_heads, list(sequences)
        if len(sequences) * kv_heads < self._threads:  # A KV head's queries are split, or some threads would be idle.
            most = min(most, -(-sum(count for _, count, *_ in sequences) * heads // self._threads) or 1)
        spans = [
            (first * group + at, min(most, count * group - at), *keys)
            for first, count, *keys in sequences
            for at in range(0, count * group, most)
        ]
        return np.array(spans, np.int32).reshape(-1, 5)

    def run(self, **given: Array) -> Array:
        keys = max(int(each[:, 4].max(initial=0)) for name, each in given.items() if name.endswith("spans"))
        words = codes.SPAN_QUERIES * (self.attention.head_size + keys + 4 * LANES)
        if self._scores.shape[1] < words:
            self._scores = aligned((len(self._scores), 2 * words))
        given.setdefault("horizons", given["positions"])
        for name in ("slots", "tables"):
            given |= {f"{name} {group}": own for group, own in enumerate(np.atleast_2d(given[name]))}
        for rotary, name in self._rotaries.items():
            given[name] = angles(rotary, given["positions"])
        count = len(given["wanted" if self.wanted_only else "x"])
        if self.wanted_only:
            given["wanted x"] = self.rows(count)
        if self._result.name == "logits":
            given["logits"] = np.empty((count, padded(self.width)), np.float32)
        self.program.run(**given, scores=self._scores)
        return given[self._result.name][:, : self.width]
