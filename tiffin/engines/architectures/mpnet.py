"""MPNet is RoBERTa without token types, and with one bias by distance for all layers."""

from dataclasses import replace

from tiffin.engines.architectures import bert, roberta
from tiffin.engines.architectures.spec import Config, DistanceBias, Layer, Spec

MODEL_TYPES = ("mpnet",)
heads = roberta.heads

# The library fixes these, whatever the configuration says.
_BIAS = DistanceBias("encoder.relative_attention_bias", buckets=32, farthest=128, both_ways=True)
_PADDING_ID = 1


def encoder(config: Config) -> Spec:
    def renamed(at: str, layer: Layer) -> Layer:
        qkv = tuple(f"{at}.attn.{name}" for name in "qkv")
        attention = replace(layer.mixer, qkv=qkv, out=f"{at}.attn.o", distance_bias=_BIAS)
        return replace(layer, mixer=attention, mixer_norm=replace(layer.mlp_norm, name=f"{at}.LayerNorm"))

    spec = bert.encoder(config)
    layers = tuple(renamed(f"encoder.layer.{at}.attention", layer) for at, layer in enumerate(spec.layers))
    return replace(spec, embeddings=replace(spec.embeddings, types=None, padding_id=_PADDING_ID), layers=layers)
