"""A stack of transformer layers as a program. The tokens of all sequences lie end to end, with no padding."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tiffin.engines.native import codes
from tiffin.engines.native.cpu import LANES
from tiffin.engines.native.design import ACTIVATIONS, Design
from tiffin.engines.native.matrices import Array, Matrix, Merged, aligned, aligned_copy, merge, padded
from tiffin.engines.native.program import Program, Table


class Stack:
    """Its tensors are named as in blueprints.py. A run is given:

    - `x`, the embedded tokens, and for each of them `positions`, `slots` in the `cache` and, if they rotate, `angles`;
    - `spans` and `tables`, which say who attends to which blocks;
    - if it `narrows`, the `wanted` tokens and their `last_spans`: only they go through the rest of the last layer;
    - if it reads an encoder's output, `memory`, `memory_spans` and `memory_tables`.
    """

    def __init__(
        self, design: Design, tensors: Mapping[str, Any], threads: int, quantized: bool, narrows: bool
    ) -> None:
        self.design = design
        self.narrows = narrows
        self.matrices: dict[str, Matrix] = {}
        self._tensors = tensors
        self._quantized = quantized
        self._program = Program(threads)
        self._scores = aligned((threads, 0))
        self._heads = {"heads": design.heads, "key_heads": design.key_heads, "head_size": design.head_size}
        self._bias = aligned_copy(tensors["distance_bias"]) if "distance_bias" in tensors else None
        if self._bias is not None and (len(self._bias) != design.heads or self._bias.shape[1] < LANES):
            raise ValueError("the bias by distance does not fit the heads")

        x = Table("x", design.hidden)
        if "first_norm.weight" in tensors:
            self._normalize(x, x, "first_norm")
        for layer in range(design.layers):
            x = self._attention(x, layer, narrows and layer == design.layers - 1)
            if f"{layer}.cross_query.weight" in tensors:
                self._cross_attention(x, layer)
            self._feed_forward(x, layer)
        if "last_norm.weight" in tensors:
            self._normalize(x, x, "last_norm")
        self._result, self.width = x.name, design.hidden
        if "head.weight" in tensors:
            head = self._merged("head").whole
            self._result, self.width = "out", head.columns
            self._program.multiply(Table("out", head.columns), x, head)
        self._tensors = {}

    def new_cache(self, blocks: int) -> Array:
        """An encoder forgets each layer's keys before the next."""
        design = self.design
        rows = 2 * design.key_heads * (design.layers if design.causal else 1)
        return aligned((rows, (blocks * design.head_size | 1) * LANES))

    def rows(self, count: int) -> Array:
        """For `x`."""
        return aligned((count, padded(self.design.hidden)))

    def spans(self, sequences: Iterable[tuple[int, int, int, int, int]]) -> Array:
        """Of each sequence's first token and count, the start of its table, and the range of its keys."""
        group, most = self.design.heads // self.design.key_heads, codes.SPAN_QUERIES
        spans = [
            (first * group + at, min(most, count * group - at), *keys)
            for first, count, *keys in sequences
            for at in range(0, count * group, most)
        ]
        return np.array(spans, np.int32).reshape(-1, 5)

    def run(self, **given: Array) -> Array:
        keys = max(int(each[:, 4].max(initial=0)) for name, each in given.items() if name.endswith("spans"))
        words = codes.SPAN_QUERIES * (self.design.head_size + keys + 4 * LANES)
        if self._scores.shape[1] < words:
            self._scores = aligned((len(self._scores), 2 * words))
        count = len(given["wanted" if self.narrows else "x"])
        if self.narrows:
            given["narrowed"] = self.rows(count)
        if self._result == "out":
            given["out"] = np.empty((count, padded(self.width)), np.float32)
        self._program.run(**given, scores=self._scores)
        return given[self._result][:, : self.width]

    def _attention(self, x: Table, layer: int, narrows: bool) -> Table:
        design, add = self.design, self._program.add
        names = ["qkv"] if f"{layer}.qkv.weight" in self._tensors else ["query", "key", "value"]
        matrix, starts, _ = self._merged(*(f"{layer}.{name}" for name in names))
        widths = [count * design.head_size for count in (design.heads, design.key_heads, design.key_heads)]
        starts = starts if len(starts) > 1 else [0, widths[0], widths[0] + widths[1]]
        projected = Table("projected", matrix.columns, rows_of="x")
        self._program.multiply(projected, self._before(x, f"{layer}.attention_norm"), matrix)
        queries, keys, values = map(projected.columns, starts, widths)
        for name, part in (("query", queries), ("key", keys)):
            if f"{layer}.{name}_norm.weight" in self._tensors:
                self._normalize(part, part, f"{layer}.{name}_norm")
            if design.rotates:
                add(codes.ROTATE, x=part, weights=Table("angles", design.head_size), head_size=design.head_size)
        cache = {"cache": Table("cache"), "layer": layer if design.causal else 0, **self._heads}
        add(codes.REMEMBER, x=keys, weights=values, places=Table("slots"), **cache)
        seen = {"causal": design.causal, "window": design.windows[layer] if design.windows else 0, "bias": self._bias}
        attended = self._attend(queries, Table("last_spans" if narrows else "spans"), Table("tables"), **cache, **seen)
        if narrows:
            wide = (x, attended)
            x, attended = Table("narrowed", x.width), Table("attended, narrowed", attended.width, rows_of="wanted")
            for source, target in zip(wide, (x, attended), strict=True):
                add(codes.GATHER, out=target, x=source, places=Table("wanted"))
        self._add_to(x, attended, f"{layer}.out", f"{layer}.attention_norm")
        return x

    def _cross_attention(self, x: Table, layer: int) -> None:
        matrix = self._merged(f"{layer}.cross_query").whole
        queries = Table("projected", self.design.heads * self.design.head_size, rows_of="x")
        self._program.multiply(queries, self._before(x, f"{layer}.cross_norm"), matrix)
        memory = {"cache": Table("memory"), "layer": layer, **self._heads}
        attended = self._attend(queries, Table("memory_spans"), Table("memory_tables"), **memory)
        self._add_to(x, attended, f"{layer}.cross_out", f"{layer}.cross_norm")

    def _attend(self, queries: Table, spans: Table, tables: Table, **options: Any) -> Table:
        out = queries._replace(name="attended", start=0)
        options |= {"places": Table("positions"), "scratch": Table("scores"), "number": self.design.scale}
        self._program.add(codes.ATTEND, out=out, x=queries, spans=spans, tables=tables, **options)
        return out

    def _feed_forward(self, x: Table, layer: int) -> None:
        gated = f"{layer}.gate.weight" in self._tensors
        matrix = self._merged(*([f"{layer}.gate"] if gated else []), f"{layer}.up").whole
        inner = Table(f"inner of {x.name}", matrix.columns, rows_of=x.name)
        self._program.multiply(inner, self._before(x, f"{layer}.mlp_norm"), matrix)
        self._program.add(codes.ACTIVATE, x=inner, variant=ACTIVATIONS[self.design.activation], gated=gated)
        self._add_to(x, inner.columns(0, self.matrices[f"{layer}.up"].columns), f"{layer}.down", f"{layer}.mlp_norm")

    def _before(self, x: Table, norm: str) -> Table:
        if not self.design.norms_first:
            return x
        self._normalize(normed := Table(f"normed {x.name}", x.width, rows_of=x.name), x, norm)
        return normed

    def _add_to(self, x: Table, inner: Table, name: str, norm: str) -> None:
        self._program.multiply(x, inner, self._merged(name).whole, adds=True)
        if not self.design.norms_first:
            self._normalize(x, x, norm)

    def _normalize(self, out: Table, x: Table, name: str) -> None:
        weights, bias = aligned_copy(self._tensors[f"{name}.weight"]), self._tensors.get(f"{name}.bias")
        if x.width % len(weights) or (bias is not None and len(bias) != len(weights)):
            raise ValueError(f"{name} does not fit its input")
        options = {"number": self.design.epsilon, "centred": self.design.centred}
        bias = None if bias is None else aligned_copy(bias)
        self._program.add(codes.NORMALIZE, out=out, x=x, weights=weights, bias=bias, **options)

    def _merged(self, *names: str) -> Merged:
        merged = merge(self._tensors, names, self._quantized)
        self.matrices |= merged.parts
        return merged
