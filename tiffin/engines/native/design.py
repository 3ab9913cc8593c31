"""What a stack of layers is like, beyond its tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

from tiffin.engines.native import codes

# By transformers' names.
ACTIVATIONS = {
    "gelu": codes.GELU,
    "gelu_new": codes.TANH_GELU,
    "gelu_pytorch_tanh": codes.TANH_GELU,
    "relu": codes.RELU,
    "silu": codes.SILU,
    "swish": codes.SILU,
}


class Unsupported(Exception):
    """Says why the native engine cannot run a model."""


@dataclass(frozen=True)
class Design:
    layers: int
    hidden: int
    heads: int
    key_heads: int
    head_size: int
    scale: float  # of attention's scores
    epsilon: float
    activation: str
    centred: bool = True  # layer norms, and not RMS norms
    norms_first: bool = True
    causal: bool = False
    rotates: bool = False
    windows: Sequence[int] = ()  # for each layer, how far back it sees, or 0

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS or self.head_size % 16 or self.heads % self.key_heads:
            raise Unsupported("the native engine lacks this model's activation or head size")
