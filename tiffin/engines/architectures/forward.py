"""The forward pass of every described model. The CPU's `Ops` record it as a program, and CUDA's run it."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from tiffin.engines.architectures.spec import (
    Activation,
    Attention,
    Embeddings,
    Head,
    HeadStep,
    Layer,
    Norm,
    Rotary,
    Spec,
)

T = TypeVar("T")


class Ops(Protocol[T]):
    """The operations of a back end. A `T` has a row for each token, and all sequences' tokens lie end to end."""

    def embed(self, embeddings: Embeddings) -> T: ...

    def linear(self, x: T, names: Sequence[str], residual: T | None = None) -> T:
        """Runs the layers side by side as one product. Given a residual, it adds the product to that in place."""

    def split(self, x: T, attention: Attention) -> Sequence[T]:
        """Takes the queries, keys and values out of their product."""

    def norm(self, x: T, norm: Norm, in_place: bool = False, residual: T | None = None) -> T:
        """Normalizes each row, and adds it to the residual if given. A narrower weight applies to each head."""

    def rope(self, x: T, rotary: Rotary, head_size: int) -> T: ...

    def attention(self, queries: T, keys: T, values: T, attention: Attention, layer: int, wanted_only: bool) -> T:
        """Attends, and in a decoder writes the KV cache. With `wanted_only`, it may skip rows that `gather` drops."""

    def cross_attention(self, queries: T, attention: Attention, layer: int) -> T: ...

    def activate(self, x: T, function: Activation, gated: bool) -> T:
        """Applies the activation. If gated, the second half of `x` multiplies the activation of the first."""

    def gather(self, x: T) -> T:
        """Keeps the rows whose output is wanted."""

    def pool(self, x: T, head: Head) -> T:
        """Runs the head's steps for each token, a few rows at a time, and pools the results."""

    def head(self, x: T, step: HeadStep) -> T: ...


def forward(spec: Spec, ops: Ops[T], wanted_only: bool) -> T:
    """Runs the model. With `wanted_only`, tokens whose output nobody reads stop after the last attention."""
    x = ops.embed(spec.embeddings)
    if spec.embeddings.norm:
        x = ops.norm(x, spec.embeddings.norm, in_place=True)
    for index, layer in enumerate(spec.layers):
        x = _layer(ops, x, layer, index, wanted_only and index == len(spec.layers) - 1)
    if spec.final_norm:
        x = ops.norm(x, spec.final_norm, in_place=True)
    if spec.head.pooling:
        x = ops.pool(x, spec.head)
    for step in spec.head.steps:
        x = ops.head(x, step)
    return x


def _layer(ops: Ops[T], x: T, layer: Layer, index: int, wanted_only: bool) -> T:
    def before(norm: Norm | None) -> T:
        return ops.norm(x, norm) if norm and layer.pre_norm else x

    def after(inner: T, projection: str, norm: Norm | None, out_norm: Norm | None = None) -> T:
        if out_norm:
            total = ops.norm(ops.linear(inner, [projection]), out_norm, residual=x)
        else:
            total = ops.linear(inner, [projection], residual=x)
        return ops.norm(total, norm, in_place=True) if norm and not layer.pre_norm else total

    mixer, mlp = layer.mixer, layer.mlp
    queries, keys, values = ops.split(ops.linear(before(layer.mixer_norm), mixer.qkv), mixer)
    queries, keys = _positioned(ops, queries, mixer.query_norm, mixer), _positioned(ops, keys, mixer.key_norm, mixer)
    attended = ops.attention(queries, keys, values, mixer, index, wanted_only)
    if wanted_only:
        x, attended = ops.gather(x), ops.gather(attended)
    x = after(attended, mixer.out, layer.mixer_norm, layer.mixer_out_norm)

    if layer.cross and layer.cross_norm:
        queries = ops.linear(before(layer.cross_norm), layer.cross.qkv[:1])
        x = after(ops.cross_attention(queries, layer.cross, index), layer.cross.out, layer.cross_norm)

    inner = ops.linear(before(layer.mlp_norm), mlp.inputs)
    return after(ops.activate(inner, mlp.activation, bool(mlp.gate)), mlp.down, layer.mlp_norm, layer.mlp_out_norm)


def _positioned(ops: Ops[T], x: T, norm: Norm | None, attention: Attention) -> T:
    if norm:
        x = ops.norm(x, norm, in_place=True)
    return ops.rope(x, attention.rotary, attention.head_size) if attention.rotary else x
