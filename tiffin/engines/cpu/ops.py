"""The CPU's operations, which record the forward pass as a program."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tiffin.engines.architectures.positions import distance_buckets
from tiffin.engines.architectures.spec import (
    Activation,
    Attention,
    Dense,
    DistanceBias,
    Embeddings,
    Head,
    HeadStep,
    Norm,
    Rotary,
    Spec,
    Unsupported,
)
from tiffin.engines.cpu.kernels import codes
from tiffin.engines.cpu.kernels.features import LANES
from tiffin.engines.cpu.matrices import Array, Matrix, Merged, aligned_copy, floats, merge, pack, table_bits
from tiffin.engines.cpu.program import Columns, Program
from tiffin.engines.tensors import dense_tensors

ACTIVATIONS = {
    "gelu": codes.GELU,
    "tanh_gelu": codes.TANH_GELU,
    "quick_gelu": codes.QUICK_GELU,
    "relu": codes.RELU,
    "silu": codes.SILU,
}
_NORMS = {"layer": codes.LAYER_NORM, "rms": codes.RMS_NORM, "scale": codes.SCALE_ONLY}


class CpuOps:
    """Records a program that starts from the embedded tokens and ends before an encoder's head."""

    def __init__(
        self, spec: Spec, tensors: Mapping[str, Any], threads: int, bits: int, kv_groups: Sequence[Sequence[int]]
    ) -> None:
        self.program = Program(threads)
        self.matrices: dict[str, Matrix] = {}
        self.rotaries: dict[Rotary, str] = {}  # Each maps to the name of its array of angles.
        self._kv_places = {layer: (group, at) for group, own in enumerate(kv_groups) for at, layer in enumerate(own)}
        self._spec = spec
        self._tensors = tensors
        self._bits = bits
        self._biases: dict[DistanceBias, Array] = {}
        self._last_product: Merged

    def embed(self, embeddings: Embeddings) -> Columns:
        return Columns("x", self._spec.hidden)

    def linear(self, x: Columns, names: Sequence[str], residual: Columns | None = None) -> Columns:
        self._last_product = merged = merge(self._tensors, names, self._bits)
        self.matrices |= merged.parts
        width, rows = merged.columns, x.rows_of or x.name
        name = f"{width} columns for {rows}"
        out = residual or Columns(f"more {name}" if name == x.name else name, width, rows_of=rows)
        self.program.multiply(out, x, *merged.wholes, adds=residual is not None)
        return out

    def split(self, x: Columns, attention: Attention) -> list[Columns]:
        widths, starts = attention.widths, self._last_product.starts
        return list(map(x.columns, starts if len(starts) > 1 else [0, widths[0], widths[0] + widths[1]], widths))

    def norm(self, x: Columns, norm: Norm, in_place: bool = False, residual: Columns | None = None) -> Columns:
        weights = aligned_copy((floats(self._tensors[norm.weight_name]) + norm.offset) * np.float32(norm.scale))
        bias = self._tensors.get(f"{norm.name}.bias")
        if x.width % len(weights) or (bias is not None and len(bias) != len(weights)):
            raise ValueError(f"{norm.name} does not fit its input")
        out = residual or (x if in_place else Columns(f"normed {x.name}", x.width, rows_of=x.name))
        options = {"number": norm.epsilon, "variant": _NORMS[norm.kind], "adds": residual is not None}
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
        group, place = self._kv_places.get(layer, (0, 0))
        cache, slots = {"cache": Columns("cache"), "layer": place}, Columns(f"slots {group}")
        self.program.add(codes.WRITE_KV, x=keys, weights=values, places=slots, **cache, **_heads(attention))
        spans, bias = "wanted_spans" if wanted_only else "spans", self._distance_bias(attention)
        return self._attend(queries, attention, spans, f"tables {group}", bias=bias, **cache)

    def cross_attention(self, queries: Columns, attention: Attention, layer: int) -> Columns:
        return self._attend(
            queries, attention, "cross_spans", "cross_tables", cache=Columns("cross_cache"), layer=layer
        )

    def activate(self, x: Columns, function: Activation, gated: bool) -> Columns:
        parts = list(self._last_product.parts.values())
        width = parts[0].columns // (2 if gated and len(parts) == 1 else 1)
        if width < x.width and len(parts) == 1 and width % LANES:
            raise Unsupported(f"the native engine needs an MLP whose width is a multiple of {LANES}")
        self.program.add(codes.ACTIVATE, x=x, variant=ACTIVATIONS[function], gated=gated)
        return x.columns(0, width)

    def gather(self, x: Columns) -> Columns:
        # The residual is returned to the caller, so the program cannot keep it as scratch.
        out = Columns(f"wanted {x.name}", x.width, rows_of="wanted x" if x.rows_of else "")
        self.program.add(codes.GATHER, out=out, x=x, places=Columns("wanted"))
        return out

    def pool(self, x: Columns, head: Head) -> Columns:
        return x

    def head(self, x: Columns, step: HeadStep) -> Columns:
        if self._spec.head.pooling:
            return x
        assert isinstance(step, Dense)
        self.matrices[step.name] = matrix = pack([dense_tensors(step, self._tensors)], table_bits(self._bits))
        self.program.multiply(logits := Columns("logits", matrix.columns), x, matrix)
        return logits

    def _attend(self, queries: Columns, attention: Attention, spans: str, tables: str, **options: Any) -> Columns:
        out = queries._replace(name="attended", start=0)
        options |= {"spans": Columns(spans), "tables": Columns(tables), "places": Columns("positions")}
        options |= {
            "weights": Columns("horizons"),
            "scratch": Columns("scores"),
            "number": attention.scale,
            **_heads(attention),
        }
        back, ahead = (codes.UNLIMITED if each is None else each for each in (attention.back, attention.ahead))
        self.program.add(codes.ATTEND, back=back, ahead=ahead, out=out, x=queries, **options)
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
