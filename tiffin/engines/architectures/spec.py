"""The records that describe a model.

A name in them is the path of a module in the checkpoint, without the base model's prefix. Its tensors are
`<name>.weight` and, if the checkpoint has one, `<name>.bias`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

Config = Mapping[str, Any]  # the contents of config.json
Activation = Literal["gelu", "tanh_gelu", "relu", "silu"]
HeadFunction = Literal["identity", "gelu", "relu", "tanh", "sigmoid", "normalize"]
Pooling = Literal["none", "first", "mean", "max"]

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "tanh_gelu",
    "gelu_pytorch_tanh": "tanh_gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


class Unsupported(Exception):
    """Says why a model has no description, or why a back end cannot run it."""


@dataclass(frozen=True)
class Norm:
    name: str
    kind: Literal["layer", "rms"]
    epsilon: float
    scale: float = 1  # multiplies the weight


@dataclass(frozen=True)
class Rotary:
    """Each frequency turns a pair of a head's first features. Features past those pairs stay as they are."""

    frequencies: tuple[float, ...]
    amplitude: float = 1


@dataclass(frozen=True)
class DistanceBias:
    """T5's learned bias on attention scores, by the bucket of the distance from a query to a key."""

    name: str
    buckets: int
    farthest: int
    both_ways: bool


@dataclass(frozen=True)
class Attention:
    qkv: tuple[str, ...]  # three projections, or one that makes all three
    out: str
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    # How many tokens before and after itself a token sees. None is all of them, and a decoder sees 0 ahead.
    back: int | None = None
    ahead: int | None = None
    rotary: Rotary | None = None
    query_norm: Norm | None = None  # over each head, before the rotation
    key_norm: Norm | None = None
    distance_bias: DistanceBias | None = None

    @property
    def widths(self) -> tuple[int, int, int]:
        """These are the widths of a token's queries, keys and values."""
        return self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.head_size


@dataclass(frozen=True)
class MLP:
    up: str
    down: str
    activation: Activation
    gate: str | None = None


@dataclass(frozen=True)
class Layer:
    mixer: Attention
    mixer_norm: Norm
    mlp: MLP
    mlp_norm: Norm
    pre_norm: bool = True  # each norm comes before its block, and otherwise after the block's residual sum
    cross: Attention | None = None  # attends to an encoder's output
    cross_norm: Norm | None = None


@dataclass(frozen=True)
class Embeddings:
    words: str | None
    positions: str | None = None  # the full name of a learned table
    types: str | None = None
    norm: Norm | None = None
    scale: float = 1  # multiplies the words
    first_position: int = 0
    padding_id: int | None = None  # if set, this token takes no position, and reads the table's row of that number
    convolutions: tuple[str, ...] = ()  # they take the place of words in a model that hears


@dataclass(frozen=True)
class Dense:
    name: str
    outside_bias: str | None = None  # the full name of a bias that the module itself lacks


@dataclass(frozen=True)
class Head:
    pooling: Pooling | None = None  # a language model has none
    steps: tuple[Dense | HeadFunction, ...] = ()
    scores: HeadFunction | None = None  # if set, the output holds these scores and then the logits


@dataclass(frozen=True)
class Spec:
    hidden: int
    embeddings: Embeddings
    layers: tuple[Layer, ...]
    final_norm: Norm | None = None
    head: Head = Head()

    @property
    def causal(self) -> bool:
        return all(layer.mixer.ahead == 0 for layer in self.layers)

    def tensor_names(self) -> Iterator[str]:
        """Some of the biases may be missing from the checkpoint."""
        embeddings = self.embeddings
        parts: list[Any] = [embeddings.words, embeddings.types, embeddings.norm, self.final_norm]
        parts += [step for step in self.head.steps if isinstance(step, Dense)]
        for layer in self.layers:
            parts += [layer.mixer_norm, layer.cross_norm, layer.mlp_norm, layer.mlp.gate, layer.mlp.up, layer.mlp.down]
            for each in filter(None, (layer.mixer, layer.cross)):
                parts += [*each.qkv, each.out, each.query_norm, each.key_norm, each.distance_bias]
        for name in dict.fromkeys(getattr(part, "name", part) for part in parts if part):
            yield from (f"{name}.weight", f"{name}.bias")
        yield from filter(None, [embeddings.positions])


def activation(name: str) -> Activation:
    """Translates transformers' name for it."""
    if name not in _ACTIVATIONS:
        raise Unsupported(f"no kernel computes this model's activation, {name}")
    return _ACTIVATIONS[name]
