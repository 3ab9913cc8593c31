"""The records that describe a model.

A name in them is the path of a module in the checkpoint, without the base model's prefix. Its tensors are
`<name>.weight` and, if the checkpoint has one, `<name>.bias`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

Config = Mapping[str, Any]  # This is the content of config.json.
Activation = Literal["gelu", "tanh_gelu", "quick_gelu", "relu", "silu"]
# "difference" takes a row's second number from its first.
HeadFunction = Literal["identity", "gelu", "silu", "relu", "tanh", "sigmoid", "log1p", "normalize", "difference"]
Pooling = Literal["none", "first", "last", "marked", "mean", "sum", "max"]

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "tanh_gelu",
    "gelu_pytorch_tanh": "tanh_gelu",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


class Unsupported(Exception):
    """Says why a model has no description, or why a back end cannot run it."""


@dataclass(frozen=True)
class Norm:
    name: str
    kind: Literal["layer", "rms", "scale"]  # The last kind only multiplies by the weight.
    epsilon: float
    scale: float = 1  # This multiplies the weight.
    offset: float = 0  # This is added to the weight.
    weight: str = "weight"  # This is the weight's name in the module.

    @property
    def weight_name(self) -> str:
        return f"{self.name}.{self.weight}"


@dataclass(frozen=True)
class Rotary:
    """Rotary positions. Each frequency rotates one pair of a head's first features, and the rest stay as they are."""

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
    qkv: tuple[str, ...]  # These are three projections, or one that makes all three.
    out: str
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    # A token sees this many tokens before and after itself. None means all of them, and a decoder sees 0 ahead.
    back: int | None = None
    ahead: int | None = None
    rotary: Rotary | None = None
    query_norm: Norm | None = None  # This and the next apply to each head, before the rotation.
    key_norm: Norm | None = None
    distance_bias: DistanceBias | None = None

    @property
    def widths(self) -> tuple[int, int, int]:
        """Returns the widths of a token's queries, keys and values."""
        return self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.head_size


@dataclass(frozen=True)
class MLP:
    up: str
    down: str
    activation: Activation
    gate: str | None = None  # If this is the same as `up`, the gate is the first half of that projection.

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.up,) if self.gate in (None, self.up) else (str(self.gate), self.up)


@dataclass(frozen=True)
class Layer:
    mixer: Attention
    mixer_norm: Norm | None
    mlp: MLP
    mlp_norm: Norm
    pre_norm: bool = True  # If true, a norm comes before its block. If false, it follows the block's residual sum.
    cross: Attention | None = None  # This attends to an encoder's output.
    cross_norm: Norm | None = None
    # These apply to a block's output, before the residual sum.
    mixer_out_norm: Norm | None = None
    mlp_out_norm: Norm | None = None


@dataclass(frozen=True)
class Embeddings:
    words: str | None
    positions: str | None = None  # This is the full name of a learned table.
    types: str | None = None
    norm: Norm | None = None
    scale: float = 1  # This multiplies the word embeddings.
    first_position: int = 0
    padding_id: int | None = None  # This token takes no position, and reads the position table's row of its own id.
    convolutions: tuple[str, ...] = ()  # A speech model has these in place of word embeddings.


@dataclass(frozen=True)
class Dense:
    name: str
    outside_bias: str | None = None  # This is the full name of a bias that is stored outside the module.
    rows: tuple[int, ...] = ()  # If given, only these outputs are computed.


HeadStep = Dense | Norm | HeadFunction


@dataclass(frozen=True)
class Head:
    pooling: Pooling | None = None  # A language model has no pooling.
    steps: tuple[HeadStep, ...] = ()
    scores: HeadFunction | None = None  # If set, the output holds these scores and then the logits.
    token_steps: tuple[HeadStep, ...] = ()  # These come before the pooling, and `steps` come after it.
    skipped_id: int | None = None  # "last" pooling passes over this token.

    @property
    def reads_one_token(self) -> bool:
        return self.pooling in ("first", "last", "marked")


@dataclass(frozen=True)
class TaskHeads:
    """The heads that transformers puts on an encoder. A family with no masked language model leaves that empty."""

    classifier: Head
    masked_lm: tuple[HeadStep, ...] = ()
    tagger: tuple[HeadStep, ...] = (Dense("classifier"),)
    answerer: tuple[HeadStep, ...] = (Dense("qa_outputs"),)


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

    def require_same_heads(self, engine: str) -> None:
        if len({(layer.mixer.heads, layer.mixer.kv_heads, layer.mixer.head_size) for layer in self.layers}) > 1:
            raise Unsupported(f"{engine} needs the same heads in every layer")

    def modules(self) -> list[str | Norm | Dense | DistanceBias]:
        embeddings = self.embeddings
        parts: list[Any] = [embeddings.words, embeddings.types, embeddings.norm, self.final_norm]
        parts += [step for step in (*self.head.token_steps, *self.head.steps) if not isinstance(step, str)]
        for layer in self.layers:
            parts += [layer.mixer_norm, layer.mixer_out_norm, layer.cross_norm, layer.mlp_norm, layer.mlp_out_norm]
            parts += [*layer.mlp.inputs, layer.mlp.down]
            for each in filter(None, (layer.mixer, layer.cross)):
                parts += [*each.qkv, each.out, each.query_norm, each.key_norm, each.distance_bias]
        return list(dict.fromkeys(filter(None, parts)))

    def tensor_names(self) -> Iterator[str]:
        """Yields the name of every tensor that the model may use. Some biases may be missing from the checkpoint."""
        for part in self.modules():
            name = part if isinstance(part, str) else part.name
            yield from (part.weight_name if isinstance(part, Norm) else f"{name}.weight", f"{name}.bias")
        yield from filter(None, [self.embeddings.positions])
        yield from (f"{name}.{part}" for name in self.embeddings.convolutions for part in ("weight", "bias"))


def activation(name: str) -> Activation:
    """Returns our name for the activation that transformers calls `name`."""
    if name not in _ACTIVATIONS:
        raise Unsupported(f"no kernel computes this model's activation, {name}")
    return _ACTIVATIONS[name]


def head_function(name: str) -> HeadFunction:
    """Does the same for an activation in a head."""
    if (function := activation(name)) in ("gelu", "silu", "relu"):
        return function
    raise Unsupported(f"there is no description of a head with the activation {name}")
