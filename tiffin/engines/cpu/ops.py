"""The CPU's operations, which record the forward pass as a program."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tiffin.engines.architectures.positions import distance_buckets
from tiffin.engines.architectures.spec import (
    Activation,
    Attention,
    Dense,
    DistanceBias,
    Embeddings,
    HeadFunction,
    Norm,
    Pooling,
    Rotary,
    Spec,
)
from tiffin.engines.cpu.kernels import codes
from tiffin.engines.cpu.kernels.features import LANES
from tiffin.engines.cpu.matrices import Array, Matrix, Merged, aligned_copy, floats, merge, pack
from tiffin.engines.cpu.program import Columns, Linear, Program
from tiffin.engines.encoder import sigmoid

ACTIVATIONS = {"gelu": codes.GELU, "tanh_gelu": codes.TANH_GELU, "relu": codes.RELU, "silu": codes.SILU}
HEAD_FUNCTIONS: dict[HeadFunction, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, [np.float32])(x * 0.5**0.5)) / 2,
    "normalize": lambda x: x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12),
}


class CpuOps:
    """Records a program that starts from the embedded tokens and ends before the pooling. numpy does the rest."""

    def __init__(self, spec: Spec, tensors: Mapping[str, Any], threads: int, quantized: bool) -> None:
        self.program = Program(threads)
        self.matrices: dict[str, Matrix] = {}
        self.rotaries: dict[Rotary, str] = {}  # Each maps to the name of its array of angles.
        self.pooling: Pooling | None = None
        self.head_steps: list[Callable[[Array], Array]] = []
        self._spec = spec
        self._tensors = tensors
        self._quantized = quantized
        self._biases: dict[DistanceBias, Array] = {}
        self._last_product: Merged

    def embed(self, embeddings: Embeddings) -> Columns:
        return Columns("x", self._spec.hidden)

    def linear(self, x: Columns, names: Sequence[str], residual: Columns | None = None) -> Columns:
        self._last_product = merged = merge(self._tensors, names, self._quantized)
        self.matrices |= merged.parts
        width, rows = merged.whole.columns, x.rows_of or x.name
        out = residual or Columns(f"{width} columns for {rows}", width, rows_of=rows)
        self.program.multiply(out, x, merged.whole, adds=residual is not None)
        return out

    def split(self, x: Columns, attention: Attention) -> list[Columns]:
        widths, starts = attention.widths, self._last_product.starts
        return list(map(x.columns, starts if len(starts) > 1 else [0, widths[0], widths[0] + widths[1]], widths))

    def norm(self, x: Columns, norm: Norm, in_place: bool = False) -> Columns:
        weights = aligned_copy(floats(self._tensors[f"{norm.name}.weight"]) * np.float32(norm.scale))
        bias = self._tensors.get(f"{norm.name}.bias")
        if x.width % len(weights) or (bias is not None and len(bias) != len(weights)):
            raise ValueError(f"{norm.name} does not fit its input")
        out = x if in_place else Columns(f"normed {x.name}", x.width, rows_of=x.name)
        options = {"number": norm.epsilon, "centred": norm.kind == "layer"}
        bias = None if bias is None else aligned_copy(bias)
        self.program.add(codes.NORMALIZE, out=out, x=x, weights=weights, bias=bias, **options)
        return out

    def rope(self, x: Columns, rotary: Rotary, head_size: int) -> Columns:
        name = self.rotaries.setdefault(rotary, f"angles {len(self.rotaries)}")
        self.program.add(codes.ROTATE, x=x, weights=Columns(name, 2 * len(rotary.frequencies)), head_size=head_size)
        return x

    def attention(
        self, queries: Columns, keys: Columns, values: Columns, attention: Attention, layer: int, wanted_only: bool
    ) -> Columns:
        # An encoder needs no layer's keys after that layer, so all its layers use the same memory.
        cache = {"cache": Columns("cache"), "layer": layer if self._spec.causal else 0}
        self.program.add(codes.WRITE_KV, x=keys, weights=values, places=Columns("slots"), **cache, **_heads(attention))
        seen = {"causal": attention.ahead == 0, "window": 0 if attention.back is None else attention.back + 1}
        spans, bias = "wanted_spans" if wanted_only else "spans", self._distance_bias(attention)
        return self._attend(queries, attention, spans, "tables", bias=bias, **cache, **seen)

    def cross_attention(self, queries: Columns, attention: Attention, layer: int) -> Columns:
        return self._attend(
            queries, attention, "cross_spans", "cross_tables", cache=Columns("cross_cache"), layer=layer
        )

    def activate(self, x: Columns, function: Activation, gated: bool) -> Columns:
        self.program.add(codes.ACTIVATE, x=x, variant=ACTIVATIONS[function], gated=gated)
        return x.columns(0, next(iter(self._last_product.parts.values())).columns)

    def gather(self, x: Columns) -> Columns:
        # The residual is returned to the caller, so the program cannot keep it as scratch.
        out = Columns(f"wanted {x.name}", x.width, rows_of="wanted x" if x.rows_of else "")
        self.program.add(codes.GATHER, out=out, x=x, places=Columns("wanted"))
        return out

    def pool(self, x: Columns, pooling: Pooling) -> Columns:
        self.pooling = pooling
        return x

    def head(self, x: Columns, step: Dense | HeadFunction) -> Columns:
        if not isinstance(step, Dense):
            self.head_steps.append(HEAD_FUNCTIONS[step])
            return x
        weight, bias = self._tensors[f"{step.name}.weight"], self._tensors.get(step.outside_bias or f"{step.name}.bias")
        part = [(weight, None if bias is None else bias.reshape(-1))]
        if self.pooling:  # A head after pooling is small, so it runs on one thread and never as int8.
            self.head_steps.append(Linear(pack(part), 1))
            return x
        self.matrices[step.name] = matrix = pack(part, self._quantized)
        self.program.multiply(logits := Columns("logits", matrix.columns), x, matrix)
        return logits

    def _attend(self, queries: Columns, attention: Attention, spans: str, tables: str, **options: Any) -> Columns:
        out = queries._replace(name="attended", start=0)
        options |= {"spans": Columns(spans), "tables": Columns(tables), "places": Columns("positions")}
        options |= {"scratch": Columns("scores"), "number": attention.scale, **_heads(attention)}
        self.program.add(codes.ATTEND, out=out, x=queries, **options)
        return out

    def _distance_bias(self, attention: Attention) -> Array | None:
        """Builds the bias table. The kernel reads whole vectors, so each end has a vector of the farthest bias."""
        if not (bias := attention.distance_bias):
            return None
        if bias not in self._biases:
            by_bucket = floats(self._tensors[f"{bias.name}.weight"])
            self._biases[bias] = aligned_copy(by_bucket[distance_buckets(bias, bias.farthest + LANES)].T)
        if len(self._biases[bias]) != attention.heads:
            raise ValueError("the bias by distance does not fit the heads")
        return self._biases[bias]


def _heads(attention: Attention) -> dict[str, int]:
    return {"heads": attention.heads, "key_heads": attention.kv_heads, "head_size": attention.head_size}
